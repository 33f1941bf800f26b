"""Preference pairs as trees: one prompt, under which a chosen and a rejected answer branch."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxft.data.corpus import TokenSequence
from jaxft.data.encode import ExampleEncoder, Split
from jaxft.data.recoding import recoded
from jaxft.data.rows import Packing, Row, common_prefix
from jaxft.tasks import Example

_BEYOND_ANY_TOKEN = 2**30


def pairs_of(split: Split, encoder: ExampleEncoder) -> Split:
    """Its corpus has two sequences for each conversation: the chosen one, and then the rejected."""

    def encode(example: Example) -> list[TokenSequence] | str:
        if not (example.rejected and example.is_answered):
            return "no rejected answer"
        sides = example.messages, example.rejected
        alike = (first == second for first, second in zip(*sides, strict=False))
        common = len(list(itertools.takewhile(bool, alike)))
        if common == min(map(len, sides)):
            return "the two answers are the same"
        if any(side[common]["role"] != "assistant" for side in sides):
            return "the two answers follow different prompts"
        prompt = [
            {**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in sides[0][:common]
        ]
        both = encoder.chat.encode([[*prompt, *side[common:]] for side in sides], [example.tools] * 2)
        if any(len(each) != 1 for each in both):
            return "the chat template does not write an answer as one sequence"
        if any(len(each[0][0]) > encoder.max_length for each in both):
            return f"longer than model.max_length={encoder.max_length}"
        return [TokenSequence(np.array(ids), np.array(trained)) for ((ids, trained),) in both]

    return recoded(split, encode, "pairs")


@dataclasses.dataclass(frozen=True)
class Pairs(Sequence[TokenSequence]):
    """Each pair as one sequence of the length that it takes in a row, so that a planner keeps it whole."""

    corpus: Sequence[TokenSequence]
    shares: bool
    """Whether the two answers follow one copy of their prompt."""

    def __len__(self) -> int:
        return len(self.corpus) // 2

    def __getitem__(self, index: Any) -> Any:
        chosen, rejected = self.corpus[2 * index].ids, self.corpus[2 * index + 1].ids
        # A token of the pair's own parts the two, or pairs could seem to share more than they do.
        rest = rejected[common_prefix(chosen, rejected) if self.shares else 0 :]
        ids = np.concatenate([chosen, [_BEYOND_ANY_TOKEN + index], rest])
        return TokenSequence(ids, np.zeros(len(ids), bool))

    def packing(self, usual: Packing) -> Packing:
        """With rows that hold the longest pair."""
        longest = max(len(each.ids) for each in self)
        return dataclasses.replace(usual, row_length=max(usual.row_length, longest + -longest % 128))

    def unfolded(self, row: Row) -> Row:
        """The row in the corpus's indices."""
        trees = [[2 * index + side for index in tree for side in (0, 1)] for tree in row]
        return trees if self.shares else [[index] for tree in trees for index in tree]


def most_answers(rows: Sequence[Row]) -> int:
    return 2 * max(sum(map(len, row)) for row in rows)
