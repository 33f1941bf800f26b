"""The SQLite engine: opening a file so that nothing can change it, checking queries, reading a schema."""

import contextlib
import dataclasses
import functools
import itertools
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxft.errors import UserError
from jaxft.readers import encodings
from jaxft.sql import cells
from jaxft.sql.engine import Engine, Failure, Limits, Row, Run
from jaxft.sql.schema import SCANNED_ROWS, VALUE_CHARACTERS, Column, ForeignKey, Table
from jaxft.system import cache, storage
from jaxft.system.entries import cached_folder

# Python raises ValueError and Warning for text that it cannot pass to SQLite or take from it.
QUERY_ERRORS = (sqlite3.Error, sqlite3.Warning, ValueError)

_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
_UNSAFE_FUNCTIONS = ("load_extension", "fts3_tokenizer")
_LARGEST_VALUE_BYTES = 1 << 20
_CACHE_VERSION = 1
_KINDS = {
    "unknown_column": ("no such column",),
    "ambiguous_column": ("ambiguous column name",),
    "unknown_table": ("no such table",),
    "unknown_function": ("no such function",),
    "syntax": ("syntax error", "unrecognized token", "incomplete input", "one statement at a time"),
    "refused": ("not authorized", "authorization denied", "may not be modified", "readonly database"),
    "too_large": ("too big",),
}


def is_damage(error: Exception) -> bool:
    """Whether the file is at fault, and not the query."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN)


def damaged(path: Path, cause: object) -> UserError:
    return UserError(f"Cannot read the database {path}: {cause}. Unpack or copy it again.")


@contextlib.contextmanager
def connect(path: Path) -> Iterator[sqlite3.Connection]:
    """A read-only connection. Damage found while it is open becomes a UserError."""
    path = path.resolve()
    log = path.with_name(path.name + "-wal")
    if log.exists() and log.stat().st_size:
        raise UserError(
            f"{log} holds changes that are not yet in the database. Close the program that has it open, "
            f"or run: sqlite3 '{path}' 'PRAGMA wal_checkpoint(TRUNCATE)'"
        )
    try:
        # Without `immutable`, even a reader creates -wal and -shm files beside a database in WAL mode.
        address = f"{path.as_uri()}?mode=ro&immutable=1"
        with contextlib.closing(sqlite3.connect(address, uri=True, isolation_level=None)) as connection:
            connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
            connection.execute("PRAGMA query_only = ON")
            if not connection.execute("SELECT COUNT(*) FROM sqlite_master").fetchone()[0]:
                raise damaged(path, "it has no tables")
            yield connection
    except sqlite3.Error as error:
        raise damaged(path, error) from error


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    if action == sqlite3.SQLITE_FUNCTION:
        allowed = second not in _UNSAFE_FUNCTIONS
    elif action == sqlite3.SQLITE_UPDATE:
        # SQLite asks this on first use of json_each and its kind. It refuses a real update by itself.
        allowed = first == "sqlite_master"
    else:
        allowed = action in _READING
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def allow_only_queries(connection: sqlite3.Connection) -> None:
    connection.set_authorizer(_authorize)


def broken_queries(path: Path, queries: Iterable[str]) -> dict[str, str]:
    """The queries that do not compile against the database, each with its error. None is run."""
    broken = {}
    with connect(path) as connection:
        allow_only_queries(connection)
        for sql in queries:
            try:
                connection.execute(f"EXPLAIN {sql}").close()
            except QUERY_ERRORS as error:
                broken[sql] = str(error)
    return broken


@functools.cache
def function_names() -> list[str]:
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        names = connection.execute("SELECT DISTINCT name FROM pragma_function_list ORDER BY name").fetchall()
    return [name for (name,) in names if name.isidentifier() and name not in _UNSAFE_FUNCTIONS]


def backticks(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


@functools.cache
def quote(name: str) -> str:
    """The name as a query must write it, in backticks like BIRD's gold SQL where it cannot go bare."""
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        # SQLite knows best which of its keywords can serve as names.
        scratch = contextlib.closing(sqlite3.connect(":memory:"))
        with scratch as connection, contextlib.suppress(sqlite3.Error):
            probe = f"WITH {name}({name}) AS (SELECT 7) SELECT {name} FROM {name}"
            if connection.execute(probe).fetchall() == [(7,)]:
                return name
    return backticks(name)


