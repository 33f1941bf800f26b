"""Batched decoding. A shared prefix is computed once, and a finished answer's slot is refilled at once."""

import abc
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxft.data.rows import Packing, sort_key
from jaxft.decoding.constraint import Constraint
from jaxft.decoding.lane import Lane
from jaxft.decoding.residence import Residence
from jaxft.decoding.sampling import Sampling, prompt_number
from jaxft.decoding.slots import POOL_BLOCK, Cache, Slots, TokenLoop
from jaxft.decoding.steering import Steering
from jaxft.decoding.waypoints import empty_links
from jaxft.devices import sharding
from jaxft.errors import UserError
from jaxft.models.base import Weights
from jaxft.models.earlier import Chunk, chunk_length, state_bytes, token_bytes

Prompts = Sequence[Sequence[int]]
Answers = list[list[list[int]]]  # Token ids, by prompt and then by sample
Advance = Callable[[int], Any]  # Reports that this many more prompts are answered
Starts = Sequence[Callable[[], Constraint] | None]  # For each prompt, what starts an answer's constraint
Finished = Callable[[int, list[list[int]]], Any]  # Takes a prompt's number and its answers, once it has all

# A CPU's step takes time for each slot. An accelerator's waits for the weights.
_MOST_SLOTS = {"cpu": 32, "gpu": 128, "tpu": 128}
_FEWEST_SLOTS = 4
# The pool holds the longest prompt, and this many more tokens for each slot.
_PLACES_FOR_A_SLOT = 128
_BYTES_FOR_SLOTS = 3 * 2**30
_USUAL_PROMPT = 8192  # A pool for longer ones would slow every answer, so it waits until one comes.


def ignore(*_: object) -> None:
    pass


@dataclasses.dataclass(eq=False)
class BaseGenerator(abc.ABC):
    """Turns prompts into answers, both as token ids."""

    model: Any
    packing: Packing
    """Its `row_length` is the longest prompt to expect. With a `tree_size` of 1, prompts share nothing."""
    max_new_tokens: int
    stop_tokens: Sequence[int]
    sampling: Sampling = Sampling()  # noqa: RUF009 - it is frozen
    beams: int = 1
    keeps_stop: bool = False
    """Whether an answer ends in the stop token that ended it."""

    def __post_init__(self) -> None:
        self._residence = Residence(self.model)
        self._calls = 0

    def rewind(self, turn: int = 0) -> None:
        """Makes the next call's noise depend on `turn` alone. Otherwise no call repeats another's."""
        self._calls = 2 * turn  # A call may take two passes.

    def _noise(self, prompts: Prompts) -> list[int]:
        """The number that keys each prompt's draws in a new call. One that comes twice gets two."""
        seen, numbers = Counter[int](), []
        for ids in prompts:
            numbers.append(prompt_number(ids, self._calls, seen[number := prompt_number(ids)]))
            seen[number] += 1
        self._calls += 1
        return numbers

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

    def sample_within(
        self, weights: Weights, prompts: Prompts, starts: Starts, advance: Advance = ignore, prefix: int = 0
    ) -> Answers:
        """`sample`, with answers held to constraints. Tokens that those take back count towards the limit."""
        if any(starts):
            raise UserError("Constrained decoding is for decoder-only models. Set constrain to False.")
        return self.sample(weights, prompts, advance, prefix)

    @abc.abstractmethod
    def lower(self, weights: Weights, prompts: Prompts) -> list[jax.stages.Lowered]:
        """The programs that `sample` would run. `weights` may be shapes."""

    def _until_stop(self, ids: Sequence[int]) -> list[int]:
        kept = list(itertools.takewhile(lambda token: token not in self.stop_tokens, ids))
        return list(ids[: len(kept) + self.keeps_stop])


