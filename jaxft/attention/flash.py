"""Cuts attention into sweeps over blocks, for a device's `Driver` to run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxft.attention.mask import Mask, full_blocks, live_blocks, pad_axis
from jaxft.attention.sweeps import KeyGradients, Keys, Output, Queries, QueryGradient, Sweep

LARGEST_HEAD = 256

FULL, PARTIAL, EMPTY = range(3)
"""The kinds of a pair of blocks: computed without the mask, with it, or not at all."""

Driver = Callable[[Sweep, Any, Any, jax.Array, Sequence[jax.ShapeDtypeStruct]], Sequence[jax.Array]]
"""Runs a sweep, given `(sweep, own side, other side, kinds [R, own blocks, other blocks], result shapes)`.

The sides are a `Queries` and a `Keys` in whole blocks. Arrays are told apart by their rank: vectors are
[R, T, heads, D], values per head [R, heads, T], and values per token [R, T].
"""


class Blocks(NamedTuple):
    """Tokens in a sweep's own block, and in each block of the other side. One divides the other."""

    own: int
    other: int


def forward(
    driver: Driver, blocks: Blocks, query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask
) -> tuple[jax.Array, jax.Array]:
    """Runs the forward sweep. Returns the output [R, Q, H, D] and the base-2 log-sum-exp [R, H, Q]."""
    rows, count, heads, size = query.shape
    queries, keys, mask = in_whole_blocks(max(blocks), query, key, value, mask)
    shapes = _like(queries.query), jax.ShapeDtypeStruct((rows, heads, queries.query.shape[1]), jnp.float32)
    kinds = _kinds(mask, queries, keys, blocks.own, blocks.other)
    output, log_sum = driver(Output.under(mask, size), queries, keys, kinds, shapes)
    return output[:, :count], log_sum[:, :, :count]


def backward(
    driver: Driver,
    blocks: Blocks,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    output: jax.Array,
    log_sum: jax.Array,
    d_output: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Runs two sweeps, and returns the gradients of query [R, Q, H, D], key and value [R, K, G, D]."""
    queries, keys, mask = in_whole_blocks(max(blocks), query, key, value, mask)
    padding, size = queries.query.shape[1] - query.shape[1], query.shape[-1]
    delta = (output.astype(jnp.float32) * d_output.astype(jnp.float32)).sum(-1).swapaxes(1, 2)
    queries = queries._replace(
        d_output=pad_axis(d_output, 1, padding),
        log_sum=pad_axis(log_sum, 2, padding),
        delta=pad_axis(delta, 2, padding),
    )
    kinds = _kinds(mask, queries, keys, blocks.own, blocks.other)
    (d_query,) = driver(QueryGradient.under(mask, size), queries, keys, kinds, [_like(queries.query)])
    kinds = _kinds(mask, queries, keys, blocks.other, blocks.own).swapaxes(1, 2)
    skipped = mask.constants // max(blocks) * max(blocks)
    keys, kinds = Keys._make(array[:, skipped:] for array in keys), kinds[:, skipped // blocks.own :]
    d_keys = driver(KeyGradients.under(mask, size), keys, queries, kinds, [_like(keys.key)] * 2)
    d_key, d_value = (jnp.pad(array, [(0, 0), (skipped, 0), (0, 0), (0, 0)]) for array in d_keys)
    return d_query[:, : query.shape[1]], d_key[:, : key.shape[1]], d_value[:, : key.shape[1]]


def in_whole_blocks(
    block: int, query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask
) -> tuple[Queries, Keys, Mask]:
    """Pads queries and keys to multiples of `block`, and gives each token what the mask rule needs."""
    query_padding, key_padding = -query.shape[1] % block, -key.shape[1] % block
    mask = mask.padded(query_padding, key_padding)
    query = pad_axis(query, 1, query_padding)
    key, value = pad_axis(key, 1, key_padding), pad_axis(value, 1, key_padding)
    query_indices = jax.lax.broadcasted_iota(jnp.int32, query.shape[:2], 1)
    queries = Queries(query, mask.query_offset + query_indices, mask.query_positions(query.shape[1]))
    positions, until = mask.positions[:, : key.shape[1]], mask.visible_until[:, : key.shape[1]]
    return queries, Keys(key, value, mask.first_viewers(key.shape[1]), positions, until), mask


class HeadPairing:
    """Which heads meet: a query head its group's key head, and a key head each of its query heads in turn."""

    def __init__(self, own: Any, other: Any) -> None:
        self.own_heads, other_heads = own[0].shape[2], other[0].shape[2]
        self.turns = max(other_heads // self.own_heads, 1)
        self._sharers = max(self.own_heads // other_heads, 1)

    def other_head(self, own_head: jax.Array, turn: jax.Array | int) -> jax.Array:
        return jax.lax.div(own_head, jnp.int32(self._sharers)) * self.turns + turn

    def heads_of(self, number: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The own and the other head that meet in this turn, counted over all own heads."""
        own_head, turn = (divide(number, jnp.int32(self.turns)) for divide in (jax.lax.div, jax.lax.rem))
        return own_head, self.other_head(own_head, turn)


def _kinds(mask: Mask, queries: Queries, keys: Keys, query_block: int, key_block: int) -> jax.Array:
    sizes = queries.query.shape[1], keys.key.shape[1], query_block, key_block
    return jnp.where(full_blocks(mask, *sizes), FULL, jnp.where(live_blocks(mask, *sizes), PARTIAL, EMPTY))


def _like(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