def _example_values(connection: sqlite3.Connection, table: str, column: str, count: int) -> list[Any]:
    """The first distinct values in the table's first rows. An index would give extremes, such as blanks."""
    name = backticks(column)
    query = (
        f"SELECT CASE typeof({name}) WHEN 'blob' THEN NULL "
        f"WHEN 'text' THEN substr({name}, 1, {VALUE_CHARACTERS + 1}) ELSE {name} END AS value "
        f"FROM {backticks(table)} NOT INDEXED LIMIT {SCANNED_ROWS}"
    )
    return cells.examples(_cells(connection, query), count)


def _cells(connection: sqlite3.Connection, query: str) -> Iterator[Any]:
    try:
        yield from (cell for (cell,) in connection.execute(query))
    except QUERY_ERRORS as error:
        # A huge value, a name that is not UTF-8 or an unknown collation costs a column its values, no more.
        if is_damage(error):
            raise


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
    connection.text_factory = encodings.decode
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
    """The tables, with `example_values` values per column, in a time that does not grow with the data."""
    # Connecting first refuses a damaged database even when the cache knows it.
    with connect(path) as connection:
        key = [_CACHE_VERSION, cache.file_stamp(path), example_values, SCANNED_ROWS, VALUE_CHARACTERS]

        def build(folder: Path) -> None:
            tables = _scan(connection, example_values)
            storage.write_json(folder / "tables.json", [dataclasses.asdict(table) for table in tables])

        stored = cached_folder("bird/schemas", key, build) / "tables.json"
    return [_from_json(table) for table in json.loads(stored.read_bytes())]


@dataclasses.dataclass(frozen=True)
class Sqlite(Engine):
    address: Path
    quote = staticmethod(quote)

    def stamp(self) -> Any:
        return cache.file_stamp(self.address)

    def schema(self, example_values: int) -> list[Table]:
        return read_schema(self.address, example_values)

    def broken_queries(self, queries: Iterable[str]) -> dict[str, str]:
        return broken_queries(self.address, queries)

    def texts(self, columns: Sequence[tuple[str, str]], rows: int, length: int, most: int) -> Iterator[Row]:
        with connect(self.address) as connection:
            connection.text_factory = encodings.decode
            # Even the first row of a view or a virtual table can take any time to compute.
            stored = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE rootpage")}
            for place, (table, column) in enumerate(columns):
                query = (
                    f"SELECT DISTINCT cell COLLATE BINARY FROM (SELECT {backticks(column)} AS cell "
                    f"FROM {backticks(table)} NOT INDEXED LIMIT {rows}) "
                    f"WHERE typeof(cell) = 'text' AND length(cell) <= {length} LIMIT {most}"
                )
                yield from ((place, text) for text in (_cells(connection, query) if table in stored else ()))

    @contextlib.contextmanager
    def session(self, limits: Limits, *, to_show: bool = False) -> Iterator[Run]:
        def rows(cursor: sqlite3.Cursor) -> Iterator[Row]:
            with _classifying_errors():
                yield from iter(cursor.fetchone, None)

        def run(sql: str) -> tuple[list[str] | None, Iterator[Row]]:
            with _classifying_errors():
                cursor = connection.execute(sql)
            # SQLite runs an empty text or a comment without complaint.
            return [each[0] for each in cursor.description] if cursor.description else None, rows(cursor)

        with connect(self.address) as connection:
            # For comparing, distinct bytes stay distinct, whatever their encoding.
            exact = functools.partial(bytes.decode, errors="surrogateescape")
            connection.text_factory = encodings.decode if to_show else exact
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limits.value_bytes)
            connection.execute("PRAGMA temp_store = MEMORY")
            connection.execute(f"PRAGMA hard_heap_limit = {limits.engine_bytes}")
            allow_only_queries(connection)
            yield run


@contextlib.contextmanager
def _classifying_errors() -> Iterator[None]:
    try:
        yield
    except QUERY_ERRORS as error:
        if is_damage(error):
            raise
        message = str(error)[:300]
        kinds = (kind for kind, phrases in _KINDS.items() if any(phrase in message for phrase in phrases))
        raise Failure(next(kinds, "other"), message) from None
