"""Finds a name in a query that its database lacks, and the names or joins that could stand there."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxft.sql.constraint.joins import Joined, Joins
from jaxft.sql.constraint.misspellings import Speller
from jaxft.sql.constraint.scopes import FromItem, Name, Outline, Reference, Scope
from jaxft.sql.engines.dialect import Dialect
from jaxft.sql.engines.schema import Column, Table, name_key


class Mistake(NamedTuple):
    offset: int
    """Where it is in the query."""
    rewrites: Sequence[Sequence[str]] = ()
    """A query without it begins with one text from each of these. Empty if no such query is known."""


class _Edit(NamedTuple):
    start: int
    end: int
    choices: Sequence[str]


class Repairer:
    """Checks the names in queries against a schema. It opens no database and compiles nothing."""

    def __init__(self, tables: Sequence[Table], dialect: Dialect) -> None:
        def by_key(named: Iterable[Table | Column]) -> dict[str, str]:
            return {name_key(written := dialect.quote(each.name)): written for each in named}

        self.dialect = dialect
        self.table_names = by_key(tables)
        self._columns = {name_key(dialect.quote(table.name)): by_key(table.columns) for table in tables}
        self._joins = Joins(tables, dialect.quote)
        self.respelled = Speller(self.table_names, self._columns, dialect).respelled

    def outline(self, sql: str, *, is_whole: bool = True) -> Outline:
        return Outline(sql, self._columns, is_whole=is_whole, dialect=self.dialect)

    def explain(self, sql: str, error: str) -> Mistake:
        """The mistake in a whole query for which the compiler gave this error."""
        offset = self.dialect.error_offset(sql, error)
        if (respelled := self.respelled(sql)) != sql:
            return Mistake(offset, [[respelled.rstrip()]])
        if self.dialect.checks_names_early:
            return self.check(sql, is_whole=True) or Mistake(offset)
        return self._blamed_by(error.lower(), offset, self.outline(sql)) or Mistake(offset)

    def check(self, sql: str, *, is_whole: bool = False) -> Mistake | None:
        """The first wrong name in the start of a query. None while its names can still come right."""
        if not self.dialect.checks_names_early:
            return None
        outline = self.outline(sql, is_whole=is_whole)
        functions = self.dialect.function_names()
        for name in outline.unknown_tables:
            return _replaced(sql, name, [*self.table_names.values(), *outline.common_tables])
        for name in outline.functions:
            if name.text not in functions:
                calls = [f"{spelling}(" for each in functions for spelling in (each, each.upper())]
                return _replaced(sql, name, [*calls, "CAST("])
        for scope in outline.scopes:
            if wrong := [each for each in scope.references if self._is_wrong(each, scope)]:
                return self._mended(outline, scope, wrong)
        return None

    def _blamed_by(self, error: str, offset: int, outline: Outline) -> Mistake | None:
        """The name that the compiler's error is about. `Outline` alone may misread this dialect."""

        def is_named(name: Name | None) -> bool:
            return bool(name and re.search(rf"[\"'. ]{re.escape(name.text)}(?!\w)", error))

        is_missing = re.search(self.dialect.missing_pattern, error) and "function" not in error
        for table in (each.table for scope in outline.scopes for each in scope.sources if each.table):
            # A known name can still be wrong, for its case or its quotes.
            if is_missing and (
                table.start == offset or (table in outline.unknown_tables and is_named(table))
            ):
                own = [self.table_names[table.text]] if table.text in self.table_names else []
                return _replaced(
                    outline.sql, table, own or [*self.table_names.values(), *outline.common_tables]
                )
        for scope in outline.scopes:
            wrong = [
                each
                for each in scope.references
                if (is_missing and "column" in error and each.start == offset)
                or (self._is_wrong(each, scope) and (is_named(each.column) or is_named(each.qualifier)))
            ]
            if wrong and scope.sources_end is not None:
                return self._mended(outline, scope, wrong)
        return None

    def _is_wrong(self, reference: Reference, scope: Scope) -> bool:
        return reference.column.text not in self.dialect.implicit_columns and _cannot_resolve(
            reference, scope
        )

    def _mended(self, outline: Outline, scope: Scope, wrong: Sequence[Reference]) -> Mistake:
        """The model's column is trusted before its table: a column is replaced only if no table has it."""
        sql = outline.sql
        if (end := scope.sources_end) is None:
            edit = self._join_again(outline, scope, wrong[0]) or _renamed(sql, scope, wrong[0])
            return _edited(sql, [edit])
        edits: list[_Edit] = []
        for reference in wrong:
            stays = reference.clause == "on" or _holders(reference.column.text, scope.sources)
            if stays or not (joining := self._join_for(outline, scope, reference, end)):
                edits.append(_renamed(sql, scope, reference))
            elif all(edit.start != end for edit in edits):  # One join at a time: it may serve the next too.
                edits += joining
        if not all(edit.choices for edit in edits):
            return Mistake(wrong[0].start)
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
        spare = next(_free_aliases(outline.sql)) if _has_aliases(outline) else ""
        texts = self._joins.shortest(_joined(outline.sql, earlier), [target], spare)
        return _Edit(last.table.start, reference.column.end, texts) if texts else None

    def _join_for(self, outline: Outline, scope: Scope, reference: Reference, end: int) -> list[_Edit]:
        """For a column of a table that is not in the query: a join to it, and the column under that."""
        sql = outline.sql
        column = reference.column.text
        own = reference.qualifier
        holders = [name for name, columns in self._columns.items() if column in columns]
        if own and own.text in holders:
            holders = [own.text]
        alias, spare = itertools.islice(_free_aliases(sql), 2)
        if not _has_aliases(outline):  # A model that writes none would not go on to use them.
            spare = ""
            alias = self.table_names[holders[0]] if len(holders) == 1 else alias
        if own and not _named(own.text, scope.sources):
            alias = sql[own.start : own.end]
        if scope.sources:
            targets = [Joined(name, alias) for name in holders]
            joins = self._joins.shortest(_joined(sql, scope.sources), targets, spare)
            texts = [f" INNER JOIN {join}" for join in joins]
        else:
            tables = [self.table_names[name] for name in holders]
            texts = [f" FROM {table}" + ("" if table == alias else f" AS {alias}") for table in tables]
        written = f"{alias}.{sql[reference.column.start : reference.column.end]}"
        return (
            [_Edit(reference.start, reference.column.end, [written]), _Edit(end, end, texts)] if texts else []
        )


