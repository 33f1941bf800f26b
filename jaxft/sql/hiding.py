"""Leaves columns out of a schema, by patterns such as `customer.email`, `*.password` or `audit.*`."""

import dataclasses
import fnmatch
from collections.abc import Callable, Sequence

from jaxft.sql.schema import Table, name_key

Quote = Callable[[str], str]


def _matches(pattern: str, written: str) -> bool:
    """A pattern may leave out the schema, and the table too."""
    return fnmatch.fnmatchcase(f".{name_key(written)}", f"*.{name_key(pattern)}")


def unused(patterns: Sequence[str], quote: Quote, tables: Sequence[Table]) -> set[str]:
    names = [f"{quote(table.name)}.{quote(column.name)}" for table in tables for column in table.columns]
    return {pattern for pattern in patterns if not any(_matches(pattern, name) for name in names)}


def without(patterns: Sequence[str], quote: Quote, tables: list[Table]) -> list[Table]:
    """Also without the keys that use those columns, and the tables that have no others."""

    def shows(table: str, *columns: str) -> bool:
        return not any(
            _matches(each, f"{quote(table)}.{quote(name)}") for each in patterns for name in columns
        )

    kept = (
        dataclasses.replace(
            table,
            columns=[column for column in table.columns if shows(table.name, column.name)],
            primary_key=table.primary_key if shows(table.name, *table.primary_key) else [],
            foreign_keys=[
                key
                for key in table.foreign_keys
                if shows(table.name, *key.columns) and shows(key.table, *key.targets or ["any"])
            ],
        )
        for table in tables
    )
    return [table for table in kept if table.columns]
