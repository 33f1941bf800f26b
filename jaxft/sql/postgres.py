"""The PostgreSQL engine. A query runs in a read-only transaction that is never committed."""

import contextlib
import functools
import re
import time
from collections.abc import Generator, Iterable, Iterator
from typing import Any, cast

import psycopg
from psycopg.types.string import TextLoader

from jaxft.errors import UserError, first_line
from jaxft.sql import cells
from jaxft.sql.addresses import Server
from jaxft.sql.catalogued import Catalogue, CataloguedEngine, Fetch, errors_of
from jaxft.sql.engine import Failure, Limits, Lost, Row, Run, retrying

_SECONDS_TO_CONNECT = 5
_SECONDS_FOR_OWN_QUERIES = 300
_DECLARE = "DECLARE checked CURSOR FOR "
_KINDS = {
    "42703": "unknown_column",
    "42702": "ambiguous_column",
    "42P01": "unknown_table",
    "3F000": "unknown_table",
    "42883": "unknown_function",
    "42601": "syntax",
    "25006": "refused",
    "42501": "refused",
    "0A000": "refused",
    "57014": "timeout",
    "53200": "too_large",
    "53400": "too_large",
    "54000": "too_large",
}
_RELATIONS = """pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    AND c.relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT c.relispartition
    AND n.nspname !~ '^(pg_|information_schema$)' AND has_schema_privilege(n.oid, 'USAGE')
    AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = c.oid AND classid = c.tableoid AND deptype = 'e')"""
_TABLES = f"""SELECT c.oid::regclass::text, obj_description(c.oid, 'pg_class'),
    c.relkind IN ('r', 'p', 'm') AND c.relispopulated FROM {_RELATIONS}"""
_COLUMNS = f"""SELECT c.oid::regclass::text, quote_ident(attname), format_type(atttypid, atttypmod),
    col_description(c.oid, attnum) FROM {_RELATIONS} JOIN pg_attribute ON attrelid = c.oid
    WHERE attnum > 0 AND NOT attisdropped AND has_column_privilege(c.oid, attnum, 'SELECT') ORDER BY attnum"""
_NAMES = """ARRAY(SELECT quote_ident(attname) FROM unnest({}) WITH ORDINALITY AS k(number, place)
    JOIN pg_attribute ON attrelid = {} AND attnum = number ORDER BY place)"""
_KEYS = f"""SELECT conrelid::regclass::text, {_NAMES.format("conkey", "conrelid")},
    nullif(confrelid, 0)::regclass::text, {_NAMES.format("confkey", "confrelid")}
    FROM pg_constraint WHERE contype IN ('p', 'f')"""
# A read-only transaction still lets a function sleep, lock, signal, use files or open another connection.
# PostgreSQL calls all those volatile. An extension's function that gives rows may run SQL from a text, and
# `table_to_xml` reads a table without naming it. The flag is for a user's function named like a column.
_UNSAFE_FUNCTIONS = """SELECT proname::text, bool_and(pronamespace <> 'pg_catalog'::regnamespace
        AND proname IN (SELECT attname FROM pg_attribute)) FROM pg_proc p
    WHERE (provolatile = 'v' OR proname ~ '_to_xml' OR provolatile = 's' AND proretset AND EXISTS (
        SELECT FROM pg_depend WHERE objid = p.oid AND classid = p.tableoid AND deptype = 'e'))
    AND prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype)
    AND 'internal'::regtype <> ALL(proargtypes)
    AND NOT (pronamespace = 'pg_catalog'::regnamespace
        AND proname ~ '^(random|clock_timestamp$|gen_random_uuid$)') GROUP BY 1"""
# Views of the server's files, tables of its secrets, and a spelling that could hide any name.
_UNSAFE_TEXT = re.compile(
    r'\b(pg_(\w*file_\w+|config|authid|shadow|user_mappings?|subscription)\b|U&")|\0', re.I
)


class _Moment(TextLoader):
    """A timestamp as `cells.plain` writes one. Python's own type lacks 'infinity'."""

    def load(self, data: Any) -> str:
        return re.sub(r"( 00:00:00)?([+-][\d:]+)?$", "", str(super().load(data)))


class _Padded(TextLoader):
    def load(self, data: Any) -> str:
        return str(super().load(data)).rstrip(" ")