def _named(alias: str, sources: Sequence[FromItem]) -> list[FromItem]:
    return [each for each in sources if each.alias and each.alias.text == alias]


def _holders(column: str, sources: Sequence[FromItem]) -> list[FromItem]:
    return [each for each in sources if column in (each.columns or ())]


def _cannot_resolve(reference: Reference, own: Scope) -> bool:
    """Whether the column is unknown or ambiguous, whatever the rest of the query will be."""
    column = reference.column.text
    qualifier = reference.qualifier
    if own.is_compounded and reference.clause == "order":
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
    """The same column under a table that has it, or one whose first word it is, or any column in reach."""
    column = reference.column.text
    known = [name for source in scope.sources for name in source.columns or ()]
    alike = {column} if column in known else {name for name in known if name.startswith(f"{column} ")}
    choices = []
    for source in scope.sources:
        columns = source.columns or {}
        for name in (each for each in columns if each in alike or not alike):
            if source.alias:
                choices.append(f"{sql[source.alias.start : source.alias.end]}.{columns[name]}")
            if len(_holders(name, scope.sources)) == 1:
                choices.append(columns[name])
    if not alike and reference.clause != "select":
        choices += scope.aliases.values()
    return _Edit(reference.start, reference.column.end, choices)


def _joined(sql: str, sources: Sequence[FromItem]) -> list[Joined]:
    return [
        Joined(each.table.text, sql[each.alias.start : each.alias.end])
        for each in sources
        if each.table and each.alias and each.is_stored
    ]


def _has_aliases(outline: Outline) -> bool:
    return any(each.alias != each.table for scope in outline.scopes for each in scope.sources)


def _free_aliases(sql: str) -> Iterator[str]:
    return (f"T{n}" for n in itertools.count(1) if not re.search(rf"\bT{n}\b", sql, re.I))


def _replaced(sql: str, name: Name, choices: Sequence[str]) -> Mistake:
    return _edited(sql, [_Edit(name.start, name.end, choices)])


def _edited(sql: str, edits: Sequence[_Edit], until: int = 0) -> Mistake:
    """The mistake that these edits mend. The rewrites keep the query's own text as far as `until`."""
    pieces: list[Sequence[str]] = []
    end = 0
    for edit in edits:
        pieces += [[sql[end : edit.start]], edit.choices]
        end = edit.end
    return Mistake(edits[0].start, [*pieces, [sql[end:until]]] if until > end else pieces)
