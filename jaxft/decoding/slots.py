"""A decoder's token loop, and its cache of keys and values.

A *slot* is one answer that is being written. All slots of a row read one copy of the row's packed prompts.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxft.attention.mask import Mask, sees, soft_capped
from jaxft.attention.xla import MASKED
from jaxft.decoding.sampling import Sampling
from jaxft.devices import sharding
from jaxft.models.block import KeysValues
from jaxft.models.decoder import Decoder

# A CPU's step takes time for each slot, down to about half this many. An accelerator's waits for the weights.
_FEWEST_TO_HALVE = 24
_NO_WINDOW = 2**31 - 1


class Cache(NamedTuple):
    """The keys and values of the prompts and of each slot's own tokens, of which it may generate N."""

    prompt_key: jax.Array  # [L, R, G, K, D]
    prompt_value: jax.Array
    own_key: jax.Array  # [L, R, G, S, N, D]
    own_value: jax.Array

    @classmethod
    def after_prefill(cls, prompts: KeysValues, slots: int, new_tokens: int, mesh: Mesh) -> "Cache":
        axes = None, "row", "heads", "token", None
        key, value = (sharding.constrain(array.swapaxes(2, 3), mesh, *axes) for array in prompts)
        empty = jnp.zeros((*key.shape[:3], slots, new_tokens, key.shape[-1]), key.dtype)
        empty = sharding.constrain(empty, mesh, *axes, None)
        return cls(key, value, empty, empty)

    def of_slots(self, slots: jax.Array) -> "Cache":
        """Keeps these slots [R, S] of each row."""
        index = slots[None, :, None, :, None, None]
        key, value = (jnp.take_along_axis(own, index, axis=3) for own in (self.own_key, self.own_value))
        return self._replace(own_key=key, own_value=value)

    def appended(self, new: KeysValues, index: jax.Array) -> "Cache":
        """Stores one token for each slot, [L, R, S, G, D]."""
        key, value = (
            jax.lax.dynamic_update_index_in_dim(own, array.swapaxes(2, 3), index, axis=4)
            for own, array in zip((self.own_key, self.own_value), new, strict=True)
        )
        return self._replace(own_key=key, own_value=value)


def attend_cached(
    mask: Mask,
    sees_prompt: jax.Array,
    sees_own: jax.Array,
    cache: Cache,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
) -> jax.Array:
    """Attends from query [R, S, H, D] to one layer's cache and itself. It sees [R, S, K] and [N]."""
    rows, slots, groups, size = key.shape
    grouped = query.reshape(rows, slots, groups, -1, size).swapaxes(1, 2)
    key, value = (array.swapaxes(1, 2)[:, :, :, None] for array in (key, value))
    parts = (
        ("rgkd", cache.prompt_key, cache.prompt_value, sees_prompt[:, None, :, None]),
        ("rgskd", cache.own_key, cache.own_value, sees_own),
        ("rgskd", key, value, True),
    )

    def dot(axes: str, first: jax.Array, second: jax.Array) -> jax.Array:
        return jnp.einsum(axes, first, second, precision="highest", preferred_element_type=jnp.float32)

    def score(axes: str, keys: jax.Array) -> jax.Array:
        return soft_capped(dot(f"rgshd,{axes}->rgshk", grouped, keys) * mask.scale_for(size), mask.soft_cap)

    scores = [jnp.where(visible, score(axes, keys), MASKED) for axes, keys, _, visible in parts]
    peak = jnp.stack([part.max(-1, keepdims=True) for part in scores]).max(0)
    weights = [jnp.exp(part - peak) for part in scores]
    output = sum(
        dot(f"rgshk,{axes}->rgshd", part.astype(values.dtype), values)
        for part, (axes, _, values, _) in zip(weights, parts, strict=True)
    )
    total = sum(part.sum(-1, keepdims=True) for part in weights)
    return jnp.swapaxes(output / total, 1, 2).reshape(query.shape).astype(query.dtype)


class Slots(NamedTuple):
    last_token: jax.Array  # [R, S]: the key index at which the prompt ends
    prompt_number: jax.Array
    sample: jax.Array
    done: jax.Array
    tokens: jax.Array  # [R, S, N]


@dataclasses.dataclass(frozen=True)
class DecodeLoop:
    model: Decoder
    mask: Mask
    sampling: Sampling
    stop_tokens: Sequence[int]

    def choose(self, slots: Slots, hidden: jax.Array, index: jax.Array | int) -> Slots:
        chosen = self.sampling.choose(self.model.logits(hidden), slots.prompt_number, slots.sample, index)
        done = slots.done | jnp.isin(chosen, jnp.array(self.stop_tokens, int))
        return slots._replace(done=done, tokens=slots.tokens.at[:, :, index].set(chosen))

    def finish(self, index: jax.Array, slots: Slots, cache: Cache) -> jax.Array:
        """Decodes the tokens [R, S, N] after `index`. Once half the slots are done, the rest go on alone."""
        rows, count, limit = slots.tokens.shape
        halves = count >= _FEWEST_TO_HALVE and sharding.platform(self.model.runtime.mesh) == "cpu"
        kept = -(-count // 2) if halves else 0

        def goes_on(state: tuple[Any, ...]) -> jax.Array:
            return (state[0] < limit - 1) & ((~state[1].done).sum(1).max() > kept)

        start = index, slots, cache
        index, slots, cache = jax.lax.while_loop(goes_on, lambda state: self._step(*state), start)
        if not kept:
            return slots.tokens
        order = jnp.argsort(slots.done, axis=1)[:, :kept]
        places = jnp.arange(rows)[:, None], order
        rest = self.finish(index, Slots._make(array[places] for array in slots), cache.of_slots(order))
        return slots.tokens.at[places].set(rest)

    def _step(self, index: jax.Array, slots: Slots, cache: Cache) -> tuple[jax.Array, Slots, Cache]:
        mask, limit = self.mask, slots.tokens.shape[2]
        positions = jnp.take_along_axis(mask.positions, slots.last_token, axis=1) + 1 + index
        age = index - jnp.arange(limit)

        def attend(sliced: tuple[Cache, jax.Array], *own: jax.Array) -> jax.Array:
            layer_cache, window = sliced
            # A generated token sees what its prompt's last token sees, but from a later position.
            sees_prompt = sees(
                slots.last_token[:, :, None],
                positions[:, :, None],
                jnp.arange(mask.positions.shape[1]),
                mask.positions[:, None],
                mask.visible_until[:, None],
                window,
            )
            return attend_cached(mask, sees_prompt, (age > 0) & (age < window), layer_cache, *own)

        windows = jnp.array([kind.window or _NO_WINDOW for kind in self.model.spec.layer_kinds])
        newest = slots.tokens[:, :, index]
        hidden, new = self.model.run_layers(newest, positions, positions + 1, attend, (cache, windows))
        return index + 1, self.choose(slots, hidden, index + 1), cache.appended(new, index)
