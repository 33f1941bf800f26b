"""The process that runs untrusted SQL. It limits memory and rows; its parent limits time by killing it.

A request is one line of JSON that names an operation. The last reply is an object: the operation's result,
a failure (with "kind" and "error"), "lost" or a "user_error". Before that, "judge" answers as each query ends
(with the start of the gold one's result, then `null`), so that the parent knows which ran out of time.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import os
import queue
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from jaxft.errors import UserError
from jaxft.sql import addresses, cells, engines
from jaxft.sql.engine import MEBIBYTE, Engine, Failure, Limits, Lost, Row
from jaxft.sql.schema import shorten

PROCESS_BYTES = 4096 * MEBIBYTE
_HEAD_ROWS, _HEAD_COLUMNS, _HEAD_CHARACTERS = 5, 12, 60


@dataclasses.dataclass(frozen=True)
class Outcome:
    kind: str
    """Either "correct" or how the prediction failed."""
    error: str = ""
    soft_f1: float = 0.0
    is_gold_empty: bool = False
    head: dict[str, Any] | None = None
    """The prediction's `columns`, its first `rows` as short texts, and the `count` of its distinct rows."""
    gold_head: dict[str, Any] | None = None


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


def _size(cell: object) -> int:
    return sys.getsizeof(cell) + (sum(map(_size, cell)) if isinstance(cell, tuple) else 0)


def _distinct(found: Iterable[Row], max_rows: float, max_bytes: float) -> tuple[dict[Row, None], int]:
    """The distinct rows in order, which is all that the metrics need, and their size."""
    rows: dict[Row, None] = {}
    size = 0
    try:
        for row in found:
            if row not in rows:
                rows[row] = None
                size += _size(row)
                if len(rows) > max_rows or size > max_bytes:
                    raise Failure("too_large", f"stopped at {len(rows):,} rows of {size:,} bytes")
    except MemoryError:
        rows.clear()
        raise
    return rows, size


def _require_query(columns: list[str] | None) -> None:
    if columns is None:
        raise Failure("syntax", "the answer holds no query")


def _reply(value: object) -> None:
    print(json.dumps(value, default=lambda blob: {"blob": blob.hex()}), flush=True)


def _head(columns: list[str] | None, rows: Collection[Row]) -> dict[str, Any]:
    def shown(row: Sequence[object]) -> list[str]:
        return [
            "NULL" if cell is None else shorten(str(cell), _HEAD_CHARACTERS) for cell in row[:_HEAD_COLUMNS]
        ]

    first = itertools.islice(rows, _HEAD_ROWS)
    return {"columns": shown(columns or []), "rows": list(map(shown, first)), "count": len(rows)}


def _judge(engine: Engine, limits: Limits, gold_sql: str, sql: str) -> dict[str, Any]:
    with engine.session(limits) as run:
        columns, found = run(gold_sql)
        gold, gold_bytes = _distinct(found, math.inf, PROCESS_BYTES // 3)
        _reply({"is_gold_empty": not gold, "gold_head": _head(columns, gold)})
        max_rows, max_bytes = max(limits.rows, len(gold)), max(limits.result_bytes, 2 * gold_bytes)
        predicted = gold
        if sql != gold_sql:
            columns, found = run(sql)
            predicted, _ = _distinct(found, max_rows, max_bytes)
        _reply(None)
    return dataclasses.asdict(compare(predicted, gold)) | {"head": _head(columns, predicted)}


def _digest(engine: Engine, limits: Limits, sql: str) -> dict[str, Any]:
    """A hash of the query's result, equal for results that execution accuracy calls equal."""
    with engine.session(limits) as run:
        columns, found = run(sql)
        _require_query(columns)
        rows, _ = _distinct(found, limits.rows, limits.result_bytes)
    hashes = (hashlib.sha256(ascii(cells.canonical(row)).encode()).digest() for row in rows)
    return {"digest": sum(map(int.from_bytes, hashes))}  # A sum, so that the rows' order does not count.


def _preview(engine: Engine, limits: Limits, sql: str, most_rows: int) -> dict[str, Any]:
    rows: list[Row] = []
    count = size = 0
    with engine.session(limits, to_show=True) as run:
        columns, found = run(sql)
        _require_query(columns)
        for count, row in enumerate(found, 1):
            if count <= most_rows:
                size += _size(row)
                if size > limits.result_bytes:
                    raise Failure("too_large", f"stopped at {count:,} rows of {size:,} bytes")
                rows.append(row)
    return {"columns": columns, "rows": rows, "count": count}


def _seconds(engine: Engine, limits: Limits, sql: str) -> float:
    # A new connection each time, so that neither query finds pages that the other has cached.
    is_remote, start = engine.stamp() is None, time.perf_counter()
    with engine.session(limits) as run:
        start = time.perf_counter() if is_remote else start  # Reaching a server would swamp the query.
        deque(run(sql)[1], maxlen=0)
    return time.perf_counter() - start


def _time(engine: Engine, limits: Limits, gold_sql: str, sql: str, count: int) -> dict[str, Any]:
    ratios = [_seconds(engine, limits, gold_sql) / _seconds(engine, limits, sql) for _ in range(count)]
    return {"ratios": ratios}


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
        operation, name, secrets, limits, *arguments = json.loads(requests.get())
        try:
            if isinstance(address := addresses.locate(name), addresses.Server):
                address.secrets.update(secrets)
            _reply(_OPERATIONS[operation](engines.open_engine(address), Limits(**limits), *arguments))
        except MemoryError:
            _reply(dataclasses.asdict(Outcome("too_large", "out of memory")))
        except Failure as failure:
            _reply(dataclasses.asdict(Outcome(*failure.args)))
        except Lost as error:
            _reply({"lost": str(error)})
        except UserError as error:
            _reply({"user_error": str(error)})
