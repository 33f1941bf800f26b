"""How the shipped tasks make their examples a few at a time, on all cores. It is no part of the API."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jaxft.tasks.base import Context, Example

RunAll = Callable[[Iterable[Callable[[Any], Any]]], Iterator[Any]]
"""Gives the results of picklable jobs, in their order. A job ignores its argument."""


class Batch(NamedTuple):
    places: list[int]
    """Those of its examples in the split."""
    make: Callable[[Context], Iterable[Example]]
    """Is picklable."""


class Batches(NamedTuple):
    size: int
    each: Iterable[Batch]
    are_in_order: bool

    def examples(self, context: Context) -> list[Example]:
        """All of them, made in this process."""
        placed = {
            n: each for batch in self.each for n, each in zip(batch.places, batch.make(context), strict=True)
        }
        return [placed[place] for place in range(self.size)]


def run_here(jobs: Iterable[Callable[[Any], Any]]) -> Iterator[Any]:
    return (job(None) for job in jobs)


@runtime_checkable
class Batched(Protocol):
    def batches_key(self, split: str) -> Any:
        """Like `Task.fingerprint`. None if `examples` must be called instead, as for a subclass."""

    def batches(self, split: str, context: Context, run: RunAll) -> Batches: ...
