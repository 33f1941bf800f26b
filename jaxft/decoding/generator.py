"""Batched decoding. Prompts are packed as in training, so a shared prefix is computed once."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxft.data.batch import Batch
from jaxft.data.corpus import TokenSequence
from jaxft.data.pack import empty_batch, pack, plan_once
from jaxft.data.rows import Packing, Row
from jaxft.decoding.residence import Residence
from jaxft.decoding.sampling import Sampling, prompt_number
from jaxft.decoding.slots import Cache, DecodeLoop, Slots
from jaxft.devices import sharding
from jaxft.models.base import Weights

Prompts = Sequence[Sequence[int]]
Answers = list[list[list[int]]]  # Token ids, by prompt and then by sample
Advance = Callable[[int], Any]  # Reports that this many more prompts are answered

_MOST_PROMPTS = 64
_MOST_SLOTS = 128


def ignore(count: int) -> None:
    pass


@dataclasses.dataclass(eq=False)
class BaseGenerator(abc.ABC):
    """Turns prompts into answers, both as token ids."""

    model: Any
    packing: Packing
    max_new_tokens: int
    stop_tokens: Sequence[int]
    sampling: Sampling = Sampling()  # noqa: RUF009 - it is frozen
    beams: int = 1

    def __post_init__(self) -> None:
        self._residence = Residence(self.model)

    def __call__(
        self, weights: Weights, prompts: Prompts, advance: Advance = ignore, prefix: int = 0
    ) -> list[list[int]]:
        """Generates one answer for each prompt: the first of its samples."""
        return [samples[0] for samples in self.sample(weights, prompts, advance, prefix)]

    @abc.abstractmethod
    def sample(
        self, weights: Weights, prompts: Prompts, advance: Advance = ignore, prefix: int = 0
    ) -> Answers:
        """Generates each prompt's answers, without stop tokens. `prefix` is the index of a tuned prefix."""

    @abc.abstractmethod
    def lower(self, weights: Weights, prompts: Prompts) -> jax.stages.Lowered:
        """The program with the most memory that `sample` would run. `weights` may be shapes."""

    def _until_stop(self, ids: Sequence[int]) -> list[int]:
        return list(itertools.takewhile(lambda token: token not in self.stop_tokens, ids))


class Generator(BaseGenerator):
    """Generates with a decoder-only model. All samples of a prompt go on from one prefill."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._decode_rows = jax.jit(self._decode, out_shardings=sharding.replicated(self.model.runtime.mesh))

    def sample(
        self, weights: Weights, prompts: Prompts, advance: Advance = ignore, prefix: int = 0
    ) -> Answers:
        weights = self._residence.place(weights)
        answers, rope = self._continue(weights, prompts, advance, prefix), self.model.spec.rope
        if not rope.restarts_decoding:
            return answers
        kept = [rope.original_length + 1 - self.model.prefix_length - len(prompt) for prompt in prompts]
        again = [
            (index, number)
            for index, count in enumerate(kept)
            for number, answer in enumerate(answers[index])
            if 0 < count <= len(answer)
        ]
        longer = [[*prompts[index], *answers[index][number][: kept[index]]] for index, number in again]
        for (index, number), rest in zip(again, self._continue(weights, longer, ignore, prefix), strict=True):
            joined = answers[index][number][: kept[index]] + rest[number]
            answers[index][number] = joined[: self.max_new_tokens]
        return answers

    def lower(self, weights: Weights, prompts: Prompts) -> jax.stages.Lowered:
        mesh, (_, _, length, most) = self.model.runtime.mesh, self._plan(prompts)
        at_once = sharding.shard_count(mesh, "row")
        inputs = empty_batch(length, at_once), *np.zeros((2, at_once, most), np.int32)
        return self._decode_rows.lower(weights, *sharding.abstract_rows(inputs, mesh))

    def _plan(self, prompts: Prompts) -> tuple[list[TokenSequence], list[Row], int, int]:
        """The prompts as sequences, their rows, the rows' length, and the most prompts in a row."""
        longest = max(map(len, prompts), default=0)
        by_length = self.model.spec.rope.depends_on_length(longest + self.model.prefix_length)
        tree_size = 1 if by_length else min(self.packing.tree_size, _MOST_PROMPTS)
        packing = Packing(max(self.packing.row_length, longest), tree_size, _MOST_PROMPTS)
        sequences = [TokenSequence(np.array(ids, np.int32), np.zeros(len(ids), bool)) for ids in prompts]
        rows, length = plan_once(sequences, packing)
        return sequences, rows, length, max((sum(map(len, row)) for row in rows), default=0)

    def _continue(self, weights: Weights, prompts: Prompts, advance: Advance, prefix: int) -> Answers:
        mesh, (sequences, rows, length, most) = self.model.runtime.mesh, self._plan(prompts)
        at_once = sharding.shard_count(mesh, "row")
        answers: Answers = [[] for _ in prompts]
        for first in range(0, len(rows), at_once):
            batch, ends = pack(sequences, rows[first : first + at_once], length, at_once)
            batch.prefix_index[:] = prefix
            last_tokens, numbers = np.full((2, at_once, most), -1, np.int32)
            for place, row in enumerate(ends):
                last_tokens[place, : len(row)] = list(row.values())
                numbers[place, : len(row)] = [prompt_number(prompts[index]) for index in row]
            tokens = self._decode_rows(weights, *sharding.place_rows((batch, last_tokens, numbers), mesh))
            for row, generated in zip(ends, np.asarray(tokens).tolist(), strict=False):
                for index, samples in zip(row, generated, strict=False):
                    answers[index] = [self._until_stop(ids) for ids in samples]
                advance(len(row))
        return answers

    def _decode(
        self, weights: Weights, batch: Batch, last_tokens: jax.Array, numbers: jax.Array
    ) -> jax.Array:
        """Generates tokens [R, prompts, samples, N].

        `last_tokens` [R, prompts] has the index of each prompt's last token, or -1 for no prompt.
        """
        model, limit, count = self.model.bind(weights), self.max_new_tokens, self.sampling.samples
        hidden, prompts = model(batch.tokens, batch.positions, batch.visible_until, None, batch.prefix_index)
        mask = model.mask(batch.positions, batch.visible_until)
        loop = DecodeLoop(model, mask, self.sampling, self.stop_tokens)
        # Samples are decoded side by side as far as the slots allow, and then in turns.
        rows, most = last_tokens.shape
        divisors = (n for n in range(1, count + 1) if count % n == 0)
        together = max(n for n in divisors if n == 1 or n * most <= _MOST_SLOTS)
        last_tokens, numbers = (jnp.repeat(array, together, axis=1) for array in (last_tokens, numbers))
        unused, last_tokens = last_tokens < 0, jnp.maximum(last_tokens, 0)
        last_states = jnp.take_along_axis(hidden, last_tokens[:, :, None], axis=1)

        def one_turn(turn: jax.Array) -> jax.Array:
            samples = jnp.broadcast_to(turn * together + jnp.arange(most * together) % together, unused.shape)
            tokens = jnp.zeros((*unused.shape, limit), jnp.int32)
            slots = Slots(last_tokens + model.prefix_length, numbers, samples, unused, tokens)
            cache = Cache.after_prefill(prompts, most * together, limit, model.runtime.mesh)
            return loop.finish(jnp.int32(0), loop.choose(slots, last_states, 0), cache)

        turns = jax.lax.map(one_turn, jnp.arange(count // together)).reshape(-1, rows, most, together, limit)
        return turns.transpose(1, 2, 0, 3, 4).reshape(rows, most, count, limit)
