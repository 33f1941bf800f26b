"""The engine for a database, told from its address and its file's first bytes."""

import importlib
import os
from typing import Any

from jaxft.errors import UserError
from jaxft.sql.addresses import Address, Server
from jaxft.sql.engine import Engine

# Each one's module and class, its dialect, and the extra that installs its library.
_ENGINES = {
    "sqlite": ("Sqlite", "SQLite", ""),
    "postgres": ("Postgres", "PostgreSQL", "postgres"),
    "duck": ("Duck", "DuckDB", "duckdb"),
    "dump": ("Dump", "PostgreSQL", ""),
}


def kind_of(address: Address) -> str:
    """It connects to nothing, and takes a missing file for what its suffix says."""
    if isinstance(address, Server):
        return "postgres"
    start = b""
    if os.path.isfile(address) and os.access(address, os.R_OK):
        with address.open("rb") as file:
            start = file.read(16)
    if start.startswith(b"PGDMP"):
        raise UserError(f"{address} is an archive. Run: pg_restore --schema-only -f schema.sql FILE")
    if start[8:12] == b"DUCK" or (not start and address.suffix.lower() in (".duckdb", ".ddb")):
        return "duck"
    return "dump" if address.suffix.lower() == ".sql" and not start.startswith(b"SQLite format") else "sqlite"


def dialect_of(address: Address) -> str:
    return _ENGINES[kind_of(address)][1]


def open_engine(address: Address) -> Engine:
    if not (isinstance(address, Server) or os.path.isfile(address)):
        raise UserError(f"The database {address} is not a file. Check the path.")
    name, dialect, extra = _ENGINES[kind := kind_of(address)]
    try:
        module: Any = importlib.import_module(f"jaxft.sql.{kind}")
    except ImportError as error:
        if not extra:
            raise
        raise UserError(
            f"{dialect} needs jaxft's `{extra}` extra: pip install '.[{extra}]' ({error})."
        ) from error
    engine: Engine = getattr(module, name)(address)
    return engine
