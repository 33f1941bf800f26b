"""The process that runs untrusted SQL. It limits memory and rows; its parent limits time by killing it.

A request is one line of JSON that names an operation. The last reply is an object: the operation's result,
a failure (with "kind" and "error"), or a "user_error". Before that, "judge" answers as each query ends
(whether the gold one's result is empty, then `null`), so that the parent knows which ran out of time.
"""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import queue
import signal
import sqlite3
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxft.errors import UserError
from jaxft.readers import files
from jaxft.sql import sqlite

MEBIBYTE = 1 << 20
PROCESS_BYTES = 4096 * MEBIBYTE
_KINDS = {
    "unknown_column": ("no such column",),
    "ambiguous_column": ("ambiguous column name",),
    "unknown_table": ("no such table",),
    "unknown_function": ("no such function",),
    "syntax": ("syntax error", "unrecognized token", "incomplete input", "one statement at a time"),
    "refused": ("not authorized", "authorization denied", "may not be modified", "readonly database"),
    "too_large": ("too big",),
}

Row = tuple[object, ...]


@dataclasses.dataclass(frozen=True)
class Limits:
    seconds: float = 30.0
    """For the gold query and the prediction together, as in BIRD's own script."""
    rows: int = 1_000_000
    """The most distinct rows that a prediction may return; raised to the gold query's count."""
    result_bytes: int = 512 * MEBIBYTE
    """The most memory for a prediction's rows as Python holds them; raised to twice the gold query's."""
    value_bytes: int = 64 * MEBIBYTE
    engine_bytes: int = 1024 * MEBIBYTE
    """SQLite's own memory, which holds its sorts and temporary tables."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    kind: str
    """Either "correct" or how the prediction failed."""
    error: str = ""
    soft_f1: float = 0.0
    is_gold_empty: bool = False


def soft_f1(predicted: Collection[Row], gold: Collection[Row]) -> float:
    """Partial credit by matching cells, from 0 to 1. Rows must be distinct, and in their queries' order."""
    if not predicted and not gold:
        return 1.0
    true_positives = 0.0
    false_positives = float(max(len(predicted) - len(gold), 0))
    false_negatives = float(max(len(gold) - len(predicted), 0))
    for predicted_row, gold_row in zip(predicted, gold, strict=False):
        found = sum(cell in gold_row for cell in predicted_row)
        true_positives += found / len(gold_row)
        false_positives += (len(predicted_row) - found) / len(gold_row)
        false_negatives += sum(cell not in predicted_row for cell in gold_row) / len(gold_row)
    return 2 * true_positives / (2 * true_positives + false_positives + false_negatives)


def compare(predicted: Mapping[Row, None], gold: Mapping[Row, None]) -> Outcome:
    """Judges a result against the gold one. Each is an ordered set of rows: the keys of a dictionary."""
    return Outcome("correct" if predicted == gold else "wrong_rows", soft_f1=soft_f1(predicted, gold))


class _Failure(Exception):
    """A query that failed. Its arguments are those of an Outcome."""


@contextlib.contextmanager
def _guarded(path: Path, limits: Limits) -> Iterator[sqlite3.Connection]:
    with sqlite.connect(path) as connection:
        # Distinct bytes stay distinct, whatever their encoding.
        connection.text_factory = lambda data: data.decode(errors="surrogateescape")
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limits.value_bytes)
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.execute(f"PRAGMA hard_heap_limit = {limits.engine_bytes}")
        sqlite.allow_only_queries(connection)
        yield connection


@contextlib.contextmanager
def _classifying_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise _Failure("too_large", "out of memory") from None
    except sqlite.QUERY_ERRORS as error:
        if sqlite.is_damage(error):
            raise
        message = str(error)[:300]
        kinds = (kind for kind, phrases in _KINDS.items() if any(phrase in message for phrase in phrases))
        raise _Failure(next(kinds, "other"), message) from None


def _size(row: Row) -> int:
    return sum(map(sys.getsizeof, row), sys.getsizeof(row))


