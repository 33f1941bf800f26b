"""Holds a query that is being written to a database: finds a name that cannot work, and what could."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import resources
from typing import NamedTuple

from jaxft.sql import sqlite
from jaxft.sql.addresses import Address
from jaxft.sql.engines import open_engine
from jaxft.sql.joins import Joined, Joins
from jaxft.sql.schema import Column, Table, name_key
from jaxft.sql.scopes import Name, Outline, Reference, Scope, Source

_ROW_IDS = ("rowid", "oid", "_rowid_")
# The text that an error is about, by whether it is SQLite's.
_BLAMED = {
    True: re.compile(r'near "(.+)": syntax|(\w+)\(\)|: (.+)$'),
    False: re.compile(r"""with name (\w+)|["']([^"'(]+)[^"']*["'][^"']*$"""),
}


class Repair(NamedTuple):
    """How to write a query again. With no `pieces`, anything but the token at `offset` may stand there."""

    pieces: Sequence[Sequence[str]] = ()
    """The new query begins with one text of each."""
    offset: int = 0


class _Edit(NamedTuple):
    start: int
    end: int
    choices: Sequence[str]


@functools.cache
def _grammar(name: str) -> str:
    return resources.files("jaxft.sql").joinpath(f"{name}.lark").read_text(encoding="utf-8")


class Repairer:
    """Knows one database's schema, and none of its rows.

    Only SQLite's queries are checked as they are written. In other dialects, whose syntax `Outline` may
    misread, a name is repaired only once the database has refused the whole query for it.
    """

    def __init__(self, database: Address, visible: Callable[[list[Table]], list[Table]] = list) -> None:
        """`visible` chooses the columns that a repair may offer."""
        self._engine = engine = open_engine(database)
        self._is_sqlite, tables = isinstance(engine, sqlite.Sqlite), visible(engine.schema(0))
        self.grammar = _grammar("sqlite" if self._is_sqlite else "lenient")

        def by_key(named: Iterable[Table | Column]) -> dict[str, str]:
            return {name_key(written := engine.quote(each.name)): written for each in named}

        self._names, self._joins = by_key(tables), Joins(tables, engine.quote)
        self._columns = {name_key(engine.quote(table.name)): by_key(table.columns) for table in tables}

    def outline(self, sql: str, *, is_whole: bool = True) -> Outline:
        return Outline(sql, self._columns, is_whole=is_whole, is_sqlite=self._is_sqlite)

    def error(self, sql: str) -> str:
        """Why it does not compile. Empty if it does."""
        return self._engine.broken_queries([sql]).get(sql, "")

    def finish(self, sql: str) -> Repair | None:
        """For a query that is to end here. None if it compiles."""
        if not (error := self.error(sql)):
            return None
        blamed = (
            "".join(filter(None, found.groups())) if (found := _BLAMED[self._is_sqlite].search(error)) else ""
        )
        places = [each.start() for each in re.finditer(rf"(?<!\w){re.escape(blamed)}(?!\w)", sql, re.I)]
        offset = places[-1] if blamed and places else len(sql)
        if self._is_sqlite:
            return self.check(sql, is_whole=True) or Repair(offset=offset)
        offset = int(place[1]) - 1 if (place := re.search(r"\(character (\d+)\)$", error)) else offset
        return self._for_error(self.outline(sql), error.lower(), offset) or Repair(offset=offset)

    def _for_error(self, outline: Outline, error: str, offset: int) -> Repair | None:
        def is_named(name: Name | None) -> bool:
            return bool(name and re.search(rf"[\"'. ]{re.escape(name.text)}(?!\w)", error))

        is_missing = re.search("does not exist|not found", error) and "function" not in error
        for scope in outline.scopes:
            for table in (each.table for each in scope.sources if each.table):
                # A known name can still be wrong, for its case or its quotes.
                is_unknown = table in outline.unknown_tables or table.start == offset
                if is_missing and is_unknown and (is_named(table) or table.start == offset):
                    own = [self._names[table.text]] if table.text in self._names else []
                    choices = own or [*self._names.values(), *outline.common_tables]
                    return _edited(outline.sql, [_Edit(table.start, table.end, choices)])
        for scope in outline.scopes:
            wrong = [
                each
                for each in scope.references
                if (is_missing and "column" in error and each.start == offset)
                or (_is_wrong(each, scope) and (is_named(each.column) or is_named(each.qualifier)))
            ]
            if wrong and scope.sources_end is not None:
                return self._mended(outline, scope, wrong)
        return None

    def check(self, sql: str, *, is_whole: bool = False) -> Repair | None:
        """For the start of a query. None while its names can still come right."""
        if not self._is_sqlite:
            return None
        outline, functions = self.outline(sql, is_whole=is_whole), sqlite.function_names()
        for name in outline.unknown_tables:
            return _edited(
                sql, [_Edit(name.start, name.end, [*self._names.values(), *outline.common_tables])]
            )
        for name in outline.functions:
            if name.text not in functions:
                calls = [f"{spelling}(" for each in functions for spelling in (each, each.upper())]
                return _edited(sql, [_Edit(name.start, name.end, [*calls, "CAST("])])
        for scope in outline.scopes:
            if wrong := [each for each in scope.references if _is_wrong(each, scope)]:
                return self._mended(outline, scope, wrong)
        return None

    def _mended(self, outline: Outline, scope: Scope, wrong: Sequence[Reference]) -> Repair:
        """The model's column is trusted before its table: a column is replaced only if no table has it."""
        sql, edits, end = outline.sql, list[_Edit](), scope.sources_end
        if end is None:
            return _edited(
                sql, [self._join_again(outline, scope, wrong[0]) or _renamed(sql, scope, wrong[0])]
            )
        for reference in wrong:
            stays = reference.clause == "on" or _holders(reference.column.text, scope.sources)
            if stays or not (joining := self._join_for(outline, scope, reference, end)):
                edits.append(_renamed(sql, scope, reference))
            elif all(
                edit.start != end for edit in edits
            ):  # One table at a time, which may serve the next too.
                edits += joining
        if not all(edit.choices for edit in edits):
            return Repair(offset=wrong[0].start)
        # The FROM clause is written again as it was, or the new names might not fit it either.
        return _edited(sql, sorted(edits), until=end)

    def _join_again(self, outline: Outline, scope: Scope, reference: Reference) -> _Edit | None:
        """For a mistake in the first condition of the last join: that join along the foreign keys."""
        *earlier, last = scope.sources
        if not (last.table and last.alias and last.is_stored):
            return None
        if re.search(r"\b(AND|OR)\b", outline.sql[last.alias.end : reference.start], re.I):
            return None
        target = Joined(last.table.text, outline.sql[last.alias.start : last.alias.end])
        texts = self._joins.shortest(
            _joined(outline.sql, earlier), [target], next(_free_aliases(outline.sql))
        )
        return _Edit(last.table.start, reference.column.end, texts) if texts else None

    def _join_for(self, outline: Outline, scope: Scope, reference: Reference, end: int) -> list[_Edit]:
        """For a column of a table that is not in the query: a join to it, and the column under that."""
        sql, column = outline.sql, reference.column.text
        alias, spare = itertools.islice(_free_aliases(sql), 2)
        if (own := reference.qualifier) and not _named(own.text, scope.sources):
            alias = sql[own.start : own.end]
        holders = [name for name, columns in self._columns.items() if column in columns]
        if own and own.text in holders:
            holders = [own.text]
        if scope.sources:
            targets = [Joined(name, alias) for name in holders]
            texts = [
                f" INNER JOIN {t}" for t in self._joins.shortest(_joined(sql, scope.sources), targets, spare)
            ]
        else:
            texts = [f" FROM {self._names[name]} AS {alias}" for name in holders]
        written = f"{alias}.{sql[reference.column.start : reference.column.end]}"
        return (
            [_Edit(reference.start, reference.column.end, [written]), _Edit(end, end, texts)] if texts else []
        )


