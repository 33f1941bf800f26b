"""Which tables and columns a query names, and where. The query may be unfinished, so no parser takes it."""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

_LEXEME = re.compile(
    r"""--[^\n]*|/\*.*?(?:\*/|\Z)|```|(?P<value>[xX]?'(?:[^']|'')*'?|\.?\d[\w.]*)"""
    r"""|(?P<quoted>`(?:[^`]|``)*`?|"(?:[^"]|"")*"?|\[[^\]]*\]?)|(?P<word>\w[\w$]*)|\S""",
    re.S,
)
_AFTER_FROM = {"where", "group", "having", "order", "limit"}
_COMPOUNDS = {"union", "intersect", "except"}
# Words that are no names where an operand could stand, and those that end an operand.
_OPENING = {"distinct", "all", "not", "case", "when", "cast", "exists", "by", "recursive", "materialized"}
_OPENING |= {"partition", "rows", "range", "groups", "between", "values", "like", "in", "glob", "regexp"}
_CLOSING = {"null", "end", "asc", "desc", "isnull", "notnull", "true", "false", "unbounded", "current"}
_CLOSING |= {"current_date", "current_time", "current_timestamp", "preceding", "following"}
_LINKING = {"and", "or", "is", "then", "else", "escape", "offset", "match"}
_JOINING = {"natural", "left", "right", "full", "outer", "inner", "cross"}


class Name(NamedTuple):
    text: str
    """Unquoted, in lower case."""
    start: int
    end: int


class Reference(NamedTuple):
    qualifier: Name | None
    column: Name
    clause: str

    @property
    def start(self) -> int:
        return (self.qualifier or self.column).start


@dataclasses.dataclass
class Source:
    """A table or a subquery after FROM or JOIN."""

    table: Name | None
    alias: Name | None
    columns: Mapping[str, str] | None
    """How each is written, by its name in lower case. None if they are not known."""
    is_stored: bool = False


@dataclasses.dataclass
class Scope:
    """One SELECT."""

    outer: "Scope | None"
    """The one whose sources it may use too."""
    clause: str = "select"
    sources: list[Source] = dataclasses.field(default_factory=list)
    references: list[Reference] = dataclasses.field(default_factory=list)
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    has_star: bool = False
    merges_columns: bool = False
    """Under USING and NATURAL, a name in two tables is not ambiguous."""
    is_compounded: bool = False
    sources_end: int | None = None
    """Where its FROM clause ends, once it has."""


class _Lexeme(NamedTuple):
    kind: str
    """value, quoted, word, or the mark itself."""
    name: Name