def _fetch(
    cursor: sqlite3.Cursor, sql: str, max_rows: float, max_bytes: float
) -> tuple[dict[Row, None], int]:
    """The distinct rows in order, which is all that the metrics need, and their size."""
    rows: dict[Row, None] = {}
    size = 0
    with _classifying_errors():
        try:
            for row in cursor.execute(sql):
                if row not in rows:
                    rows[row] = None
                    size += _size(row)
                    if len(rows) > max_rows or size > max_bytes:
                        raise _Failure("too_large", f"stopped at {len(rows):,} rows of {size:,} bytes")
        except MemoryError:
            rows.clear()
            raise
    return rows, size


def _columns(cursor: sqlite3.Cursor) -> list[str]:
    # SQLite runs an empty text or a comment without complaint.
    if cursor.description is None:
        raise _Failure("syntax", "the answer holds no query")
    return [column[0] for column in cursor.description]


def _reply(value: object) -> None:
    print(json.dumps(value), flush=True)


def _judge(path: Path, limits: Limits, gold_sql: str, sql: str) -> dict[str, Any]:
    with _guarded(path, limits) as connection:
        gold, gold_bytes = _fetch(connection.cursor(), gold_sql, math.inf, PROCESS_BYTES // 3)
        _reply({"is_gold_empty": not gold})
        max_rows, max_bytes = max(limits.rows, len(gold)), max(limits.result_bytes, 2 * gold_bytes)
        predicted = gold if sql == gold_sql else _fetch(connection.cursor(), sql, max_rows, max_bytes)[0]
        _reply(None)
    return dataclasses.asdict(compare(predicted, gold))


def _digest(path: Path, limits: Limits, sql: str) -> dict[str, Any]:
    """A hash of the query's result, equal for results that execution accuracy calls equal."""
    with _guarded(path, limits) as connection:
        cursor = connection.cursor()
        rows, _ = _fetch(cursor, sql, limits.rows, limits.result_bytes)
        _columns(cursor)
    total = 0  # A sum, so that the order of the rows does not count.
    with _classifying_errors():
        for row in rows:
            cells = [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row]
            total += int.from_bytes(hashlib.sha256(ascii(cells).encode()).digest())
    return {"digest": total}


def _preview(path: Path, limits: Limits, sql: str, most_rows: int) -> dict[str, Any]:
    rows: list[list[object]] = []
    count = size = 0
    with _guarded(path, limits) as connection, _classifying_errors():
        connection.text_factory = files.decode  # These rows are for people to read.
        cursor = connection.execute(sql)
        columns = _columns(cursor)
        for count, row in enumerate(cursor, 1):
            if count <= most_rows:
                size += _size(row)
                if size > limits.result_bytes:
                    raise _Failure("too_large", f"stopped at {count:,} rows of {size:,} bytes")
                rows.append([{"blob": cell.hex()} if isinstance(cell, bytes) else cell for cell in row])
    return {"columns": columns, "rows": rows, "count": count}


def _seconds(path: Path, limits: Limits, sql: str) -> float:
    # A new connection each time, so that neither query finds pages that the other has cached.
    start = time.perf_counter()
    with _guarded(path, limits) as connection, _classifying_errors():
        deque(connection.execute(sql), maxlen=0)
    return time.perf_counter() - start


def _time(path: Path, limits: Limits, gold_sql: str, sql: str, count: int) -> dict[str, Any]:
    return {"ratios": [_seconds(path, limits, gold_sql) / _seconds(path, limits, sql) for _ in range(count)]}


_OPERATIONS: dict[str, Callable[..., dict[str, Any]]] = {
    "judge": _judge,
    "digest": _digest,
    "preview": _preview,
    "time": _time,
}


def _read_requests(requests: queue.SimpleQueue[bytes]) -> None:
    # The pipe closes however the parent ends, and this thread sees that even in the middle of a query.
    for line in sys.stdin.buffer:
        requests.put(line)
    os._exit(0)


def serve() -> None:
    # A terminal and Slurm signal every process. Dying of that would score a correct query as a failure.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # A backstop, where the system has one: some builds of SQLite ignore their heap limit.
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (PROCESS_BYTES, PROCESS_BYTES))
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    _reply(None)
    while True:
        operation, path, limits, *arguments = json.loads(requests.get())
        try:
            _reply(_OPERATIONS[operation](Path(path), Limits(**limits), *arguments))
        except _Failure as failure:
            _reply(dataclasses.asdict(Outcome(*failure.args)))
        except UserError as error:
            _reply({"user_error": str(error)})
