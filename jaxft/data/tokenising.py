"""Examples to token sequences, and the tally of what was cut, dropped or rewritten on the way."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxft.data.chat import REASONED, ChatFormat, Survey
from jaxft.data.corpus import TokenSequence
from jaxft.data.pairs import PairFormat
from jaxft.errors import UserError
from jaxft.tasks import Example, Tokens

TOO_LONG, UNANSWERED = "dropped: longer than", "without an assistant turn to train on or score"


@dataclasses.dataclass
class Chats:
    """What a split's conversations ask of the run's template."""

    count: int = 0
    reasoned: int = 0
    rewritings: list[list[Any]] = dataclasses.field(default_factory=list)
    """Each distinct pair of what a conversation needed and what was possible in it, and its first place."""

    def add(self, survey: Survey, place: str) -> None:
        self.count, self.reasoned = self.count + 1, self.reasoned + (REASONED in survey.remarks)
        pair = [[each.tools, each.system] for each in (survey.rewriting, survey.possible)]
        if all(known[:2] != pair for known in self.rewritings):
            self.rewritings.append([*pair, place])


class Encoded(NamedTuple):
    """One conversation."""

    source: str
    sequences: list[TokenSequence]
    survey: Survey
    notes: list[str]


class Tally:
    """Takes a split's encoded conversations in their order."""

    def __init__(self, notes: Counter[str]) -> None:
        self.notes, self.chats, self._first_places = notes, Chats(), dict[str, str]()

    def add(self, encoded: Encoded) -> list[TokenSequence]:
        place = encoded.source or f"example {self.chats.count}"
        self.chats.add(encoded.survey, place)
        for remark in sorted(encoded.survey.remarks):
            self.notes[f"{remark} (first in {self._first_places.setdefault(remark, place)})"] += 1
        self.notes.update(encoded.notes)
        return encoded.sequences


@dataclasses.dataclass(frozen=True)
class Tokeniser:
    chat: ChatFormat | PairFormat
    max_length: int
    vocabulary: int

    def conversations(self, examples: Sequence[Example]) -> Iterator[Encoded]:
        surveys: list[Survey] = []
        encoded = self.chat.encode(
            [each.messages for each in examples], [each.tools for each in examples], surveys
        )
        unknown = self.chat.tokenizer.unk_token_id
        for example, found, survey in zip(examples, encoded, surveys, strict=True):
            sequences = [self._checked(Tokens(*each)) for each in found if len(each[0]) <= self.max_length]
            notes = [UNANSWERED] * (not found)
            notes += [f"{TOO_LONG} model.max_length={self.max_length}"] * (len(found) - len(sequences))
            if unknown not in (None, self.chat.terminator):
                lossy = sum(unknown in ids[trained] for ids, trained in sequences)
                notes += ["with characters in the answer that the tokenizer lacks"] * lossy
            yield Encoded(str(example.info.get("source") or ""), sequences, survey, notes)

    def pieces(self, example: Tokens, notes: Counter[str]) -> Iterator[TokenSequence]:
        """Pieces overlap by one token, so that each token of a long example is still a target once."""
        if isinstance(self.chat, PairFormat):
            raise UserError(
                "T5 learns from pairs of a prompt and an answer, not from plain text or token ids."
            )
        ids, trained = self._checked(example)
        if len(ids) > self.max_length:
            notes[f"split: longer than model.max_length={self.max_length}"] += 1
        if not trained.any():
            notes["without a token to train on" if len(ids) else "dropped: empty"] += 1
        for start in range(0, max(len(ids) - 1, min(len(ids), 1)), self.max_length - 1):
            span = slice(start, start + self.max_length)
            yield TokenSequence(ids[span], np.concatenate([[False], trained[span][1:]]))

    def _checked(self, example: Tokens) -> TokenSequence:
        ids = np.asarray(example.ids, np.int64)
        if len(outside := ids[(ids < 0) | (ids >= self.vocabulary)]):
            raise UserError(
                f"{example.source or 'The tokenizer'} gives token id {outside[0]}, but the model has only "
                f"{self.vocabulary} tokens. Use the model's own tokenizer."
            )
        trained = np.ones(len(ids), bool) if example.trained is None else np.array(example.trained, bool)
        trained[:1] = False
        return TokenSequence(ids.astype(np.int32), trained)
