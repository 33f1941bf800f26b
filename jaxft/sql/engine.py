"""What jaxft needs of a database: its schema and values, and to check and run untrusted queries."""

import abc
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from jaxft.errors import UserError
from jaxft.sql.schema import Table

MEBIBYTE = 1 << 20
SECONDS_BETWEEN_TRIES = (1, 2, 4, 8, 15)

Row = tuple[Any, ...]
Run = Callable[[str], tuple[list[str] | None, Iterable[Row]]]
"""Starts a query. Gives its columns' names, or None if the text holds no query, and its rows."""
_Result = TypeVar("_Result")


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
    """An embedded engine's own memory, which holds its sorts and temporary tables."""


class Failure(Exception):
    """A query that failed. Its arguments are the kind of failure and the message."""


class Lost(Exception):
    """The server could not be reached, which says nothing about the query."""


def retrying(address: object, attempt: Callable[[], _Result]) -> _Result:
    for seconds in SECONDS_BETWEEN_TRIES:
        with contextlib.suppress(Lost):
            return attempt()
        time.sleep(seconds)
    try:
        return attempt()
    except Lost as error:
        raise UserError(
            f"No connection to {address} in {len(SECONDS_BETWEEN_TRIES) + 1} tries: {error}. "
            "Nothing was scored as wrong for it. Once the server is back, the same command goes on."
        ) from None


class Engine(abc.ABC):
    @staticmethod
    def quote(name: str) -> str:
        """A name from `schema`, as a query must write it. Most engines give them so already."""
        return name

    @abc.abstractmethod
    def schema(self, example_values: int) -> list[Table]:
        """The tables and views, with up to that many values for each column of a table."""

    @abc.abstractmethod
    def texts(self, columns: Sequence[tuple[str, str]], rows: int, length: int, most: int) -> Iterator[Row]:
        """Each column's place with its `most` distinct texts, of up to `length`, among the first `rows`."""

    @abc.abstractmethod
    def broken_queries(self, queries: Iterable[str]) -> dict[str, str]:
        """Those that do not compile or would be refused, each with its error. None is run."""

    @abc.abstractmethod
    def session(self, limits: Limits, *, to_show: bool = False) -> contextlib.AbstractContextManager[Run]:
        """For queries that can change nothing, and end in a `Failure` if they try. Open it in a worker."""

    def stamp(self) -> Any:
        """A JSON value that changes whenever the database does. None where that cannot be known."""
        return None

    def warning(self) -> str:
        return ""
