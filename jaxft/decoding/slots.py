"""A decoder's two programs, prefill and the token loop, and their cache of keys and values.

A *slot* is one answer that is being written, of up to N tokens. All slots of a row read one pool of the
prompts' keys, so a prefix that they share is held, and read, once. A layer that carries a state has one
for each slot, which starts as a copy of its prompt's.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxft.attention.mask import block_lists, soft_capped
from jaxft.attention.xla import MASKED
from jaxft.decoding.sampling import Sampling
from jaxft.decoding.waypoints import state_places
from jaxft.devices import sharding
from jaxft.models.base import ByLayer
from jaxft.models.context import cached_at
from jaxft.models.decoder import Decoder
from jaxft.models.delta import Signals, State, one_token
from jaxft.models.earlier import Chunk, Earlier, Kept, abstract_states
from jaxft.models.spec import Stack

POOL_BLOCK = 256
"""A CPU reads only those blocks of the pool that a slot sees. An accelerator reads it whole."""
_NO_WINDOW = _NEVER = 2**31 - 1


class Cache(NamedTuple):
    pool: Kept  # Keys and values, [L, R, G, K, D] each
    positions: Any  # [R, K]
    own: Kept  # Keys and values, [L, R, G, S, N, D] each: a ring, in which all slots write the same column
    column: Any
    counts: Any  # [R, S, N]: how many tokens its answer had when each column was written
    prompt_states: Kept  # [L, R, places, ...]
    states: Kept  # [L, R, S, ...]

    @classmethod
    def abstract(cls, model: Decoder, places: int, slots: int, new_tokens: int, *, by_layer: bool) -> "Cache":
        """`by_layer` is for a CPU, which would also widen a whole 16-bit array to read a part of it."""
        spec, mesh, dtype = model.spec, model.runtime.mesh, jnp.float32 if by_layer else model.runtime.dtype

        def like(shape: tuple[int, ...], dtype: Any, *axes: str | None) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding.sharding_for(mesh, shape, axes))

        rows, axes = sharding.shard_count(mesh, "row"), (None, "row", "heads", "token", None)
        pool: Kept = {}
        own: Kept = {}
        for stack in (stack for stack in spec.stacks.values() if stack.has_keys):
            layers, groups, size = len(stack.layers), stack.spec.key_value_heads, stack.spec.head_size
            half = like((layers, rows, groups, places, size), dtype, *axes)
            ring: Any = like((layers, rows, groups, slots, new_tokens, size), dtype, *axes, None)
            if by_layer:
                of_layer: Any = like(ring.shape[1:], dtype, *axes[1:], None)
                ring = ByLayer([of_layer] * layers)
            pool[stack.name], own[stack.name] = (half, half), (ring, ring)
        positions = like((rows, places), jnp.int32, "row", None)
        counts = like((rows, slots, new_tokens), jnp.int32, "row", None, None)
        states = (
            abstract_states(spec, model.runtime, row=rows, place=n) for n in (state_places(slots), slots)
        )
        return cls(pool, positions, own, like((), jnp.int32), counts, *states)

    def started(self, model: Decoder, prefix: jax.Array) -> "Cache":
        """An empty cache of these shapes, with any tuned prefix in the pool's first places."""
        cache = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), self)
        rows, count = len(cache.positions), model.prefix_length
        if not count:
            return cache
        places = jnp.broadcast_to(jnp.arange(count), (rows, count))
        return cache.with_prompts(
            places, places, {"layers": model.prefix_keys_values(jnp.full(rows, prefix))}
        )

    def prefilled(self, model: Decoder, chunk: Chunk) -> "Cache":
        def read_keys(part: jax.Array, layer: jax.Array, places: jax.Array) -> jax.Array:
            return part[layer, :, places].astype(model.runtime.dtype)

        def read_states(part: jax.Array, layer: jax.Array, places: jax.Array) -> jax.Array:
            return part[layer, places]

        def write_states(part: jax.Array, new: jax.Array) -> jax.Array:
            write = jax.vmap(lambda row, places, new: row.at[:, places].set(new, mode="drop"), (1, 0, 1), 1)
            return write(part, chunk.reads.links.targets, new)

        def of_layer(name: str, layer: jax.Array) -> Any:
            if name in self.pool:
                read, parts, places = read_keys, self.pool[name], chunk.reads.places
            else:
                read, parts, places = read_states, self.prompt_states[name], chunk.reads.links.sources
            return tuple(jax.vmap(read, (1, None, 0))(part, layer, places) for part in parts)

        rows = chunk.tokens, chunk.positions, chunk.visible_until, chunk.lengths
        kept = model.after(Earlier(chunk.reads, of_layer), *rows).kept
        states = _each(write_states, self.prompt_states, kept)
        return self.with_prompts(chunk.places, chunk.positions, kept)._replace(prompt_states=states)

    def with_prompts(self, places: jax.Array, positions: jax.Array, new: Kept) -> "Cache":
        """Stores keys and values [L, R, Q, G, D] at `places` [R, Q]."""

        def write(half: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
            return half.at[:, :, places].set(values.swapaxes(1, 2).astype(half.dtype), mode="drop")

        pool = _each(lambda half, own: jax.vmap(write, (1, 0, 1), 1)(half, places, own), self.pool, new)
        put = jax.vmap(lambda row, places, values: row.at[places].set(values, mode="drop"))
        return self._replace(pool=pool, positions=put(self.positions, places, positions))

    def restarted(self, slots: "Slots") -> "Cache":
        """Gives the slots that have written nothing their prompts' states."""

        def restart(own: jax.Array, pool: jax.Array) -> jax.Array:
            places, count = (
                a.reshape(1, *a.shape, *[1] * (own.ndim - 3)) for a in (slots.state, slots.count)
            )
            start = jax.vmap(lambda row, places: row[:, places], (1, 0), 1)(pool, slots.state)
            return jnp.where(count > 0, own, jnp.where(places >= 0, start, 0))

        return self._replace(states=_each(restart, self.states, self.prompt_states))

    def cut_to(self, count: jax.Array) -> "Cache":
        """Forgets what a slot's earlier answer wrote, and the tokens that were taken back."""
        return self._replace(counts=jnp.where(self.counts < count[..., None], self.counts, _NEVER))

    def appended(self, new: Kept, count: jax.Array) -> "Cache":
        """Stores one token's keys and values [L, R, S, G, D] for each slot, and its new state."""

        def write(half: jax.Array | ByLayer, values: jax.Array) -> Any:
            if isinstance(half, ByLayer):
                return ByLayer([write(array, values[layer]) for layer, array in enumerate(half.arrays)])
            values = values.swapaxes(-2, -3).astype(half.dtype)
            return jax.lax.dynamic_update_index_in_dim(half, values, self.column, axis=half.ndim - 2)

        own, states = _each(write, self.own, new), {name: new[name] for name in self.states}
        counts = jax.lax.dynamic_update_index_in_dim(self.counts, count, self.column, axis=2)
        return self._replace(
            own=own, column=(self.column + 1) % counts.shape[2], counts=counts, states=states
        )


def _each(function: Callable[[Any, Any], Any], held: Kept, other: Kept) -> Any:
    """Applies the function to both arrays of each stack that is `held`, and to the `other` ones of that."""
    return {name: tuple(map(function, parts, other[name])) for name, parts in held.items()}


class Slots(NamedTuple):
    is_busy: Any  # [R, S]
    token: Any  # The next to run: at first the prompt's last
    position: Any
    noise: Any  # With `sample`, it keys the random draws.
    sample: Any
    state: Any  # The place of its prompt's
    count: Any  # Of the tokens written so far
    answer: Any  # [R, S, N]

    @classmethod
    def empty(cls, rows: int, slots: int, new_tokens: int) -> "Slots":
        numbers = np.zeros((6, rows, slots), np.int32)
        return cls._make([numbers[0] > 0, *numbers, np.zeros((rows, slots, new_tokens), np.int32)])


@dataclasses.dataclass(frozen=True)
class TokenLoop:
    model: Decoder
    sampling: Sampling
    stop_tokens: Sequence[int]
    sees: jax.Array  # [R, S, K]: the keys of each slot's prompt

    def until_one_ends(self, slots: Slots, cache: Cache) -> tuple[Slots, Cache]:
        def goes_on(state: tuple[Slots, Cache]) -> jax.Array:
            return (state[0].is_busy == slots.is_busy).all()

        return jax.lax.while_loop(goes_on, lambda state: self.step(*state), (slots, cache))

    def step(self, slots: Slots, cache: Cache, allowed: jax.Array | None = None) -> tuple[Slots, Cache]:
        """Adds a token to each answer. `allowed` [R, S, V / 32] has a bit for each that may come."""
        limit, cache = slots.answer.shape[2], cache.cut_to(slots.count)
        context = _InCache(self.model, self.sees, slots, cache)
        hidden, new, _ = self.model.run_layers(
            slots.token, slots.position, slots.position + 1, slots.is_busy, context
        )
        logits = self.model.logits(hidden)
        if allowed is not None:
            bits = allowed[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1
            logits = jnp.where(bits.reshape(*logits.shape[:2], -1)[..., : logits.shape[2]], logits, -jnp.inf)
        chosen = self.sampling.choose(logits, slots.noise, slots.sample, slots.count)
        if any(isinstance(keys, ByLayer) for keys, _ in cache.own.values()):
            # This adds 0. Unless the write so depends on every read, XLA copies the cache for it.
            cache = cache._replace(column=cache.column + jnp.minimum(chosen.min(), 0))
        cache = cache.appended(new, slots.count)
        is_here = slots.is_busy[..., None] & (jnp.arange(limit) == slots.count[..., None])
        ends = jnp.isin(chosen, jnp.array(self.stop_tokens, int)) | (slots.count + 1 == limit)
        slots = slots._replace(
            is_busy=slots.is_busy & ~ends,
            token=jnp.where(slots.token < 0, ~chosen, chosen),  # An adapter that is off stays off.
            position=slots.position + slots.is_busy,
            count=slots.count + slots.is_busy,
            answer=jnp.where(is_here, chosen[..., None], slots.answer),
        )
        return slots, cache


class _InCache:
    """The `Context` of each slot's next token: its prompt, its answer so far, and itself."""

    def __init__(self, model: Decoder, sees: jax.Array, slots: Slots, cache: Cache) -> None:
        self.spec, self.slots, self.cache, mesh = model.spec, slots, cache, model.runtime.mesh
        self.sees, self.age = sees & slots.is_busy[..., None], slots.count[..., None] - cache.counts
        self.skips = sharding.platform(mesh) == "cpu" and sharding.shard_count(mesh, "token") == 1
        self.blocks, self.live = block_lists(self.sees.any((0, 1)).reshape(-1, POOL_BLOCK).any(1))

    def by_layer(self, stack: Stack) -> Any:
        if stack.spec.delta:
            return self.cache.states[stack.name]
        windows = np.array([kind.window or _NO_WINDOW for kind in stack.kinds], np.int32)
        return cached_at(self.spec, stack)[1], windows, self.cache.own.get(stack.name)

    def recur(self, stack: Stack, own: Any, signals: Signals) -> tuple[jax.Array, State]:
        return one_token(stack.spec, own, signals)

    def attend(
        self, stack: Stack, own: Any, query: jax.Array, key: jax.Array, value: jax.Array, sinks: Any
    ) -> jax.Array:
        (layer, window, ring), (rows, count, groups, size) = own, key.shape
        name, places = cached_at(self.spec, stack)
        ring = ring or [half[int(places[0])] for half in self.cache.own[name]]
        grouped = query.reshape(rows, count, groups, -1, size).swapaxes(1, 2)  # [R, G, S, H / G, D]
        key, value = (array.swapaxes(1, 2)[:, :, :, None] for array in (key, value))
        peak = self._scaled((grouped.astype(jnp.float32) * key).sum(-1, keepdims=True))
        sums = jnp.broadcast_to(value.astype(jnp.float32), grouped.shape), peak, jnp.ones_like(peak)
        if sinks is not None:
            sinks = sinks.reshape(groups, 1, -1, 1)
            highest = jnp.maximum(peak, sinks)
            weight = jnp.exp(peak - highest)
            sums = sums[0] * weight, highest, weight + jnp.exp(sinks - highest)

        def add(sums: Any, axes: str, keys: jax.Array, values: jax.Array, visible: jax.Array) -> Any:
            output, peak, total = sums
            scores = self._scaled(_dot(f"rgshd,{axes}->rgshk", grouped.astype(keys.dtype), keys))
            scores = jnp.where(visible[:, None, :, None], scores, MASKED)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            output = output * decay + _dot(f"rgshk,{axes}->rgshd", weights.astype(values.dtype), values)
            return output, new_peak, total * decay + weights.sum(-1, keepdims=True)

        def add_prompts(sums: Any, first: Any, length: int) -> Any:
            keys, values = (
                jax.lax.dynamic_slice(half, (layer, 0, 0, first, 0), (1, rows, groups, length, size))[0]
                for half in self.cache.pool[name]
            )
            sees, positions = (
                jax.lax.dynamic_slice_in_dim(array, first, length, axis=-1)
                for array in (self.sees, self.cache.positions)
            )
            is_near = self.slots.position[..., None] - positions[:, None] < window
            return add(sums, "rgkd", keys, values, sees & is_near)

        def add_block(turn: jax.Array, sums: Any) -> Any:
            return add_prompts(sums, self.blocks[turn] * POOL_BLOCK, POOL_BLOCK)

        is_own = (self.age > 0) & (self.age < window)
        sums = add(sums, "rgskd", ring[0], ring[1], is_own)
        if self.skips:
            output, _, total = jax.lax.fori_loop(0, self.live, add_block, sums)
        else:
            output, _, total = add_prompts(sums, 0, self.sees.shape[2])
        return jnp.swapaxes(output / total, 1, 2).reshape(query.shape).astype(query.dtype)

    def _scaled(self, products: jax.Array) -> jax.Array:
        scale = self.spec.head_size**-0.5 if self.spec.attention_scale is None else self.spec.attention_scale
        return soft_capped(products * scale, self.spec.attention_cap)


def _dot(axes: str, first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.einsum(axes, first, second, precision="highest", preferred_element_type=jnp.float32)