class Generator(BaseGenerator):
    """Generates with a decoder-only model. Its programs do not depend on the number of prompts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._mesh = self.model.runtime.mesh
        self._rows = sharding.shard_count(self._mesh, "row")
        self._prepare(min(self.packing.row_length, _USUAL_PROMPT))

    def _prepare(self, longest: int) -> None:
        model, self._longest = self.model, longest
        self._keys = longest + model.prefix_length
        self._chunk = chunk_length(model.runtime, self._keys)
        for_a_slot = (self.max_new_tokens + _PLACES_FOR_A_SLOT) * token_bytes(model.spec, model.runtime)
        for_a_slot += 2 * state_bytes(model.spec, model.runtime)  # Its own, and its prompt's.
        fitting = max(_BYTES_FOR_SLOTS * self._mesh.size // self._rows // for_a_slot, _FEWEST_SLOTS)
        self._slots = min(_MOST_SLOTS[sharding.platform(self._mesh)], 1 << (fitting.bit_length() - 1))
        places = self._keys + self._chunk + self._slots * _PLACES_FOR_A_SLOT
        self._places = places + -places % POOL_BLOCK
        sizes = self._places, self._slots, self.max_new_tokens
        self._cache = cache = Cache.abstract(model, *sizes, by_layer=self._residence.is_by_layer)
        placed = jax.tree.map(lambda like: like.sharding, cache)

        def start(weights: Weights, prefix: jax.Array) -> Cache:
            return cache.started(model.bind(weights), prefix)

        def prefill(weights: Weights, cache: Cache, chunk: Chunk) -> Cache:
            return cache.prefilled(model.bind(weights), chunk)

        def decode(
            weights: Weights, cache: Cache, slots: Slots, sees: jax.Array, allowed: jax.Array | None = None
        ) -> tuple[Slots, Cache]:
            loop = TokenLoop(model.bind(weights), self.sampling, self.stop_tokens, sees)
            cache = cache.restarted(slots)
            slots, cache = (
                loop.until_one_ends(slots, cache) if allowed is None else loop.step(slots, cache, allowed)
            )
            # Gathering what the loop leaves alone would not have to wait for it. CPU hosts then start the
            # two in different orders, and each waits for the other forever.
            return slots._replace(noise=None, sample=None, state=None), cache

        self._start = jax.jit(start, out_shardings=placed)
        self._prefill = jax.jit(prefill, donate_argnums=1, out_shardings=placed)
        self._decode = jax.jit(
            decode, donate_argnums=1, out_shardings=(sharding.replicated(self._mesh), placed)
        )

    def sample(
        self, weights: Weights, prompts: Prompts, advance: Advance = ignore, prefix: int = 0
    ) -> Answers:
        return self.sample_each(weights, prompts, lambda *_: advance(1), prefix)

    def sample_within(
        self, weights: Weights, prompts: Prompts, starts: Starts, advance: Advance = ignore, prefix: int = 0
    ) -> Answers:
        if not any(starts):
            return self.sample(weights, prompts, advance, prefix)
        if any(self._kept_at_restart(prompts)):
            raise UserError(
                f"This model's RoPE changes at {self.model.spec.rope.original_length:,} tokens, which a "
                "constrained answer cannot cross. Lower model.max_length to that, or set constrain to False."
            )
        return self._continue(self._residence.place(weights), prompts, lambda *_: advance(1), prefix, starts)

    def _kept_at_restart(self, prompts: Prompts) -> list[int]:
        """How long each answer is when its RoPE changes, and all must be computed again. 0: never."""
        rope = self.model.spec.rope
        if not rope.restarts_decoding:
            return [0] * len(prompts)
        kept = [rope.original_length + 1 - self.model.prefix_length - len(prompt) for prompt in prompts]
        return [count if 0 < count < self.max_new_tokens else 0 for count in kept]

    def sample_each(self, weights: Weights, prompts: Prompts, finished: Finished, prefix: int = 0) -> Answers:
        """`sample`, which hands over each prompt's answers while others are still being written."""
        weights, kept = self._residence.place(weights), self._kept_at_restart(prompts)
        answers = self._continue(weights, prompts, lambda n, own: kept[n] or finished(n, own), prefix)
        if not any(kept):
            return answers
        again = [
            (index, number)
            for index, count in enumerate(kept)
            for number, answer in enumerate(answers[index])
            if 0 < count <= len(answer) and answer[count - 1] not in self.stop_tokens
        ]
        longer = [_extended(prompts[index], answers[index][number][: kept[index]]) for index, number in again]
        for (index, number), rest in zip(again, self._continue(weights, longer, ignore, prefix), strict=True):
            joined = answers[index][number][: kept[index]] + rest[number]
            answers[index][number] = joined[: self.max_new_tokens]
        for index in np.flatnonzero(kept).tolist():
            finished(index, answers[index])
        return answers

    def lower(self, weights: Weights, prompts: Prompts) -> list[jax.stages.Lowered]:
        self._make_room(prompts)
        chunk, *slots = sharding.abstract_rows((self._empty_chunk(), *self._empty_slots()), self._mesh)
        return [
            self._prefill.lower(weights, self._cache, chunk),
            self._decode.lower(weights, self._cache, *slots),
        ]

    def _make_room(self, prompts: Prompts) -> None:
        if (longest := max(map(len, prompts))) > self._longest:
            self._prepare(max(longest, min(1 << longest.bit_length(), self.packing.row_length)))

    def _empty_chunk(self) -> Chunk:
        links = empty_links(self._rows, self._chunk) if self.model.spec.has_states else None
        return Chunk.empty(self._rows, self._chunk, self._keys, self._places, links)

    def _empty_slots(self) -> tuple[Slots, np.ndarray]:
        """With the keys that each sees."""
        shape = self._rows, self._slots
        return Slots.empty(*shape, self.max_new_tokens), np.zeros((*shape, self._places), bool)

    def _lanes(self, prompts: Prompts) -> list[Lane]:
        """One for each row of devices. Sorted prompts are dealt in runs, so few prefixes fall into two."""
        longest, root = max(map(len, prompts)), self.model.prefix_length
        self._make_room(prompts)
        numbered = [(number, np.array(ids, np.int32)) for number, ids in enumerate(prompts)]
        numbered.sort(key=lambda each: sort_key(each[1][:-1]))
        shares = self.packing.tree_size > 1 and not self.model.spec.rope.depends_on_length(longest + root)
        lane = functools.partial(
            Lane,
            samples=self.sampling.samples,
            slots=self._slots,
            places=self._places,
            root=root,
            shares=shares,
            has_states=self.model.spec.has_states,
        )
        return [lane([numbered[n] for n in run]) for run in np.array_split(range(len(prompts)), self._rows)]

    def _continue(
        self, weights: Weights, prompts: Prompts, finished: Finished, prefix: int, starts: Starts = ()
    ) -> Answers:
        if not prompts:
            return []
        lanes, noise, weights = self._lanes(prompts), self._noise(prompts), self._residence.by_layer(weights)
        cache, (slots, sees) = self._start(weights, np.int32(prefix)), self._empty_slots()
        found: list[dict[int, list[int]]] = [{} for _ in prompts]
        steering = Steering(self.model.spec.vocabulary, replays=self.model.spec.has_states)
        while True:
            while any(lane.is_short(self._chunk) for lane in lanes):
                chunk = self._empty_chunk()
                for row, lane in enumerate(lanes):
                    if lane.can_prefill(self._chunk):
                        lane.prefill(chunk, row)
                cache = self._prefill(weights, cache, sharding.place_rows(chunk, self._mesh))
            for row, lane in enumerate(lanes):
                for slot, (number, sample, path, state) in lane.admit():
                    values = True, prompts[number][-1], len(path), noise[number], sample, state, 0, 0
                    for array, value in zip(slots, values, strict=True):
                        array[row, slot] = value
                    sees[row, slot], sees[row, slot, path] = False, True
                    if starts and (start := starts[number]):
                        steering.admit((row, slot), start(), prompts[number][-1])
            if not (was_busy := slots.is_busy).any():
                return [[samples[number] for number in sorted(samples)] for samples in found]
            inputs = (slots, sees, steering.allowed(slots)) if starts else (slots, sees)
            after, cache = self._decode(weights, cache, *sharding.place_rows(inputs, self._mesh))
            after = jax.device_get(after)._replace(noise=slots.noise, sample=slots.sample, state=slots.state)
            slots = Slots._make(map(np.array, after))
            steering.advance(slots)
            for row, slot in np.argwhere(was_busy & ~slots.is_busy):
                number, sample, *_ = lanes[row].release(slot)
                found[number][sample] = self._until_stop(
                    slots.answer[row, slot, : slots.count[row, slot]].tolist()
                )
                if len(found[number]) == self.sampling.samples:
                    finished(number, [found[number][each] for each in sorted(found[number])])


def _extended(prompt: Sequence[int], answer: Sequence[int]) -> list[int]:
    return [*prompt, *(~token if prompt[-1] < 0 else token for token in answer)]