class Outline:
    """The scopes of `sql`. Unless it `is_whole`, a name at its end may still grow, and is left out."""

    def __init__(
        self, sql: str, tables: Mapping[str, Mapping[str, str]], *, is_whole: bool, is_sqlite: bool = True
    ) -> None:
        """`tables` has each table's `Source.columns`, by its `name_key`."""
        self.sql, self._tables, self._is_sqlite = sql, tables, is_sqlite
        self.scopes: list[Scope] = []
        self.functions: list[Name] = []
        self.unknown_tables: list[Name] = []
        self.common_tables: dict[str, Mapping[str, str] | None] = {}
        self._lexemes = [_lexeme(each) for each in _LEXEME.finditer(sql) if each[0][:2] not in ("--", "/*")]
        if is_whole:
            self._lexemes.append(_Lexeme(";", Name(";", len(sql), len(sql))))
        elif self._lexemes and self._lexemes[-1].name.end == len(sql):
            # What follows a name tells a column from a qualifier or a function, so its kind is kept.
            last = self._lexemes.pop()
            self._lexemes.append(
                _Lexeme("growing" if last.kind in ("word", "quoted") else last.kind, last.name)
            )
        self._at = 0
        self._query(None)

    def _kind(self, ahead: int = 0) -> str:
        """Empty past the end."""
        return self._lexemes[self._at + ahead].kind if self._at + ahead < len(self._lexemes) else ""

    def _word(self, ahead: int = 0) -> str:
        return self._lexemes[self._at + ahead].name.text if self._kind(ahead) == "word" else ""

    def _is_name(self, ahead: int = 0) -> bool:
        return self._kind(ahead) in ("word", "quoted")

    def _take(self) -> Name:
        self._at += 1
        return self._lexemes[self._at - 1].name

    def _query(self, outer: Scope | None) -> Mapping[str, str] | None:
        """Reads to the closing bracket or the end. Returns at least the columns that the query gives."""
        scopes: list[Scope] = []
        if self._word() == "with":
            self._common_tables(outer)
        while self._kind() not in ("", ")", ";", "```"):
            if self._word() == "select":
                self._take()
                scopes.append(Scope(outer, is_compounded=bool(scopes)))
                self.scopes.append(scopes[-1])
                self._select(scopes[-1])
            elif self._take().text == "(":
                self._bracket(Scope(outer))
        if not scopes or scopes[0].has_star:
            return None
        named = (each.column for each in scopes[0].references if each.clause == "select")
        return {name.text: self.sql[name.start : name.end] for name in named} | scopes[0].aliases

    def _common_tables(self, outer: Scope | None) -> None:
        self._at += 1 + (self._word(1) == "recursive")
        while self._is_name():
            name, lists_columns = self._take().text, self._kind() == "("
            self.common_tables[name] = None
            while self._kind() and not (
                self._kind() == "(" and self._word(1) in ("select", "with", "values")
            ):
                self._take()
            self._at += 1
            columns = self._query(outer)
            self.common_tables[name] = None if lists_columns else columns
            self._at += 1
            if self._kind() != ",":
                return
            self._take()

    def _select(self, scope: Scope) -> None:
        while True:
            self._expressions(scope)
            word, kind = self._word(), self._kind()
            ends = kind in (")", ";", "```") or word in _COMPOUNDS or word == "select"
            if (ends or word in _AFTER_FROM) and scope.sources_end is None:
                scope.sources_end = self._lexemes[self._at - 1].name.end
            if ends or not kind:
                return
            self._take()
            scope.merges_columns |= word in ("using", "natural")
            if word in ("from", "join") or kind == ",":
                scope.clause = "from"
                self._source(scope)
            elif word in _AFTER_FROM or word == "on":
                scope.clause = word

    def _source(self, scope: Scope) -> None:
        if self._kind() == "(" and self._word(1) in ("select", "with", "values"):
            self._take()
            source = Source(None, None, self._query(scope.outer))
            self._at += 1
        elif self._is_name() and self._kind(1) not in ("", ".", "("):
            name = self._take()
            is_stored = name.text in self._tables and name.text not in self.common_tables
            columns = self._tables[name.text] if is_stored else self.common_tables.get(name.text)
            source = Source(name, name, columns, is_stored)
            if not is_stored and name.text not in self.common_tables and not name.text.startswith("sqlite_"):
                self.unknown_tables.append(name)
        elif self._kind(1) == "." and self._is_name(2) and not self._is_sqlite:
            schema, _, own = self._take(), self._take(), self._take()
            key = f"{schema.text}.{own.text}"
            name = Name(key if key in self._tables else own.text, schema.start, own.end)
            source = Source(name, own, self._tables.get(name.text), name.text in self._tables)
            self.unknown_tables += [] if source.is_stored else [name]
        else:  # A function, or joins in brackets: the database judges those at the end.
            scope.sources.append(Source(None, None, None))
            return
        self._at += self._word() == "as"
        others = _AFTER_FROM | _COMPOUNDS | _JOINING | {"join", "on", "using", "window", "indexed", "not"}
        if self._is_name() and self._word() not in others:
            source.alias = self._take()
        scope.sources.append(source)

    def _bracket(self, scope: Scope) -> None:
        """Reads what follows an opening bracket, through the closing one."""
        if self._word() in ("select", "with"):
            self._query(scope)
        while self._kind() not in ("", ")", ";"):
            self._expressions(scope, is_inner=True)
            self._at += self._kind() not in ("", ")", ";")
        self._at += self._kind() == ")"

    def _expressions(self, scope: Scope, *, is_inner: bool = False) -> None:
        """Reads up to the next word or mark that begins a clause, a source or another query."""
        stops = _AFTER_FROM | _COMPOUNDS | {"select", "from", "join", "on", "using", "natural"}
        is_among_sources, expects = scope.clause in ("from", "on") and not is_inner, True
        while (kind := self._kind()) not in ("", ")", ";", "```", *"," * is_among_sources):
            word, before = self._word(), self._lexemes[self._at - 1].name.text
            if word in stops and (word, before) != ("from", "distinct"):
                return
            is_keyword = word in _OPENING | _LINKING or word == "from" or (word in _JOINING and not expects)
            if self._is_name() and (self._kind(1) == "." or not (is_keyword or word in _CLOSING)):
                if expects and before not in ("over", "in") and scope.clause != "from":
                    self._operand(scope)
                elif (name := self._take()).text != "as" and scope.clause == "select" and not is_inner:
                    scope.aliases[name.text] = self.sql[name.start : name.end]
                expects = False
                continue
            self._take()
            scope.has_star |= kind == "*" and expects and not is_inner
            if kind == "(":
                self._bracket(scope)
            expects = kind not in ("value", "(") and word not in _CLOSING

    def _operand(self, scope: Scope) -> None:
        name, qualifier = self._take(), None
        while self._kind() == ".":
            self._take()
            if not self._is_name():
                scope.has_star |= self._kind() == "*"
                self._at += self._kind() == "*"
                return
            qualifier, name = name, self._take()
        if self._kind() == "(":
            self.functions.append(name)
        elif self._kind() and (qualifier or self.sql[name.start] != '"' or not self._is_sqlite):
            # SQLite may read a name in double quotes as a text.
            scope.references.append(Reference(qualifier, name, scope.clause))


def _lexeme(found: re.Match[str]) -> _Lexeme:
    text = found[0]
    if found.lastgroup == "quoted":
        text = text[1:-1].replace(text[0] * 2, text[0])
    return _Lexeme(found.lastgroup or text, Name(text.lower(), *found.span()))
