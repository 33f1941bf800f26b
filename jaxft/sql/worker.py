"""The process that runs untrusted SQL. It limits memory and rows; its parent limits time by killing it.

A request is a pickled function with its arguments. The reply is what the function returns, or each thing that
it yields, or the `Failure`, `Lost` or `UserError` that it raises.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import pickle
import queue
import resource
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from jaxft.errors import UserError
from jaxft.sql.engines import cells, open_engine
from jaxft.sql.engines.addresses import Address, Server
from jaxft.sql.engines.base import MEBIBYTE, Compile, Engine, Failure, Limits, Lost, Row
from jaxft.sql.engines.schema import shorten

PROCESS_BYTES = 4096 * MEBIBYTE
_HEAD_ROWS = 5
_HEAD_COLUMNS = 12
_HEAD_CHARACTERS = 60
_WARM_SECONDS = 1.0

RowSet = dict[Row, None]
"""Distinct rows in their query's order, which is all that the metrics need."""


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


class Digest(NamedTuple):
    """Hashes of a result, so that results can be compared without holding several."""

    float_places: frozenset[cells.Place]
    floats_rounded: int
    fractions_rounded: int
    """For comparing with a result that has floats where this one has exact decimals."""
    is_empty: bool
    """It has no rows, or only NULLs, zeros and empty texts, as an aggregate of no rows has."""

    def matches(self, other: "Digest") -> bool:
        if self.float_places == other.float_places:
            return self.floats_rounded == other.floats_rounded
        return self.fractions_rounded == other.fractions_rounded


def soft_f1(predicted: RowSet, gold: RowSet) -> float:
    """Partial credit by matching cells, from 0 to 1."""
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


def _opened(database: Address, limits: Limits) -> Engine:
    engine = open_engine(database)
    engine.limit_process(limits)
    return engine


def _size(cell: object) -> int:
    return sys.getsizeof(cell) + sum(_size(part) for _, part in cells.parts(cell))


def _checked_size(row: Row, limits: Limits) -> int:
    sizes = [_size(cell) if isinstance(cell, tuple | dict) else sys.getsizeof(cell) for cell in row]
    if max(sizes) > limits.value_bytes:
        raise Failure("too_large", f"stopped at a value of {max(sizes):,} bytes")
    return sys.getsizeof(row) + sum(sizes)


def _distinct(found: Iterable[Row], limits: Limits) -> tuple[RowSet, int]:
    """The distinct rows, and their size in bytes."""
    rows: RowSet = {}
    size = 0
    for row in found:
        if row not in rows:
            rows[row] = None
            size += _checked_size(row, limits)
            if len(rows) > limits.rows or size > limits.result_bytes:
                raise Failure("too_large", f"stopped at {len(rows):,} rows of {size:,} bytes")
    return rows, size


def _require_query(columns: list[str]) -> None:
    if not columns:
        raise Failure("syntax", "the answer holds no query")


def _head(columns: list[str], rows: Collection[Row]) -> dict[str, Any]:
    def shown(row: Iterable[object]) -> list[str]:
        return [shorten(cells.text(cell), _HEAD_CHARACTERS) for cell in itertools.islice(row, _HEAD_COLUMNS)]

    first = itertools.islice(rows, _HEAD_ROWS)
    return {"columns": shown(columns), "rows": list(map(shown, first)), "count": len(rows)}


def _float_places(engine: Engine, rows: Iterable[Row]) -> frozenset[cells.Place]:
    """Where the comparison has a tolerance."""
    return (
        frozenset(place for row in rows for place in cells.float_places(row))
        if engine.rounds
        else frozenset()
    )


def _rounded(rows: RowSet, places: frozenset[cells.Place] | None) -> RowSet:
    return rows if places == frozenset() else dict.fromkeys(cells.rounded(row, places) for row in rows)


