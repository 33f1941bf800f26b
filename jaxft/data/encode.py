"""Turns one split of a task into a cached corpus, and counts what does not fit."""

import array
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxft.data import stored_examples, template
from jaxft.data.chat import ChatFormat, adds_bos, token_ids
from jaxft.data.corpus import Corpus, TokenSequence, write_corpus
from jaxft.data.pairs import PairFormat
from jaxft.data.template import Rewriting
from jaxft.data.tokenising import Chats, Encoded, Tally, Tokeniser
from jaxft.system import cache, storage, terminal
from jaxft.system.entries import cached_folder
from jaxft.system.spool import Spool
from jaxft.system.workers import Workers
from jaxft.tasks import Context, Example, Task, Tokens
from jaxft.tasks.batches import Batch, Batched

# Part of every cache key. Raise it when the same examples would be encoded differently, or a task
# with a fingerprint would make other examples from the same files.
_ENCODING = 6
_EXAMPLES_AT_ONCE = 256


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
            ChatFormat(tokenizer, self.thinking, self.max_length)
            if self.start_token is None
            else PairFormat(tokenizer, self.start_token, self.max_length)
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
        needs_examples = objective != "supervised" or bool(task.metrics and (name != "train" or limit))
        key = task.batches_key(name) if isinstance(task, Batched) else None
        conversations: Sequence[Example] = []
        if key is not None:
            keeps = needs_examples or name != "train"
            contents = [name, repr(task), key, max_new_tokens, context.reads_pairs, keeps]
            fill = functools.partial(self._in_batches, task, name, context, limit, keeps)
        else:
            examples: Iterable[Example | Tokens] = task.examples(name, context)
            if (fingerprint := None if needs_examples else task.fingerprint(name)) is None:
                examples = list(examples)
                examples = [examples[index] for index in _subset(len(examples), limit)]
                contents = [_contents(example) for example in examples]
                conversations = [example for example in examples if isinstance(example, Example)]
            else:
                examples, contents = itertools.islice(examples, limit), [name, repr(task), fingerprint]
            fill = functools.partial(self._in_turn, examples, name)
        # What is counted from here on is counted only once, so it is cached too.
        notes = context.notes.copy()

        def build(folder: Path) -> None:
            tally = Tally(context.notes)
            digest = write_corpus(folder, fill(tally, folder))
            summary = {
                "digest": digest,
                "notes": context.notes - notes,
                "chats": dataclasses.asdict(tally.chats),
            }
            storage.write_json(folder / "summary.json", summary)

        rules = dataclasses.astuple(self.chat.rewriting), self.chat.control.is_on
        folder = cached_folder("tokens", [self._identity, rules, type(task).__name__, limit, contents], build)
        summary = storage.read_json(folder / "summary.json")
        notes += Counter(summary["notes"])
        conversations = conversations if key is None else stored_examples.read_examples(folder)
        return Split(conversations, folder, summary["digest"], notes, Chats(**summary["chats"]))

    @property
    def _tokeniser(self) -> Tokeniser:
        return Tokeniser(self.chat, self.max_length, self.vocabulary)

    def _in_turn(self, examples: Iterable[Any], name: str, tally: Tally, _: Path) -> Iterator[TokenSequence]:
        """Encodes any task's examples, in this process."""
        total = len(examples) if isinstance(examples, list) else None
        with terminal.progress(f"{name}: tokenising", total) as advance:
            for is_chat, run in itertools.groupby(examples, lambda example: isinstance(example, Example)):
                while some := list(itertools.islice(run, _EXAMPLES_AT_ONCE if is_chat else 1)):
                    if is_chat:
                        yield from itertools.chain(*map(tally.add, self._tokeniser.conversations(some)))
                    else:
                        yield from self._tokeniser.pieces(some[0], tally.notes)
                    advance(len(some))

    def _in_batches(
        self,
        task: Any,
        name: str,
        context: Context,
        limit: int | None,
        keeps: bool,
        tally: Tally,
        folder: Path,
    ) -> Iterator[TokenSequence]:
        """Makes and encodes a `Batched` task's examples on all cores, and stores them if it `keeps` them."""
        places = array.array("q")
        with (
            Workers((self._tokeniser, context)) as workers,
            (folder / stored_examples.FILE).open("wb") as file,
        ):
            with terminal.progress(f"{name}: reading", None) as advance:
                batches = task.batches(name, context, lambda jobs: _counted(workers.run(jobs), advance))
            is_chosen = np.zeros(batches.size, bool)
            is_chosen[_subset(batches.size, limit)] = True

            def encode_all() -> Iterator[tuple[Encoded, bytes]]:
                jobs = (
                    functools.partial(_encode, each, is_chosen[each.places], keeps) for each in batches.each
                )
                with terminal.progress(f"{name}: tokenising", int(is_chosen.sum())) as advance:
                    for own_places, encoded, notes in workers.run(jobs):
                        places.extend(() if batches.are_in_order else own_places)
                        tally.notes.update(notes)
                        advance(len(encoded))
                        yield from encoded

            found: Iterable[tuple[Encoded, bytes]] = encode_all()
            if not batches.are_in_order:
                found = Spool(found).select(np.argsort(places))
            for encoded, line in found:
                file.write(line)
                yield from tally.add(encoded)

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


def _encode(
    batch: Batch, is_chosen: np.ndarray, keeps: bool, state: tuple[Tokeniser, Context]
) -> tuple[Any, ...]:
    """The chosen examples' places, their encodings with their lines to store, and the task's notes."""
    tokeniser, context = state[0], dataclasses.replace(state[1], notes=Counter())
    examples = list(itertools.compress(batch.make(context), is_chosen))
    lines = [stored_examples.to_line(example) if keeps else b"" for example in examples]
    encoded = list(zip(tokeniser.conversations(examples), lines, strict=True))
    return list(itertools.compress(batch.places, is_chosen)), encoded, context.notes


def _counted(results: Iterable[Any], advance: Callable[[int], None]) -> Iterator[Any]:
    for result in results:
        advance(len(result))
        yield result


def _subset(count: int, limit: int | None) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:limit])


def _contents(example: Example | Tokens) -> Any:
    if isinstance(example, Example):
        return [example.info.get("source"), *(dict(each) for each in (*example.messages, *example.tools))]
    return [
        np.asarray(example.ids).tolist(),
        None if example.trained is None else np.asarray(example.trained).tolist(),
    ]
