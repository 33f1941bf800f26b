"""Reads a database's tables, keys and example values, in a time that does not grow with its size."""

import dataclasses
import itertools
import json
import sqlite3
from pathlib import Path
from typing import Any

from jaxft import cache, storage
from jaxft.tasks import files
from jaxft.tasks.bird import database

SCANNED_ROWS = 200
VALUE_CHARACTERS = 40
_LARGEST_VALUE_BYTES = 1 << 20
_CACHE_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    type: str
    values: list[str | int | float]
    description: str = ""


@dataclasses.dataclass(frozen=True)
class ForeignKey:
    columns: list[str]
    table: str
    targets: list[str]
    """Empty when the key refers to that table's primary key without naming it."""


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    columns: list[Column]
    primary_key: list[str]
    foreign_keys: list[ForeignKey]

    @property
    def key_columns(self) -> set[str]:
        return {*self.primary_key, *(name for key in self.foreign_keys for name in key.columns)}


def backticks(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def shorten(text: str, characters: int) -> str:
    """One printable line, ending in dots if it was cut."""
    line = "".join(character if character.isprintable() else " " for character in text[:characters])
    return line + "..." if len(text) > characters else line


def _example_values(connection: sqlite3.Connection, table: str, column: str, count: int) -> list[Any]:
    """The first distinct values in the table's first rows. An index would give extremes, such as blanks."""
    name = backticks(column)
    query = (
        f"SELECT CASE typeof({name}) WHEN 'blob' THEN NULL "
        f"WHEN 'text' THEN substr({name}, 1, {VALUE_CHARACTERS + 1}) ELSE {name} END AS value "
        f"FROM {backticks(table)} NOT INDEXED LIMIT {SCANNED_ROWS}"
    )
    values: list[Any] = []
    try:
        for (cell,) in connection.execute(query):
            value = shorten(cell, VALUE_CHARACTERS) if isinstance(cell, str) else cell
            if value is not None and str(value).strip() and value not in values:
                values.append(value)
            if len(values) == count:
                break
    except database.QUERY_ERRORS as error:
        # A huge value or a name that is not UTF-8 costs the column its examples and nothing more.
        if database.is_damage(error):
            raise
    return values


def _read_table(connection: sqlite3.Connection, name: str, count: int) -> Table:
    fields = connection.execute(
        "SELECT name, type, pk FROM pragma_table_xinfo(?) WHERE hidden != 1 ORDER BY cid", (name,)
    ).fetchall()
    links = connection.execute(
        "SELECT id, `table`, `from`, `to` FROM pragma_foreign_key_list(?) ORDER BY id DESC, seq", (name,)
    ).fetchall()
    foreign_keys = []
    for (_, target), group in itertools.groupby(links, key=lambda link: link[:2]):
        pairs = [link[2:] for link in group]
        key = ForeignKey([source for source, _ in pairs], target, [to for _, to in pairs if to])
        if key not in foreign_keys:
            foreign_keys.append(key)
    columns = [
        Column(column, declared, _example_values(connection, name, column, count) if count else [])
        for column, declared, _ in fields
    ]
    primary_key = [column for column, _, place in sorted(fields, key=lambda field: field[2]) if place]
    return Table(name, columns, primary_key, foreign_keys)


def _scan(connection: sqlite3.Connection, count: int) -> list[Table]:
    connection.text_factory = files.decode
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _LARGEST_VALUE_BYTES)
    names = connection.execute(
        "SELECT name, rootpage FROM sqlite_master "
        "WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' ORDER BY rowid"
    ).fetchall()
    tables = []
    for name, is_stored in names:
        try:
            # Even the first row of a view or a virtual table can take any time to compute.
            tables.append(_read_table(connection, name, count if is_stored else 0))
        except sqlite3.OperationalError:
            if is_stored:
                raise
    return [table for table in tables if table.columns]


def _from_json(table: dict[str, Any]) -> Table:
    columns = [Column(**column) for column in table["columns"]]
    foreign_keys = [ForeignKey(**key) for key in table["foreign_keys"]]
    return Table(table["name"], columns, table["primary_key"], foreign_keys)


def read_schema(path: Path, example_values: int) -> list[Table]:
    # Connecting first refuses a damaged database even when the cache knows it.
    with database.connect(path) as connection:
        key = [_CACHE_VERSION, cache.file_stamp(path), example_values, SCANNED_ROWS, VALUE_CHARACTERS]
        cached = cache.cache_folder("bird/schemas") / f"{cache.digest(key)}.json"
        try:
            return [_from_json(table) for table in json.loads(cached.read_bytes())]
        except (OSError, ValueError, KeyError, TypeError):
            tables = _scan(connection, example_values)
    storage.write_json(cached, [dataclasses.asdict(table) for table in tables])
    return tables
