"""Runs predicted SQL in worker processes, which can be killed whatever the engine is doing."""

import atexit
import contextlib
import dataclasses
import multiprocessing
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from jaxft.sql import worker
from jaxft.sql.engines.addresses import Address, Server
from jaxft.sql.engines.base import Failure, Limits, Lost, Row, retrying
from jaxft.sql.worker import Outcome

# A new interpreter and not a fork, which is unsafe once JAX has started its threads.
_START = "import sys; sys.path[:] = sys.argv[2:]; from jaxft.sql.worker import serve; serve(int(sys.argv[1]))"
_PACKAGE_PARENT = str(Path(__file__).resolve().parents[2])
# A server ends a query by itself. One that stays silent for this much longer is out of reach.
_SECONDS_OF_GRACE = 20
_LONGEST_WAIT = 2_000_000
_EMPTY_VOTE = 0.4  # Two empty results lose to one with values, and three win.
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class QueryResult:
    sql: str
    columns: list[str]
    rows: list[Row]
    """The first rows of the result."""
    count: int
    """How many rows the whole result has."""
    error: str
    """Empty if the query ran."""


class _Worker:
    def __init__(self, engine_bytes: int) -> None:
        self.engine_bytes = engine_bytes
        self._grace = 0
        self._pipe, far_end = multiprocessing.Pipe()
        with far_end:
            descriptor = far_end.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(descriptor), *filter(None, sys.path), _PACKAGE_PARENT],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor],
            )
        try:
            self.receive()
        except Failure as failure:
            raise RuntimeError(f"The SQL worker did not start: {failure.message}.") from None

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._pipe.close()

    def send(self, function: Callable[..., object], *arguments: object) -> None:
        secrets = {each: each.secrets for each in arguments if isinstance(each, Server)}
        self._grace = _SECONDS_OF_GRACE if secrets else 0
        with contextlib.suppress(ConnectionError):  # `receive` reports a dead worker.
            self._pipe.send((function, arguments, secrets))

    def receive(self, seconds: float = _LONGEST_WAIT, spent: float = 0.0) -> Any:
        if not self._pipe.poll(min(seconds - spent + self._grace, _LONGEST_WAIT)):
            self.close()
            if self._grace:
                raise Lost("the server does not answer")
            raise Failure("timeout", f"still running after {seconds:g} s")
        try:
            reply = self._pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise Failure("other", f"the worker ended with status {self.process.returncode}") from None
        if isinstance(reply, Failure) and reply.kind == "too_large":
            self.close()  # Hands its memory back to the system.
        if isinstance(reply, Exception):
            raise reply
        return reply


_idle: deque[_Worker] = deque()


@atexit.register
def close_idle_workers() -> None:
    while _idle:
        _idle.pop().close()


def _take_worker(limits: Limits) -> _Worker:
    while True:
        try:
            taken = _idle.pop()
        except IndexError:
            return _Worker(limits.engine_bytes)
        # SQLite's heap limit cannot be raised again, so a worker keeps the one that it started with.
        if taken.engine_bytes == limits.engine_bytes and taken.process.poll() is None:
            return taken
        taken.close()


@contextlib.contextmanager
def _working(limits: Limits, function: Callable[..., object], *arguments: object) -> Iterator[_Worker]:
    """A worker that has been sent the request. Each thread that calls at once gets its own."""
    taken = _take_worker(limits)
    try:
        taken.send(function, *arguments)
        yield taken
    except (Failure, Lost):
        _idle.append(taken)
        raise
    except BaseException:
        taken.close()
        raise
    _idle.append(taken)


def in_worker(limits: Limits, function: Callable[..., _Result], *arguments: object) -> _Result:
    """Calls a module's function in a worker. Raises a `Failure` if it takes too much time or memory."""
    with _working(limits, function, *arguments) as taken:
        result: _Result = taken.receive(limits.seconds)
    return result


def _on(database: Address, limits: Limits, function: Callable[..., _Result], *arguments: object) -> _Result:
    return retrying(database, lambda: in_worker(limits, function, database, limits, *arguments))


def compiled(database: Address, sql: str, limits: Limits) -> object:
    """What the engine's compiler gives for the text, which is not run. Raises its `Failure`."""
    return _on(database, limits, worker.compile_query, sql)


def compile_error(database: Address, sql: str, limits: Limits) -> str:
    """Why the text is not one query that compiles and is allowed. Empty if it is."""
    try:
        compiled(database, sql, limits)
    except Failure as failure:
        return failure.message
    return ""


def judge(database: Address, gold_sql: str, sql: str, limits: Limits) -> Outcome:
    """Runs both queries, within one time limit, and compares their rows."""

    def attempt() -> Outcome:
        outcome: Outcome | None = None
        with _working(limits, worker.judge, database, limits, gold_sql, sql) as taken:
            started = time.monotonic()
            try:
                outcome = taken.receive(limits.seconds)
                taken.receive(limits.seconds, spent=time.monotonic() - started)
                final: Outcome = taken.receive()  # The results' sizes bound the time of comparing them.
            except Failure as failure:
                if outcome is None:
                    return Outcome("gold_failed", failure.message)
                return dataclasses.replace(outcome, kind=failure.kind, error=failure.message)
        return final

    return retrying(database, attempt)


def time_ratios(
    database: Address, gold_sql: str, sql: str, count: int, limits: Limits
) -> tuple[list[float], str]:
    """The gold query's time over the other's, measured `count` times; on failure, no ratios and the error."""
    in_all = dataclasses.replace(limits, seconds=count * limits.seconds)
    request = (worker.time_ratios, database, limits, gold_sql, sql, count)
    try:
        return retrying(database, lambda: in_worker(in_all, *request)), ""
    except Failure as failure:
        return [], failure.message


def vote(database: Address, queries: Sequence[str], limits: Limits) -> int:
    """The index of the first query whose result has the most votes. If all fail, 0."""
    distinct = dict.fromkeys(queries)
    if len(distinct) == 1:
        return 0
    digests = {}
    for sql in distinct:
        with contextlib.suppress(Failure):
            digests[sql] = _on(database, limits, worker.digest, sql)
    ballots = [digests[sql] for sql in queries if sql in digests]
    votes = {
        sql: sum(map(digest.matches, ballots)) * (_EMPTY_VOTE if digest.is_empty else 1)
        for sql, digest in digests.items()
    }
    return queries.index(max(distinct, key=lambda sql: votes.get(sql, 0)))


def preview(database: Address, sql: str, most_rows: int, limits: Limits) -> QueryResult:
    try:
        return QueryResult(sql, *_on(database, limits, worker.preview, sql, most_rows), "")
    except Failure as failure:
        return QueryResult(sql, [], [], 0, failure.message)


def results(database: Address, queries: Sequence[str], limits: Limits) -> list[list[Row] | Failure]:
    """Each query's rows, or its failure. For many quick queries that bound their own rows."""
    try:
        return _on(database, limits, worker.results, queries) if queries else []
    except Failure as failure:
        if len(queries) == 1:
            return [failure]
    return [results(database, [sql], limits)[0] for sql in queries]
