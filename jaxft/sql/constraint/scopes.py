"""Finds the tables and columns that a query names. The query may be unfinished, which no SQL parser takes."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jaxft.sql.engines.dialect import Dialect

# Any character outside ASCII may be part of a bare name, also a sign or an accent.
_LEXEME = (
    r"""--[^\n]*|/\*.*?(?:\*/|\Z)|```(?![^\s`])|(?P<value>[xX]?(?:{string})+|\.?[0-9][\w.]*)"""
    r"""|(?P<quoted>`(?:[^`]|``)*`?|"(?:[^"]|"")*"?|\[[^\]]*\]?)"""
    r"""|(?P<word>[\w\x80-\U0010ffff][\w$\x80-\U0010ffff]*)|\S"""
)
_AFTER_FROM = {"where", "group", "having", "order", "limit"}
_QUERIES = {"select", "with", "values", "from"}
_COMPOUNDS = {"union", "intersect", "except"}
# Words that are no names where an operand could stand, and those that end an operand.
_OPENING = {"distinct", "all", "not", "case", "when", "cast", "exists", "by", "recursive", "materialized"}
_OPENING |= {"partition", "rows", "range", "groups", "between", "values", "like", "in", "glob", "regexp"}
_CLOSING = {"null", "end", "asc", "desc", "isnull", "notnull", "true", "false", "unbounded", "current"}
_CLOSING |= {"current_date", "current_time", "current_timestamp", "preceding", "following"}
_LINKING = {"and", "or", "is", "then", "else", "escape", "offset", "match"}
_JOINING = {"natural", "left", "right", "full", "outer", "inner", "cross"}

Columns = Mapping[str, str]
"""How each column is written, by its name in lower case."""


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
class FromItem:
    """A table or a subquery after FROM or JOIN."""

    table: Name | None
    alias: Name | None
    columns: Columns | None
    """None if they are not known."""
    is_stored: bool = False
    """Whether it is a table or a view of the database."""


@dataclasses.dataclass
class Scope:
    """One SELECT."""

    outer: "Scope | None"
    """The enclosing SELECT, whose sources this one may use too."""
    clause: str = "select"
    sources: list[FromItem] = dataclasses.field(default_factory=list)
    references: list[Reference] = dataclasses.field(default_factory=list)
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    has_star: bool = False
    merges_columns: bool = False
    """Under USING and NATURAL, a name in two tables is not ambiguous."""
    is_compounded: bool = False
    is_from_first: bool = False
    sources_end: int | None = None
    """Where its FROM clause ends, once it has."""

    def sources_in_reach(self) -> list[FromItem]:
        return self.sources + (self.outer.sources_in_reach() if self.outer else [])


class _Lexeme(NamedTuple):
    kind: str
    """value, quoted, word, or the mark itself."""
    name: Name


class Outline:
    """The scopes of `sql`. Unless it `is_whole`, a name at its end may still grow, and is left out."""

    def __init__(self, sql: str, tables: Mapping[str, Columns], *, is_whole: bool, dialect: Dialect) -> None:
        """`tables` is by `name_key`."""
        self.sql = sql
        self._tables = tables
        self._dialect = dialect
        self.scopes: list[Scope] = []
        self.functions: list[Name] = []
        self.unknown_tables: list[Name] = []
        self.common_tables: dict[str, Columns | None] = {}
        self._lexemes = lexemes(sql, dialect)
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

    def _query(self, outer: Scope | None) -> Columns | None:
        """Reads to the closing bracket or the end. Returns at least the columns that the query gives."""
        scopes: list[Scope] = []
        if self._word() == "with":
            self._common_tables(outer)
        while self._kind() not in ("", ")", ";", "```"):
            if self._word() in ("select", "from"):
                scopes.append(Scope(outer, is_compounded=bool(scopes), is_from_first=self._word() == "from"))
                self._at += self._word() == "select"
                self.scopes.append(scopes[-1])
                self._select(scopes[-1])
            elif self._take().text == "(":
                self._bracket(Scope(outer))
        if not scopes or scopes[0].has_star or scopes[0].is_from_first:
            return None
        named = (each.column for each in scopes[0].references if each.clause == "select")
        return {name.text: self.sql[name.start : name.end] for name in named} | scopes[0].aliases

    def _common_tables(self, outer: Scope | None) -> None:
        self._at += 1 + (self._word(1) == "recursive")
        first = len(self.unknown_tables)
        while self._is_name():
            name = self._take().text
            lists_columns = self._kind() == "("
            self.common_tables[name] = None
            while self._kind() and not (self._kind() == "(" and self._word(1) in _QUERIES):
                self._take()
            self._at += 1
            columns = self._query(outer)
            self.common_tables[name] = None if lists_columns else columns
            self._at += 1
            if self._kind() != ",":
                break
            self._take()
        # A common table may use a later one, so no name is unknown until the clause has ended.
        suspects = [] if self._kind() in ("", "growing") else self.unknown_tables[first:]
        self.unknown_tables[first:] = [name for name in suspects if name.text not in self.common_tables]

    def _select(self, scope: Scope) -> None:
        awaits_select = scope.is_from_first
        while True:
            self._expressions(scope)
            word = self._word()
            kind = self._kind()
            ends = kind in (")", ";", "```") or word in _COMPOUNDS or (word == "select" and not awaits_select)
            if (ends or word in (*_AFTER_FROM, "select")) and scope.sources_end is None:
                scope.sources_end = self._lexemes[self._at - 1].name.end
            if ends or not kind:
                return
            self._take()
            scope.merges_columns |= word in ("using", "natural")
            if word in ("from", "join") or kind == ",":
                scope.clause = "from"
                self._source(scope)
            elif word in (*_AFTER_FROM, "on", "select"):
                scope.clause = word
                awaits_select &= word == "on"

    def _source(self, scope: Scope) -> None:
        if self._kind() == "(" and self._word(1) in _QUERIES:
            self._take()
            source = FromItem(None, None, self._query(scope.outer))
            self._at += 1
        elif self._is_name() and self._kind(1) not in ("", ".", "("):
            name = self._take()
            is_stored = name.text in self._tables and name.text not in self.common_tables
            columns = self._tables[name.text] if is_stored else self.common_tables.get(name.text)
            source = FromItem(name, name, columns, is_stored)
            is_system = name.text.startswith(self._dialect.system_table_prefixes)
            if not (is_stored or is_system or name.text in self.common_tables):
                self.unknown_tables.append(name)
        elif self._kind(1) == "." and self._is_name(2) and self._dialect.has_schemas:
            schema, _, own = (self._take() for _ in range(3))
            key = f"{schema.text}.{own.text}"
            name = Name(key if key in self._tables else own.text, schema.start, own.end)
            source = FromItem(name, own, self._tables.get(name.text), name.text in self._tables)
            self.unknown_tables += [] if source.is_stored else [name]
        else:  # A function, or joins in brackets: the database judges those at the end.
            scope.sources.append(FromItem(None, None, None))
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
        is_among_sources = scope.clause in ("from", "on") and not is_inner
        expects_operand = True
        while (kind := self._kind()) not in ("", ")", ";", "```", *"," * is_among_sources):
            word = self._word()
            before = self._lexemes[self._at - 1].name.text
            if word in stops and (word, before) != ("from", "distinct"):
                return
            is_keyword = (
                word in _OPENING | _LINKING or word == "from" or (word in _JOINING and not expects_operand)
            )
            if self._is_name() and (self._kind(1) == "." or not (is_keyword or word in _CLOSING)):
                if expects_operand and before not in ("over", "in") and scope.clause != "from":
                    self._operand(scope)
                elif (name := self._take()).text != "as" and scope.clause == "select" and not is_inner:
                    scope.aliases[name.text] = self.sql[name.start : name.end]
                expects_operand = False
                continue
            self._take()
            scope.has_star |= kind == "*" and expects_operand and not is_inner
            if kind == "(":
                self._bracket(scope)
            expects_operand = kind not in ("value", "(") and word not in _CLOSING

    def _operand(self, scope: Scope) -> None:
        """Reads a column or a function's name, with what qualifies it."""
        name = self._take()
        qualifier = None
        while self._kind() == ".":
            self._take()
            if not self._is_name():
                scope.has_star |= self._kind() == "*"
                self._at += self._kind() == "*"
                return
            qualifier = name
            name = self._take()
        may_be_text = self.sql[name.start] == '"' and self._dialect.reads_double_quotes_as_text
        if self._kind() == "(":
            self.functions.append(name)
        elif self._kind() and (qualifier or not may_be_text):
            scope.references.append(Reference(qualifier, name, scope.clause))


def spliced(sql: str, edits: Iterable[tuple[int, int, str]]) -> str:
    """Each edit is the start and the end of a piece of the query, and the text that replaces it."""
    for start, end, text in sorted(edits, reverse=True):
        sql = sql[:start] + text + sql[end:]
    return sql


def lexemes(sql: str, dialect: Dialect) -> list[_Lexeme]:
    """All but the comments."""
    found = re.finditer(_LEXEME.format(string=dialect.string_pattern), sql, re.S)
    return [_lexeme(each) for each in found if each[0][:2] not in ("--", "/*")]


def _lexeme(found: re.Match[str]) -> _Lexeme:
    text = found[0]
    if found.lastgroup == "quoted":
        text = text[1:-1].replace(text[0] * 2, text[0])
    return _Lexeme(found.lastgroup or text, Name(text.lower(), *found.span()))
