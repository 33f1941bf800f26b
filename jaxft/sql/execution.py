"""Runs predicted SQL in worker processes, which can be killed whatever the engine is doing."""

import atexit
import contextlib
import dataclasses
import functools
import json
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from jaxft.errors import UserError
from jaxft.sql.addresses import Address, Server
from jaxft.sql.engine import Limits, Lost, retrying
from jaxft.sql.worker import Outcome

# A new interpreter and not a fork, which is unsafe once JAX has started its threads.
_START = "import sys; sys.path[:] = sys.argv[1:]; from jaxft.sql.worker import serve; serve()"
_PACKAGE_PARENT = str(Path(__file__).resolve().parents[2])
# A server ends a query by itself. One that stays silent for this much longer is out of reach.
_SECONDS_OF_GRACE = 20
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class QueryResult:
    sql: str
    columns: list[str]
    rows: list[tuple[Any, ...]]
    """The first rows of the result."""
    count: int
    """How many rows the whole result has."""
    error: str
    """Empty if the query ran."""


class _Worker:
    def __init__(self, limits: Limits) -> None:
        self.limits, self._grace = limits, 0
        command = [sys.executable, "-c", _START, *filter(None, sys.path), _PACKAGE_PARENT]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.process.stdin and self.process.stdout
        self.requests, self.replies = self.process.stdin, self.process.stdout
        if not self.replies.readline():
            self.close()
            raise RuntimeError(f"The SQL worker did not start: exit status {self.process.returncode}.")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.replies.close()
        with contextlib.suppress(BrokenPipeError):
            self.requests.close()

    def receive(self, seconds: float, spent: float = 0.0) -> Any:
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self.process.kill()

        timer = threading.Timer(min(seconds - spent + self._grace, threading.TIMEOUT_MAX), expire)
        timer.start()
        try:
            line = self.replies.readline()
        finally:
            timer.cancel()
            timer.join()
        if expired.is_set():
            self.close()
            if self._grace:
                raise Lost("the server does not answer")
            return {"kind": "timeout", "error": f"still running after {seconds:g} s"}
        if not line.endswith(b"\n"):
            self.close()
            return {"kind": "other", "error": f"the worker ended with status {self.process.returncode}"}
        reply = json.loads(line)
        if reply and "user_error" in reply:
            raise UserError(reply["user_error"])
        if reply and "lost" in reply:
            raise Lost(reply["lost"])
        if reply and reply.get("kind") == "too_large":
            self.close()  # Hands its memory back to the system.
        return reply

    def send(self, operation: str, database: Address, *arguments: object) -> None:
        self._grace, secrets = (
            (_SECONDS_OF_GRACE, database.secrets) if isinstance(database, Server) else (0, {})
        )
        request = [operation, str(database.absolute()), secrets, dataclasses.asdict(self.limits), *arguments]
        with contextlib.suppress(BrokenPipeError):  # `receive` reports a dead worker.
            self.requests.write(json.dumps(request).encode() + b"\n")
            self.requests.flush()


_idle: deque[_Worker] = deque()


@atexit.register
def _close_idle_workers() -> None:
    while _idle:
        _idle.pop().close()


def _take_worker(limits: Limits) -> _Worker:
    while True:
        try:
            worker = _idle.pop()
        except IndexError:
            return _Worker(limits)
        # SQLite's heap limit cannot be raised again, so a worker keeps the limits that it started with.
        if worker.limits == limits and worker.process.poll() is None:
            return worker
        worker.close()


@contextlib.contextmanager
def _working(limits: Limits, operation: str, database: Address, *arguments: object) -> Iterator[_Worker]:
    """A worker that has been sent the request. Each thread that calls at once gets its own."""
    worker = _take_worker(limits)
    try:
        worker.send(operation, database, *arguments)
        yield worker
    except BaseException:
        worker.close()
        raise
    _idle.append(worker)


def _reconnecting(
    operation: Callable[Concatenate[Address, _Arguments], _Result],
) -> Callable[Concatenate[Address, _Arguments], _Result]:
    def again(database: Address, /, *arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        return retrying(database, functools.partial(operation, database, *arguments, **named))

    return functools.wraps(operation)(again)


@_reconnecting
def judge(database: Address, gold_sql: str, sql: str, limits: Limits) -> Outcome:
    """Runs both queries, within one time limit, and compares their rows."""
    with _working(limits, "judge", database, gold_sql, sql) as worker:
        started = time.monotonic()
        if "error" in (gold := worker.receive(limits.seconds)):
            return Outcome("gold_failed", gold["error"])
        failure = worker.receive(limits.seconds, spent=time.monotonic() - started)
        # The comparison needs no time limit: the results' sizes bound it.
        return Outcome(**(failure or worker.receive(threading.TIMEOUT_MAX)) | gold)


@_reconnecting
def time_ratios(
    database: Address, gold_sql: str, sql: str, count: int, limits: Limits
) -> tuple[list[float], str]:
    """The gold query's time over the other's, measured `count` times; on failure, no ratios and the error."""
    with _working(limits, "time", database, gold_sql, sql, count) as worker:
        reply = worker.receive(count * limits.seconds)
    return reply.get("ratios", []), reply.get("error", "")


@_reconnecting
def vote(database: Address, queries: Sequence[str], limits: Limits) -> int:
    """The index of the first query with the result that most share. If all fail, 0."""
    distinct = dict.fromkeys(queries)
    if len(distinct) == 1:
        return 0
    digests = {}
    for sql in distinct:
        with _working(limits, "digest", database, sql) as worker:
            digests[sql] = worker.receive(limits.seconds).get("digest")
    results = [digests[sql] for sql in queries]
    votes = Counter(result for result in results if result is not None)
    return results.index(votes.most_common(1)[0][0]) if votes else 0


@_reconnecting
def preview(database: Address, sql: str, most_rows: int, limits: Limits) -> QueryResult:
    with _working(limits, "preview", database, sql, most_rows) as worker:
        reply = worker.receive(limits.seconds)
    if "error" in reply:
        return QueryResult(sql, [], [], 0, reply["error"])
    return QueryResult(sql, reply["columns"], list(map(_cell, reply["rows"])), reply["count"], "")


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_cell, value))
    return bytes.fromhex(value["blob"]) if isinstance(value, dict) else value