class Postgres(CataloguedEngine):
    address: Server

    def warning(self) -> str:
        def is_superuser() -> bool:
            with self._reading() as fetch:
                return fetch("SHOW is_superuser") == [("on",)]

        if not retrying(self.address, is_superuser):
            return ""
        return (
            f"The role in {self.address} is a superuser. jaxft refuses generated SQL that does more than "
            "read, but a role that can do no more is safer: see docs/databases.md."
        )

    @contextlib.contextmanager
    def _connection(self) -> Iterator[psycopg.Connection]:
        try:
            options: dict[str, Any] = {
                "connect_timeout": _SECONDS_TO_CONNECT,
                "fallback_application_name": "jaxft",
            }
            options |= psycopg.conninfo.conninfo_to_dict(self.address.url) | self.address.secrets
            options["client_encoding"] = "utf8"
            connection = psycopg.connect(**options, prepare_threshold=None)
        except psycopg.Error as error:
            cause = " ".join(str(error).split())
            is_refusal = re.search("password|pg_hba|does not exist|permission denied|not permitted", cause)
            if is_refusal or not isinstance(error, psycopg.OperationalError):
                hint = " A password is never stored: set PGPASSWORD." * ("password" in cause)
                raise UserError(f"Cannot connect to {self.address}: {cause}.{hint}") from None
            raise Lost(first_line(error)) from None
        with contextlib.closing(connection):  # Closing rolls back.
            connection.read_only, connection.isolation_level = True, psycopg.IsolationLevel.REPEATABLE_READ
            for name in ("date", "time", "timetz", "timestamp", "timestamptz"):
                connection.adapters.register_loader(name, _Moment if "stamp" in name else TextLoader)
            connection.adapters.register_loader("bpchar", _Padded)
            try:
                connection.execute("SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres")
                # Or a large table's first rows, and so the prompt, depend on where the last scan stopped.
                connection.execute("SET LOCAL synchronize_seqscans = off")
                _limit(connection, _SECONDS_FOR_OWN_QUERIES)
                yield connection
            except psycopg.Error as error:
                if _is_loss(connection, error):
                    raise Lost(first_line(error)) from None
                raise UserError(f"Cannot read {self.address}: {first_line(error)}.") from None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Fetch]:
        with self._connection() as connection:
            connection.execute("SET LOCAL max_parallel_workers_per_gather = 0")  # They shuffle rows.
            yield lambda sql: connection.execute(sql).fetchall()

    def _catalogue(self, fetch: Fetch) -> Catalogue:
        return Catalogue(*map(fetch, (_TABLES, _COLUMNS, _KEYS)))

    def broken_queries(self, queries: Iterable[str]) -> dict[str, str]:
        listed = list(queries)

        def check_all() -> dict[str, str]:
            with self._connection() as connection:
                _limit(connection, Limits.seconds)
                return errors_of(_Guard(connection).check, listed)

        return retrying(self.address, check_all)

    @contextlib.contextmanager
    def session(self, limits: Limits, *, to_show: bool = False) -> Iterator[Run]:
        with self._connection() as connection:
            guard, deadline = _Guard(connection), time.monotonic() + limits.seconds
            if to_show:  # Python's type, which compares by length, has no months.
                connection.adapters.register_loader("interval", TextLoader)

            def run(sql: str) -> tuple[list[str], Iterator[Row]]:
                _limit(connection, deadline - time.monotonic())
                columns = guard.check(sql)
                _limit(connection, deadline - time.monotonic())
                return columns, rows(sql)

            def rows(sql: str) -> Iterator[Row]:
                # Row by row, so that a huge result is stopped before it is all here.
                with (
                    _classifying_errors(connection),
                    contextlib.closing(
                        cast(Generator[Row, None, None], connection.cursor().stream(sql))
                    ) as stream,
                ):
                    yield from map(cells.plain, stream)

            yield run


class _Guard:
    def __init__(self, connection: psycopg.Connection) -> None:
        self._connection = connection
        functions = connection.execute(_UNSAFE_FUNCTIONS).fetchall()
        self._unsafe = _any_of(frozenset(name for name, _ in functions))
        self._also_columns = {name.lower() for name, is_column in functions if is_column}

    def check(self, sql: str) -> list[str]:
        """The columns of one query that only reads. It is planned, and not run."""
        if unsafe := _UNSAFE_TEXT.search(sql) or next(self._calls(sql), None):
            raise Failure(
                "refused", f"{unsafe[0]!r} is not allowed, since it could do more than read the data"
            )
        # A cursor can be declared for nothing but a single SELECT, without INTO or a WITH that writes.
        with (
            _classifying_errors(self._connection, len(_DECLARE)),
            self._connection.transaction(force_rollback=True),
        ):
            self._connection.execute(_DECLARE + sql, binary=True)  # The binary protocol takes one statement.
            described = self._connection.pgconn.describe_portal(b"checked")
            return [(described.fname(n) or b"").decode() for n in range(described.nfields)]

    def _calls(self, sql: str) -> Iterator[re.Match[str]]:
        """It looks in strings too, so that no reading of quotes can differ from the server's."""
        has_comments = "--" in sql or "/*" in sql
        for name in self._unsafe.finditer(sql):
            before, after = sql[: name.start()].rstrip('"').rstrip(), sql[name.end() :].lstrip('"').lstrip()
            may_be_call = has_comments or before.endswith(".")  # `(x).f` means `f(x)`.
            if after.startswith(("(", "--", "/*")) or (
                may_be_call and name[0].lower() not in self._also_columns
            ):
                yield name


@functools.lru_cache(8)
def _any_of(names: frozenset[str]) -> re.Pattern[str]:
    spellings = (re.escape(name.replace('"', '""')) for name in names)
    return re.compile(rf"(?<![A-Za-z_])(?:{'|'.join(spellings)})(?!\w)", re.I)


def _limit(connection: psycopg.Connection, seconds: float) -> None:
    connection.execute(f"SET LOCAL statement_timeout = {min(max(round(1000 * seconds), 1), 2**31 - 1)}")


def _is_loss(connection: psycopg.Connection, error: psycopg.Error) -> bool:
    """Also a standby's conflict with recovery, or a deadlock, which another try can escape."""
    return connection.broken or (error.sqlstate or "").startswith(("57P", "40"))


@contextlib.contextmanager
def _classifying_errors(connection: psycopg.Connection, offset: int = 0) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise Failure("other", str(error)) from None
    except psycopg.Error as error:
        if _is_loss(connection, error):
            raise
        message, place = (error.diag.message_primary or str(error))[:300], error.diag.statement_position
        message += f" (character {int(place) - offset})" if place else ""
        raise Failure(_KINDS.get(error.sqlstate or "", "other"), message) from None
