"""Turns one split of a task into a cached corpus, and counts what does not fit."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxft.data import template
from jaxft.data.chat import REASONED, ChatFormat, Survey, adds_bos, token_ids
from jaxft.data.corpus import Corpus, TokenSequence, write_corpus
from jaxft.data.pairs import PairFormat
from jaxft.data.template import Rewriting
from jaxft.errors import UserError
from jaxft.system import cache, storage, terminal
from jaxft.tasks import Context, Example, Task, Tokens

# Part of every cache key. Raise it when the same examples would be encoded differently, or a task
# with a fingerprint would make other examples from the same files.
_ENCODING = 5
_EXAMPLES_AT_ONCE = 256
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


@dataclasses.dataclass(frozen=True)
class Split:
    conversations: Sequence[Example]
    """All of them, also those too long for the corpus: they stay in a score's denominator."""
    folder: Path
    digest: str
    notes: Counter[str]
    chats: Chats

    @property
    def has_conversations(self) -> bool:
        """True also for a cached split that was not read again, whose `conversations` is empty."""
        return bool(self.chats.count)

    @property
    def is_scored(self) -> bool:
        """False where no conversation ends in an answer."""
        return not self.conversations or any(example.is_answered for example in self.conversations)

    def corpus(self) -> Corpus:
        return Corpus([self.folder])


Splits = dict[str, tuple[Task, Split]]
"""The train, validation or test split of each task, by the task's name."""


