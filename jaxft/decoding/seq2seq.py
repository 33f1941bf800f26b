"""Generation for T5: greedy, sampled or by beam search. Beams and samples share one encoded source."""

from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxft.decoding.generator import Advance, Answers, BaseGenerator, Prompts, ignore
from jaxft.decoding.sampling import prompt_number
from jaxft.devices import sharding
from jaxft.models.base import Weights
from jaxft.models.t5 import T5, Layer, attend_densely, masked

_SOURCES_ON_A_DEVICE = 8


class Seq2SeqGenerator(BaseGenerator):
    model: T5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.slots = max(self.beams, self.sampling.samples)
        self._start = jax.jit(self._encode)
        replicated = sharding.replicated(self.model.runtime.mesh)
        self._next = jax.jit(self._step, donate_argnums=2, out_shardings=(replicated, None))

    def sample(
        self, weights: Weights, prompts: Prompts, advance: Advance = ignore, prefix: int = 0
    ) -> Answers:
        weights = self._residence.place(weights)
        mesh, (rows, length), answers = self.model.runtime.mesh, self._shape(prompts), []
        for first in range(0, len(prompts), rows):
            some = prompts[first : first + rows]
            tokens, is_source = np.zeros((2, rows, length), np.int32)
            numbers = np.zeros((rows, self.slots), np.int32)
            for row, ids in enumerate(some):
                tokens[row, : len(ids)], is_source[row, : len(ids)], numbers[row] = ids, 1, prompt_number(ids)
            inputs = sharding.place_rows((tokens, is_source, np.full(rows, prefix, np.int32)), mesh)
            source, cache = self._start(weights, *inputs)
            answers += self._answer(weights, source, cache, numbers, len(some))
            advance(len(some))
        return [[self._until_stop(ids) for ids in samples] for samples in answers]

    def lower(self, weights: Weights, prompts: Prompts) -> jax.stages.Lowered:
        shape = self._shape(prompts)
        inputs = *np.zeros((2, *shape), np.int32), np.zeros(shape[0], np.int32)
        return self._start.lower(weights, *sharding.abstract_rows(inputs, self.model.runtime.mesh))

    def _shape(self, prompts: Prompts) -> tuple[int, int]:
        """The rows that are decoded together, and their length."""
        shards, longest = (
            sharding.shard_count(self.model.runtime.mesh, "row"),
            max(map(len, prompts), default=0),
        )
        return shards * min(_SOURCES_ON_A_DEVICE, -(-len(prompts) // shards) or 1), longest + -longest % 64

    def _answer(self, weights: Weights, source: Any, cache: Any, numbers: np.ndarray, count: int) -> Answers:
        """Decodes the answers of the first `count` rows. `numbers` [R, S] has each slot's `prompt_number`."""
        last = np.full_like(numbers, self.model.spec.start_token)
        parents = np.indices(numbers.shape, np.int32)[1]
        searches = [Beams(self.beams, self.stop_tokens, self.max_new_tokens) for _ in range(count)]
        chosen, is_done = [], np.zeros((count, self.slots), bool)
        for index in range(self.max_new_tokens):
            inputs = sharding.place_rows((last.copy(), parents.copy(), numbers), self.model.runtime.mesh)
            found, cache = self._next(weights, source, cache, *inputs, index)
            if self.beams > 1:
                for row, (search, *best) in enumerate(zip(searches, *jax.device_get(found), strict=False)):
                    parents[row], last[row] = search.extend(*best)
                    is_done[row] = search.is_done
            else:
                chosen.append(last := np.asarray(found))
                is_done |= np.isin(last[:count], self.stop_tokens)
            if is_done.all():
                break
        if self.beams > 1:
            return [[search.best()] for search in searches]
        return np.stack(chosen, 2)[:count].tolist()

    def _encode(self, weights: Weights, tokens: jax.Array, is_source: jax.Array, prefix: jax.Array) -> Any:
        """Encodes sources [R, T]. Gives what each layer reads of them, and a cache [L, R, S, P + N, H, D]."""
        model, spec = self.model.bind(weights), self.model.spec
        encoded = model.encode(tokens, is_source)
        source = jax.lax.map(lambda block: block.cross.keys_values(encoded, None), model.layers)
        length = model.prefix_length + self.max_new_tokens
        shape = spec.layers, len(tokens), self.slots, length, spec.heads, spec.head_size
        empty = jnp.zeros(shape, encoded.dtype)
        cache = empty, empty
        if model.prefix:
            front = empty.at[:, :, :, : model.prefix_length]
            cache = jax.tree.map(lambda own: front.set(own[:, :, None]), model.prefix_keys_values(prefix))
        return (source, masked(is_source[:, None] > 0)), self._placed(cache)

    def _placed(self, cache: Any) -> Any:
        axes = None, "row", None, None, "heads", None
        return jax.tree.map(lambda array: sharding.constrain(array, self.model.runtime.mesh, *axes), cache)

    def _step(
        self,
        weights: Weights,
        source: Any,
        cache: Any,
        last: jax.Array,
        parents: jax.Array,
        numbers: jax.Array,
        index: jax.Array,
    ) -> tuple[Any, Any]:
        model, (source, sees_source) = self.model.bind(weights), source
        position, positions = model.prefix_length + index, jnp.arange(cache[0].shape[3])[None]
        bias = masked(positions[None] <= position, model.decoder_bias(position[None, None], positions))

        def layer(hidden: jax.Array, sliced: tuple[Layer, Any]) -> tuple[jax.Array, Any]:
            block, (read, earlier) = sliced
            if self.beams > 1:
                reorder = jax.vmap(lambda array, order: array[order])
                earlier = jax.tree.map(reorder, earlier, (parents, parents))

            def appended(own: Any) -> Any:
                return jax.tree.map(lambda array, new: array.at[:, :, position].set(new), earlier, own)

            def attend(query: jax.Array, *own: jax.Array) -> jax.Array:
                each_slot: Any = jax.vmap(attend_densely, (1, 1, 1, None), 1)
                return each_slot(query[:, :, None], *appended(own), bias)[:, :, 0]

            hidden, own = block(hidden, attend, (*read, sees_source), None)
            return hidden, appended(own)

        hidden, cache = model.decode(last, layer, (source, cache))
        logits = model.logits(hidden)
        if self.beams > 1:  # Enough candidates that every beam can go on, whichever of them end.
            found: Any = jax.lax.top_k(jax.nn.log_softmax(logits), self.beams + len(self.stop_tokens))
        else:
            found = self.sampling.choose(logits, numbers, jnp.indices(numbers.shape)[1], index)
        return found, self._placed(cache)


class Beams:
    def __init__(self, count: int, stop_tokens: Container[int], limit: int) -> None:
        self.count, self.stop_tokens, self.limit = count, stop_tokens, limit
        self.running: list[list[int]] = [[] for _ in range(count)]
        # All beams start alike, so only the first may be continued.
        self.scores = np.where(np.arange(count) == 0, 0, -1e9).astype(np.float32)
        self.finished: list[tuple[float, list[int]]] = []
        self.is_done = False

    def extend(self, log_probabilities: np.ndarray, tokens: np.ndarray) -> tuple[list[int], list[int]]:
        """Takes one step, from each beam's likeliest tokens [beams, candidates]. Gives parents and tokens."""
        totals, length = self.scores[:, None] + log_probabilities, len(self.running[0]) + 1
        going_on: list[tuple[float, int, int]] = []
        for rank, flat in enumerate(np.argsort(-totals, axis=None, kind="stable")):
            parent, column = divmod(int(flat), totals.shape[1])
            total, token = totals[parent, column], int(tokens[parent, column])
            ends = token in self.stop_tokens
            if (ends or length == self.limit) and rank < self.count and not self.is_done:
                self.finished.append((total / length, [*self.running[parent], token]))
            if not ends and len(going_on) < self.count:
                going_on.append((total, parent, token))
        self.finished = sorted(self.finished, key=lambda pair: -pair[0])[: self.count]
        scores, parents, last = zip(*going_on, strict=True)
        self.running = [[*self.running[parent], token] for parent, token in zip(parents, last, strict=True)]
        self.scores = np.array(scores)
        self.is_done |= len(self.finished) == self.count and scores[0] / length <= self.finished[-1][0]
        return list(parents), list(last)

    def best(self) -> list[int]:
        return self.finished[0][1]