def judge(database: Address, limits: Limits, gold_sql: str, sql: str) -> Iterator[Outcome]:
    """Yields all that is known as each query ends, so that the parent can tell which ran out of time."""
    engine = _opened(database, limits)
    with engine.session(limits) as run:
        columns, found = run(gold_sql)
        gold, size = _distinct(
            found, dataclasses.replace(limits, rows=sys.maxsize, result_bytes=PROCESS_BYTES // 3)
        )
        yield (known := Outcome("", is_gold_empty=not gold, gold_head=_head(columns, gold)))
        limits = dataclasses.replace(
            limits, rows=max(limits.rows, len(gold)), result_bytes=max(limits.result_bytes, 2 * size)
        )
        predicted = gold
        if sql != gold_sql:
            columns, found = run(sql)
            predicted, _ = _distinct(found, limits)
    yield (known := dataclasses.replace(known, head=_head(columns, predicted)))
    places = _float_places(engine, itertools.chain(gold, predicted))
    gold = _rounded(gold, places)
    predicted = _rounded(predicted, places)
    kind = "correct" if predicted == gold else "wrong_rows"
    yield dataclasses.replace(known, kind=kind, soft_f1=soft_f1(predicted, gold))


def digest(database: Address, limits: Limits, sql: str) -> Digest:
    def hashed(rows: RowSet) -> int:  # A sum, so that the rows' order does not count.
        return sum(int.from_bytes(hashlib.sha256(cells.canonical(row).encode()).digest()) for row in rows)

    engine = _opened(database, limits)
    with engine.session(limits) as run:
        columns, found = run(sql)
        _require_query(columns)
        rows, _ = _distinct(found, limits)
    places = _float_places(engine, rows)
    return Digest(
        places,
        floats_rounded=hashed(_rounded(rows, places)),
        fractions_rounded=hashed(_rounded(rows, None)) if engine.rounds else 0,
        is_empty=not any(map(any, rows)),
    )


def preview(database: Address, limits: Limits, sql: str, most_rows: int) -> tuple[list[str], list[Row], int]:
    """The columns, the first rows, and the count of all."""
    rows: list[Row] = []
    count = size = 0
    with _opened(database, limits).session(limits, to_show=True) as run:
        columns, found = run(sql)
        _require_query(columns)
        for count, row in enumerate(found, 1):
            if count <= most_rows:
                size += _checked_size(row, limits)
                if size > limits.result_bytes:
                    raise Failure("too_large", f"stopped at {count:,} rows of {size:,} bytes")
                rows.append(row)
    return columns, rows, count


def results(database: Address, limits: Limits, queries: Iterable[str]) -> list[list[Row] | Failure]:
    """Each query's rows, or its failure. They share a session until one fails, which may have spoiled it."""
    found: list[list[Row] | Failure] = []
    waiting = deque(queries)
    while waiting:
        with _opened(database, limits).session(limits) as run:
            try:
                while waiting:
                    found.append(list(run(waiting.popleft())[1]))
            except Failure as failure:
                found.append(failure)
    return found


def time_ratios(database: Address, limits: Limits, gold_sql: str, sql: str, count: int) -> list[float]:
    engine = _opened(database, limits)

    def seconds(query: str) -> float:
        # A new connection each time, so that neither query finds pages that the other has cached.
        start = time.perf_counter()
        with engine.session(limits) as run:
            if isinstance(database, Server):  # Reaching it would swamp the query.
                start = time.perf_counter()
            deque(run(query)[1], maxlen=0)
        return time.perf_counter() - start

    return [seconds(gold_sql) / seconds(sql) for _ in range(count)]


# The last database stays open for compiling, since the constraint compiles many texts in a row.
_warm: dict[object, Compile] = {}
_warm_connection = contextlib.ExitStack()


def _cool() -> None:
    _warm.clear()
    with contextlib.suppress(Lost):
        _warm_connection.close()


def compile_query(database: Address, limits: Limits, sql: str) -> object:
    engine = _opened(database, limits)
    if (key := (database, str(engine.stamp()), limits)) not in _warm:
        _cool()
        _warm[key] = _warm_connection.enter_context(engine.compiler(limits))
    try:
        return _warm[key](sql)
    except Failure:
        raise
    except Exception:
        _warm.clear()
        with _warm_connection:  # The engine says what its library's error means as it closes.
            raise


def _read_requests(parent: Connection, requests: queue.SimpleQueue[bytes]) -> None:
    # The pipe closes however the parent ends, and this thread sees that even in the middle of a query.
    with contextlib.suppress(EOFError, OSError):
        while True:
            requests.put(parent.recv_bytes())
    os._exit(0)


def _replies(request: bytes) -> Iterator[object]:
    function, arguments, secrets = pickle.loads(request)
    for server, own in secrets.items():
        server.secrets.update(own)
    try:
        if function is not compile_query and any(isinstance(each, Address) for each in arguments):
            _cool()
        result = function(*arguments)
        yield from result if isinstance(result, Generator) else [result]
        return
    except MemoryError:
        pass  # The rows are freed only once the exception is.
    except (Failure, Lost, UserError) as error:
        yield error
        return
    yield Failure("too_large", "out of memory")


def serve(descriptor: int) -> None:
    # A terminal and Slurm signal every process. Dying of that would score a correct query as a failure.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # A backstop, where the system has one: some builds of SQLite ignore their heap limit.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (PROCESS_BYTES, PROCESS_BYTES))
    parent = Connection(descriptor)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(parent, requests), daemon=True).start()
    with contextlib.suppress(ConnectionError):
        parent.send(None)
        while True:
            try:
                request = requests.get(timeout=_WARM_SECONDS)
            except queue.Empty:
                _cool()  # An idle worker holds no lock on a file, and no transaction on a server.
                request = requests.get()
            for reply in _replies(request):
                parent.send(reply)