@dataclasses.dataclass
class ExampleEncoder:
    """Tokenises tasks' examples for one model."""

    tokenizer: Any
    max_length: int
    vocabulary: int
    start_token: int | None = None
    """What an encoder-decoder starts its answer from. None for a decoder."""
    thinking: str = "auto"

    @functools.cached_property
    def chat(self) -> ChatFormat | PairFormat:
        tokenizer = self.tokenizer
        return (
            ChatFormat(tokenizer, self.thinking)
            if self.start_token is None
            else PairFormat(tokenizer, self.start_token)
        )

    def context(self, max_new_tokens: int) -> Context:
        tokenizer = self.tokenizer
        return Context(
            max_length=self.max_length,
            room=self.max_length - self.chat.overhead,
            answer_room=max_new_tokens,
            tokenize=functools.partial(token_ids, tokenizer),
            bos=tokenizer.bos_token_id if adds_bos(tokenizer) else None,
            eos=tokenizer.eos_token_id,
            trains_reasoning=self.thinking != "off" and self.start_token is None,
        )

    def split(
        self,
        task: Task,
        name: str,
        *,
        max_new_tokens: int = 0,
        limit: int | None = None,
        objective: str = "supervised",
    ) -> Split:
        context = dataclasses.replace(self.context(max_new_tokens), reads_pairs=objective == "dpo")
        examples: Iterable[Example | Tokens] = task.examples(name, context)
        needs_examples = objective != "supervised" or (task.metrics and (name != "train" or limit))
        contents, conversations = None if needs_examples else task.fingerprint(name), []
        if contents is None:
            examples = _subset(list(examples), limit)
            contents = [_contents(example) for example in examples]
            conversations = [example for example in examples if isinstance(example, Example)]
        else:
            examples, contents = itertools.islice(examples, limit), [name, repr(task), contents]
        # What is counted from here on is counted only once, so it is cached too.
        notes = context.notes.copy()
        folder = cache.cache_folder("tokens") / cache.digest(
            [self._identity, dataclasses.astuple(self.chat.rewriting), type(task).__name__, limit, contents]
        )
        if not folder.exists():
            total, chats = len(examples) if isinstance(examples, list) else None, Chats()
            with (
                storage.staged_folder(folder, replace=False) as staging,
                terminal.progress(f"{name}: tokenising", total) as advance,
            ):
                digest = write_corpus(
                    staging, self._sequences(_counted(examples, advance), context.notes, chats)
                )
                summary: Any = {
                    "digest": digest,
                    "notes": context.notes - notes,
                    "chats": dataclasses.asdict(chats),
                }
                storage.write_json(staging / "summary.json", summary)
        summary = storage.read_json(folder / "summary.json")
        notes += Counter(summary["notes"])
        return Split(conversations, folder, summary["digest"], notes, Chats(**summary["chats"]))

    def settle_thinking(self, splits: Iterable[Split], *, trains: bool) -> None:
        """Under `auto`, generation reasons if most chats do. Unless it `trains`, an export decides."""
        count, reasoned = np.sum(
            [(0, 0), *((split.chats.count, split.chats.reasoned) for split in splits)], 0
        )
        if (
            self.thinking == "auto"
            and count
            and (trains or template.exported_thinking(self.chat.own) is None)
        ):
            self.chat.thinks = bool(2 * reasoned > count)

    def settle_rewriting(self, splits: Iterable[Split]) -> str | None:
        """Rewrites for all conversations what any needed, since an export has one template for all.

        If that changes some that are already encoded, so that the splits must be made again, it returns the
        place of a conversation that is the reason.
        """
        found = [
            (Rewriting(*needed), Rewriting(*possible), place)
            for split in splits
            for needed, possible, place in split.chats.rewritings
        ]
        needs = [self.chat.rewriting, *(needed for needed, _, _ in found)]
        self.chat.rewriting = chosen = Rewriting(
            any(each.tools for each in needs), max(each.system for each in needs)
        )
        for needed, possible, _ in found:
            if (chosen.tools and possible.tools > needed.tools) or min(
                chosen.system, possible.system
            ) > needed.system:
                return max(found, key=lambda each: each[0])[2]
        return None

    @functools.cached_property
    def _identity(self) -> str:
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        limits = [_ENCODING, self.max_length, self.vocabulary, adds_bos(tokenizer), self.start_token]
        return cache.digest([limits, rules, tokenizer.special_tokens_map, self.chat.own, self.thinking])

    def _sequences(
        self, examples: Iterable[Example | Tokens], notes: Counter[str], chats: Chats
    ) -> Iterator[TokenSequence]:
        for is_chat, run in itertools.groupby(examples, lambda example: isinstance(example, Example)):
            encode = functools.partial(self._conversations, chats=chats) if is_chat else self._pieces
            yield from encode(run, notes)

    def _conversations(
        self, examples: Iterator[Any], notes: Counter[str], chats: Chats
    ) -> Iterator[TokenSequence]:
        first_places: dict[str, str] = {}
        while some := list(itertools.islice(examples, _EXAMPLES_AT_ONCE)):
            surveys: list[Survey] = []
            encoded = self.chat.encode(
                [each.messages for each in some], [each.tools for each in some], surveys
            )
            for example, sequences, survey in zip(some, encoded, surveys, strict=True):
                place = str(example.info.get("source") or f"example {chats.count}")
                chats.add(survey, place)
                for remark in sorted(survey.remarks):
                    notes[f"{remark} (first in {first_places.setdefault(remark, place)})"] += 1
                if not sequences:
                    notes[UNANSWERED] += 1
                for ids, trained in sequences:
                    if len(ids) > self.max_length:
                        notes[f"{TOO_LONG} model.max_length={self.max_length}"] += 1
                        continue
                    if self.tokenizer.unk_token_id not in (None, self.chat.terminator):
                        is_lossy = self.tokenizer.unk_token_id in itertools.compress(ids, trained)
                        notes["with characters in the answer that the tokenizer lacks"] += is_lossy
                    yield self._checked(Tokens(ids, trained))

    def _pieces(self, examples: Iterator[Any], notes: Counter[str]) -> Iterator[TokenSequence]:
        """Pieces overlap by one token, so that each token of a long example is still a target once."""
        if self.start_token is not None:
            raise UserError(
                "T5 learns from pairs of a prompt and an answer, not from plain text or token ids."
            )
        for example in examples:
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


def _counted(examples: Iterable[Any], advance: Callable[[int], None]) -> Iterator[Any]:
    for example in examples:
        yield example
        advance(1)


def _subset(examples: list[Any], limit: int | None) -> list[Any]:
    chosen = np.random.default_rng(0).permutation(len(examples))[:limit]
    return [examples[index] for index in sorted(chosen)]


def _contents(example: Example | Tokens) -> Any:
    if isinstance(example, Example):
        return [example.info.get("source"), *(dict(each) for each in (*example.messages, *example.tools))]
    return [
        np.asarray(example.ids).tolist(),
        None if example.trained is None else np.asarray(example.trained).tolist(),
    ]
