"""The steps of an activated adapter. Their rows hold only what follows each example's constant prefix."""

import dataclasses
import hashlib
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxft.config.keys import TrainConfig
from jaxft.data.batch import Batch
from jaxft.data.corpus import TokenSequence
from jaxft.data.marker import Marked
from jaxft.data.pack import pack, used_tokens
from jaxft.data.rows import Row, common_prefix, sort_key
from jaxft.data.stream import Span, StepData, Stream, padded_rows

# How many waiting examples are tried for the room that is left in a step or a row.
_LOOK_AHEAD = 16


class ConstantStream:
    """Takes the place of an ordinary stream.

    An epoch keeps its number of steps, so a run's other settings mean what they did. But trees no longer
    bind examples together: an epoch's are dealt out afresh.
    """

    def __init__(self, ordinary: Stream, marked: Marked, *, stores: bool = True) -> None:
        """With `stores=False`, rows hold whole examples, with the adapter off before the marker."""
        self.ordinary = ordinary
        self.steps = ordinary.steps
        self.starts = marked.starts * stores
        self.own = _After(marked, self.starts)
        self.prefix_of: list[int] = []
        self.prefixes: list[np.ndarray] = []
        """The tokens of each different prefix."""
        numbers: dict[bytes, int] = {}
        for (ids, _), start in zip(marked.corpus, self.starts, strict=True):
            number = numbers.setdefault(hashlib.sha256(ids[:start].tobytes()).digest(), len(numbers))
            self.prefix_of.append(number)
            self.prefixes += [ids[:start]] * (number == len(self.prefixes))
        self._rows = [self._lay_out(examples) for examples in itertools.islice(self._examples(), self.steps)]
        rows = list(itertools.chain(*self._rows))
        self.row_length = _rounded(max(used_tokens(self.own, row) for row in rows), 64)
        self.keys_in_a_row = _rounded(max(self.stored_tokens([row]) for row in rows), 256)
        """The most prefix tokens that one row's examples follow."""
        self.prefixes_in_a_row = max(len(self._followed([row])) for row in rows)

    def rows(self, done: int) -> list[Row]:
        return self._rows[done]

    def stored_tokens(self, rows: Sequence[Row] | None = None) -> int:
        """The tokens of the different prefixes that these rows follow, or else all of the run's."""
        return sum(len(self.prefixes[n]) for n in self._followed(rows))

    def _followed(self, rows: Sequence[Row] | None) -> set[int]:
        chosen = itertools.chain(*self._rows) if rows is None else rows
        return {self.prefix_of[tree[0]] for row in chosen for tree in row}

    def most_in_a_microbatch(self, train: TrainConfig, row_shards: int) -> tuple[int, int]:
        """The prefix tokens, and the prefixes, that must be on the devices at once."""
        size = padded_rows(train, row_shards) // train.parts
        parts = [rows[first : first + size] for rows in self._rows for first in range(0, len(rows), size)]
        return max(map(self.stored_tokens, parts)), max(len(self._followed(part)) for part in parts)

    def step_data(self, done: int, train: TrainConfig, row_shards: int) -> StepData:
        rows = self._rows[done]
        count = padded_rows(train, row_shards)
        batch, ends = pack(self.own, rows, self.row_length, count)
        spans: list[list[Span]] = [[] for _ in range(count)]
        for number, (row, last_tokens) in enumerate(zip(rows, ends, strict=True)):
            first = 0
            for prefix, trees in itertools.groupby(row, lambda tree: self.prefix_of[tree[0]]):
                until = 1 + max(last_tokens[index] for tree in trees for index in tree)
                batch.positions[number, first:until] += len(self.prefixes[prefix])
                spans[number].append(Span(prefix, first, until))
                first = until
        parts = Batch._make(array.reshape(train.parts, -1, *array.shape[1:]) for array in batch)
        examples = [index for row in rows for tree in row for index in tree]
        tokens = sum(len(self.ordinary.sequences[index].ids) for index in examples)
        return StepData(parts, examples, tokens, lambda: parts, spans)

    def _examples(self) -> Iterator[list[int]]:
        """The examples of each step."""
        ordinary = self.ordinary
        size = self.ordinary.train.rows
        for epoch, rows in enumerate(ordinary.epochs):
            steps = [
                [index for row in rows[start : start + size] for tree in row for index in tree]
                for start in range(0, len(rows), size)
            ]
            if ordinary.seed is None or ordinary.packing.row_size:
                yield from steps
            else:
                generator = np.random.default_rng([ordinary.seed, epoch, 1])
                examples = generator.permutation(list(itertools.chain(*steps))).tolist()
                yield from deal(examples, [len(self.own[index].ids) for index in examples], len(steps))

    def _lay_out(self, examples: list[int]) -> list[Row]:
        """Rows of even length. A prefix's examples lie together, so that a row reads few prefixes."""
        packing = self.ordinary.packing
        shares = self.ordinary.packing.tree_size > 1
        if packing.row_size:
            return [[[index]] for index in examples]
        examples = sorted(examples, key=lambda index: (self.prefix_of[index], sort_key(self.own[index].ids)))
        costs = [len(self.own[index].ids) for index in examples]
        for place, (before, index) in enumerate(itertools.pairwise(examples), 1):
            if shares and self.prefix_of[before] == self.prefix_of[index]:
                costs[place] -= common_prefix(self.own[before].ids, self.own[index].ids)
        rows = []
        for row in deal(examples, costs, self.ordinary.train.rows):
            row.sort(key=self.prefix_of.__getitem__)
            trees = (list(tree) for _, tree in itertools.groupby(row, self.prefix_of.__getitem__))
            rows.append(list(trees) if shares else [[index] for index in row])
        return rows


def deal(items: Sequence[int], costs: Sequence[int], parts: int) -> Iterator[list[int]]:
    """Cuts the items, nearly in order, into `parts` lists of about one cost. None is empty."""
    waiting = deque(zip(items, costs, strict=True))
    left = sum(costs)
    for later in reversed(range(min(parts, len(items)))):
        room = left / (later + 1)
        part = list[int]()
        while len(waiting) > later:
            near = [cost for _, cost in itertools.islice(waiting, _LOOK_AHEAD)]
            is_roomy = not later or near[0] + min(near) <= room
            place = 0 if is_roomy else int(np.abs(np.array(near) - room).argmin())
            if part and not is_roomy and near[place] >= 2 * room:
                break
            part.append(waiting[place][0])
            room = room - near[place]
            left = left - near[place]
            del waiting[place]
        yield part


@dataclasses.dataclass(frozen=True)
class _After(Sequence[TokenSequence]):
    """The sequences without their constant prefixes."""

    sequences: Sequence[TokenSequence]
    starts: np.ndarray

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: Any) -> Any:
        return TokenSequence._make(array[self.starts[index] :] for array in self.sequences[index])


def _rounded(count: int, multiple: int) -> int:
    return max(count + -count % multiple, multiple)
