"""Puts right the names that a query has all but for their quotes, spaces or underscores."""

import re
from collections.abc import Iterable, Iterator, Mapping

from jaxft.sql.constraint.scopes import Columns, Name, Outline, Reference, Scope, lexemes, spliced
from jaxft.sql.engines.dialect import Dialect
from jaxft.sql.engines.schema import name_key, name_parts

_BEFORE_A_NAME = {"select", "distinct", "from", "join", "on", "where", "by", "having", "and", "or", "not"}
_BEFORE_A_NAME |= {"case", "when", "then", "else", "(", ",", ".", "=", "<", ">", "+", "-", "/", "|"}
# After one of the above, these are keywords although a column may have their name.
_KEYWORDS = {"select", "distinct", "all", "case", "when", "not", "null", "exists", "in", "like", "between"}
# Without quotes, such a name is a number or a sign, which is likely what the query means.
_ARITHMETIC = re.compile(r"[-+*/.]*[0-9.]*")


def _letters(name: str) -> str:
    return "".join(name.lower().replace("_", "").split())


def _is_only_foreign(name: str) -> bool:
    """A prompt quotes every name with letters outside ASCII, though such a name works without."""
    return not name.isascii() and not re.search(r"^[0-9]|[^a-z0-9_\x80-\U0010ffff]", name)


def _alike(name: Name, known: Iterable[Columns]) -> str:
    """How the one known name with the same letters is written. Empty if there is none, or the name itself."""
    letters = _letters(name.text)
    found = {key: each for names in known for key, each in names.items() if _letters(key) == letters}
    return next(iter(found.values())) if len(found) == 1 and name.text not in found else ""


class Speller:
    """It never chooses between names, so what it changes means what the model meant."""

    def __init__(self, tables: Mapping[str, str], columns: Mapping[str, Columns], dialect: Dialect) -> None:
        """Both are by a table's `name_key`: how it is written, and how its columns are."""
        self._tables = tables
        self._columns = columns
        self._dialect = dialect
        written = [*tables.values(), *(each for names in columns.values() for each in names.values())]
        self._quoted = {bare: each for each in written if (bare := ".".join(name_parts(each))) != each}
        needed = (
            bare for bare in self._quoted if not (_ARITHMETIC.fullmatch(bare) or _is_only_foreign(bare))
        )
        longest_first = sorted(needed, key=len, reverse=True)
        self._unquoted = re.compile(rf"(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})(?![\w(])")

    def respelled(self, sql: str) -> str:
        """`sql` may have a code block's end and more text after it."""
        sql = _replaced(sql, self._missing_quotes(sql))
        for _ in ("tables", "columns"):  # A table's columns are known only once its own name is right.
            outline = Outline(sql, self._columns, is_whole=True, dialect=self._dialect)
            sql = _replaced(sql, self._other_spellings(outline))
        return sql

    def _missing_quotes(self, sql: str) -> Iterator[tuple[Name, str]]:
        end = 0
        before = ""
        takes_name = False
        for kind, name in lexemes(sql, self._dialect):
            if kind in (";", "```"):
                return
            found = (
                takes_name
                and kind != "quoted"
                and name.start >= end
                and self._unquoted.match(sql, name.start)
            )
            if found and (before == "." or found[0].lower() not in _KEYWORDS):
                end = found.end()
                yield Name(found[0], *found.span()), self._quoted[found[0]]
            text = name.text if kind == "word" and name.start >= end else kind
            takes_name = text in _BEFORE_A_NAME or (text == "*" and not takes_name)  # Then it multiplies.
            before = text

    def _other_spellings(self, outline: Outline) -> Iterator[tuple[Name, str]]:
        for name in outline.unknown_tables:
            with_schema = name._replace(text=name_key(outline.sql[name.start : name.end]))
            yield name, _alike(with_schema, [self._tables]) or _alike(name, [self._tables])
        for scope in outline.scopes:
            for reference in scope.references:
                yield from self._in_reference(reference, scope, outline)

    def _in_reference(self, reference: Reference, own: Scope, outline: Outline) -> Iterator[tuple[Name, str]]:
        sources = own.sources_in_reach()
        if qualifier := reference.qualifier:
            sources = [each for each in sources if each.alias and each.alias.text == qualifier.text]
            if not sources or sources[0].table in outline.unknown_tables:
                yield qualifier, _alike(qualifier, [self._tables])
        is_alias = any(reference.column.text in scope.aliases for scope in outline.scopes)
        if not is_alias and all(each.columns is not None for each in sources):
            near = _alike(reference.column, [each.columns or {} for each in sources])
            yield reference.column, near or _alike(reference.column, self._columns.values())


def _replaced(sql: str, edits: Iterable[tuple[Name, str]]) -> str:
    return spliced(sql, [(name.start, name.end, text) for name, text in edits if text])
