"""The DuckDB engine. The file is opened read-only, with no access to other files or to extensions."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import duckdb

from jaxft.errors import UserError, first_line
from jaxft.sql import cells
from jaxft.sql.catalogued import Catalogue, CataloguedEngine, Fetch, errors_of
from jaxft.sql.engine import Failure, Limits, Row, Run
from jaxft.system import cache

_KINDS = {
    "unknown_column": "Referenced column|does not have a column",
    "ambiguous_column": "Ambiguous reference",
    "unknown_table": "Table with name|Referenced table",
    "unknown_function": "Function with name",
    "syntax": "^Parser Error",
    "refused": "^Permission Error|read-only mode",
    "too_large": "^Out of Memory",
}
_OWN = "database_name = current_database() AND NOT internal"
_HARMLESS = "range generate_series unnest repeat json_each json_tree"


class Duck(CataloguedEngine):
    address: Path

    def stamp(self) -> Any:
        log = self.address.with_name(self.address.name + ".wal")
        return [cache.file_stamp(path) for path in (self.address, log) if path.exists()]

    @contextlib.contextmanager
    def _connection(self, limits: Limits) -> Iterator[duckdb.DuckDBPyConnection]:
        settings: dict[str, Any] = {
            "enable_external_access": False,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "memory_limit": f"{limits.engine_bytes}B",
            "temp_directory": "",
            "threads": 1,  # There is a worker for each CPU.
            "lock_configuration": True,
        }
        try:
            with duckdb.connect(self.address.resolve(), read_only=True, config=settings) as connection:
                yield connection
        except duckdb.Error as error:
            fix = " Close the program that has it open." * ("lock" in str(error))
            raise UserError(f"Cannot read the database {self.address}: {first_line(error)}.{fix}") from None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Fetch]:
        with self._connection(Limits()) as connection:
            yield lambda sql: connection.execute(sql).fetchall()

    def _catalogue(self, fetch: Fetch) -> Catalogue:
        keywords = fetch("SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category != 'unreserved'")
        ((own_name,),) = fetch("SELECT current_database()")

        def quoted(name: str) -> str:
            is_bare = re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) and (name.lower(),) not in keywords
            return name if is_bare else '"' + name.replace('"', '""') + '"'

        def table(schema: str, name: str) -> str:
            schemas = [schema] * (schema != "main") * (2 if schema.lower() == own_name.lower() else 1)
            return ".".join(map(quoted, [*schemas, name]))  # A schema named like its file needs both.

        tables = fetch(
            f"SELECT schema_name, table_name, comment, true FROM duckdb_tables() WHERE {_OWN} UNION ALL "
            f"SELECT schema_name, view_name, comment, false FROM duckdb_views() WHERE {_OWN}"
        )
        columns = fetch(
            "SELECT schema_name, table_name, column_name, data_type, comment FROM duckdb_columns() "
            f"WHERE {_OWN} ORDER BY column_index"
        )
        keys = fetch(
            "SELECT schema_name, table_name, constraint_column_names, referenced_table, "
            "referenced_column_names FROM duckdb_constraints() "
            "WHERE constraint_type IN ('PRIMARY KEY', 'FOREIGN KEY')"
        )
        return Catalogue(
            [(table(*row[:2]), row[2], row[3]) for row in tables],
            [(table(*row[:2]), quoted(row[2]), _type_name(row[3]), row[4]) for row in columns],
            [
                (
                    table(schema, name),
                    [*map(quoted, own)],
                    target and table(schema, target),
                    [*map(quoted, ends)],
                )
                for schema, name, own, target, ends in keys
            ],
        )

    def broken_queries(self, queries: Iterable[str]) -> dict[str, str]:
        with self._connection(Limits()) as connection:
            return errors_of(functools.partial(_columns, connection), queries)

    @contextlib.contextmanager
    def session(self, limits: Limits, *, to_show: bool = False) -> Iterator[Run]:
        def rows(sql: str) -> Iterator[Row]:
            with _classifying_errors():
                connection.execute(sql)
                while some := connection.fetchmany(256):
                    yield from map(cells.plain, some)

        def run(sql: str) -> tuple[list[str], Iterator[Row]]:
            return _columns(connection, sql), rows(sql)

        with self._connection(limits) as connection:
            yield run


def _type_name(name: str) -> str:
    return "enum" if name.startswith("ENUM(") else name  # Its values would be lower-cased with it.


@functools.cache
def _unsafe_calls() -> re.Pattern[str]:
    """Table functions read files, switch logs on, or run SQL from a text."""
    with duckdb.connect(config={"enable_external_access": False}) as connection:
        names = connection.execute(
            "SELECT function_name FROM duckdb_functions() GROUP BY ALL "
            "HAVING bool_and(function_type LIKE 'table%') OR function_name LIKE 'sleep%'"
        ).fetchall()
    listed = "|".join(re.escape(name) for (name,) in names if name not in _HARMLESS.split())
    return re.compile(rf'(?<![A-Za-z_])({listed})"?\s*(\(|--|/\*)', re.I)


def _columns(connection: duckdb.DuckDBPyConnection, sql: str) -> list[str]:
    """Those of one query that only reads. Its names are resolved, and it is not run."""
    if unsafe := _unsafe_calls().search(sql):
        raise Failure("refused", f"{unsafe[1]!r} is not allowed, since it could do more than read the data")
    with _classifying_errors():
        statements = connection.extract_statements(sql)
        if len(statements) != 1:
            raise Failure("syntax", f"the answer holds {len(statements)} statements")
        if statements[0].type != duckdb.StatementType.SELECT:
            raise Failure("refused", "only a SELECT is allowed")
        return connection.sql(sql).columns


@contextlib.contextmanager
def _classifying_errors() -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, UnicodeError, TypeError, OverflowError) as error:
        message = first_line(error)[:300]
        if isinstance(error, duckdb.FatalException) or "orrupt database" in message:
            raise
        kinds = (kind for kind, pattern in _KINDS.items() if re.search(pattern, message))
        raise Failure(next(kinds, "other"), message) from None
