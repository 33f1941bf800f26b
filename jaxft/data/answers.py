"""Rows whose targets know which answers they belong to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxft.data.batch import Batch
from jaxft.data.corpus import TokenSequence
from jaxft.data.pack import pack
from jaxft.data.rows import Row


class Answers(NamedTuple):
    """The up to A sequences in each row of a `Batch`, in the order that the row lists them."""

    member: Any  # [R, A, T]: whether an entry in the list of targets is one of that answer's
    weight: Any  # [R, A]: 0 for an unused one
    advantage: Any  # [R, A]
    old: Any  # [R, T]: the targets' log-probabilities when they were sampled, or NaN if that was just now


AnsweredRows = tuple[Batch, Answers]


class Shape(NamedTuple):
    rows: int
    length: int
    answers: int


def pack_answers(
    sequences: Sequence[TokenSequence],
    rows: Sequence[Row],
    shape: Shape,
    weights: Any = 0.0,
    advantages: Any = 0.0,
) -> AnsweredRows:
    """`weights` and `advantages` have a number for each of `sequences`, or one for all."""
    batch, ends = pack(sequences, rows, shape.length, shape.rows)
    old = np.full(batch.tokens.shape, np.nan, np.float32)
    weight, advantage = np.zeros((2, shape.rows, shape.answers), np.float32)
    member = np.zeros((shape.rows, shape.answers, shape.length), bool)
    for number, (row, end) in enumerate(zip(rows, ends, strict=True)):
        indices = [index for tree in row for index in tree]
        # A sequence's tokens are those that its last one sees.
        paths = (np.flatnonzero(batch.visible_until[number, : end[n] + 1] > end[n]) for n in indices)
        targets = [path[sequences[index].trained] for path, index in zip(paths, indices, strict=True)]
        listed = np.unique(np.concatenate(targets))
        for answer, own in enumerate(targets):
            member[number, answer, np.searchsorted(listed, own)] = True
        for array, values in ((weight, weights), (advantage, advantages)):
            array[number, : len(indices)] = values[indices] if np.ndim(values) else values
    return batch, Answers(member, weight, advantage, old)


def microbatches(
    sequences: Sequence[TokenSequence], rows: Sequence[Row], shape: Shape, *values: Any, prefixes: Any = 0
) -> list[AnsweredRows]:
    """As many of that shape as the rows need. `prefixes` has the index of each row's tuned prefix."""
    packed = []
    for first in range(0, len(rows), shape.rows):
        some = slice(first, first + shape.rows)
        packed.append(pack_answers(sequences, rows[some], shape, *values))
        packed[-1][0].prefix_index[: len(rows[some])] = np.broadcast_to(prefixes, len(rows))[some]
    return packed