def _named(alias: str, sources: Sequence[Source]) -> list[Source]:
    return [each for each in sources if each.alias and each.alias.text == alias]


def _holders(column: str, sources: Sequence[Source]) -> list[Source]:
    return [each for each in sources if column in (each.columns or ())]


def _is_wrong(reference: Reference, own: Scope) -> bool:
    """Whether nothing that may follow could make it right."""
    column, qualifier = reference.column.text, reference.qualifier
    if column in _ROW_IDS or (own.is_compounded and reference.clause == "order"):
        return False
    scope: Scope | None = own
    while scope:
        sources = _named(qualifier.text, scope.sources) if qualifier else scope.sources
        is_alias = (
            not qualifier and column in scope.aliases and (scope is not own or reference.clause != "select")
        )
        is_unknown = any(
            each.columns is None and (each in sources or not each.alias) for each in scope.sources
        )
        if is_alias or is_unknown:
            return False
        if holders := _holders(column, sources):
            is_result = reference.clause == "order" and any(
                each.clause == "select" and each.column.text == column for each in scope.references
            )
            may_be_either = (
                scope.merges_columns or scope.sources_end is None or (is_result and scope.has_star)
            )
            return not qualifier and sum(each.is_stored for each in holders) > 1 and not may_be_either
        if scope.sources_end is None and not (qualifier and sources and reference.clause == "on"):
            return False
        scope = scope.outer
    return True


def _renamed(sql: str, scope: Scope, reference: Reference) -> _Edit:
    """The same column under a table that has it, or else any column in reach."""
    column, choices = reference.column.text, []
    holders = _holders(column, scope.sources)
    for source in holders or scope.sources:
        columns = source.columns or {}
        for name in [column] if holders else columns:
            if source.alias:
                choices.append(f"{sql[source.alias.start : source.alias.end]}.{columns[name]}")
            if len(_holders(name, scope.sources)) == 1:
                choices.append(columns[name])
    if not holders and reference.clause != "select":
        choices += scope.aliases.values()
    return _Edit(reference.start, reference.column.end, choices)


def _joined(sql: str, sources: Sequence[Source]) -> list[Joined]:
    return [
        Joined(each.table.text, sql[each.alias.start : each.alias.end])
        for each in sources
        if each.table and each.alias and each.is_stored
    ]


def _free_aliases(sql: str) -> Iterator[str]:
    return (f"T{n}" for n in itertools.count(1) if not re.search(rf"\bT{n}\b", sql, re.I))


def _edited(sql: str, edits: Sequence[_Edit], until: int = 0) -> Repair:
    pieces, end = list[Sequence[str]](), 0
    for edit in edits:
        pieces += [[sql[end : edit.start]], edit.choices]
        end = edit.end
    return Repair([*pieces, [sql[end:until]]] if until > end else pieces)
