"""The one mask rule, for single pairs and for whole blocks."""

import dataclasses

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """Query i sees key j when j <= i < visible_until[j], and their positions are less than `window` apart.

    The queries are the keys from `query_offset` on, so query q of the array has i = query_offset + q.
    A key with visible_until[j] <= j is padding. The examples `a b C` and `a b D E` share `a b`:

        key             a b C D E .
        visible_until   5 5 3 5 5 0
        query C sees    x x x
        query E sees    x x   x x        not C, whose branch ended at index 3

    A visible pair's score is `scale` x (query . key), by default with 1 / sqrt(D). With a `soft_cap`, it
    then becomes soft_cap x tanh(score / soft_cap).

    Keys that were computed earlier come first, those of several trees side by side. With them the rule is
    visible_from[j] <= i < visible_until[j], and the first `constants` keys need no gradient.
    """

    visible_until: jax.Array  # [R, K]
    positions: jax.Array  # [R, K]
    query_offset: jax.Array | int = 0
    window: int | None = dataclasses.field(default=None, metadata={"static": True})
    scale: float | None = dataclasses.field(default=None, metadata={"static": True})
    soft_cap: float | None = dataclasses.field(default=None, metadata={"static": True})
    visible_from: jax.Array | None = None  # [R, K]; by default each key's own index
    constants: int = dataclasses.field(default=0, metadata={"static": True})

    def first_viewers(self, keys: int) -> jax.Array:  # [R, keys]
        if self.visible_from is None:
            return jax.lax.broadcasted_iota(jnp.int32, (len(self.positions), keys), 1)
        return self.visible_from[:, :keys]

    def scale_for(self, head_size: int) -> float:
        return head_size**-0.5 if self.scale is None else self.scale

    def query_positions(self, count: int) -> jax.Array:  # [R, count]
        return jax.lax.dynamic_slice_in_dim(self.positions, self.query_offset, count, axis=-1)

    def padded(self, queries: int, keys: int) -> "Mask":
        """The mask for arrays padded by `queries` and `keys` entries, to fill their last blocks.

        The mask grows by both, so that the padded queries still lie inside it.
        """
        return jax.tree.map(lambda a: pad_axis(a, 1, queries + keys) if jnp.ndim(a) else a, self)


def pad_axis(array: jax.Array, axis: int, count: int) -> jax.Array:
    return jnp.pad(array, [(0, count if index == axis else 0) for index in range(array.ndim)])


def sees(
    query_index: jax.Array,
    query_position: jax.Array,
    key_index: jax.Array,
    key_position: jax.Array,
    visible_until: jax.Array,
    window: jax.Array | int | None,
) -> jax.Array:
    """Whether a query sees a key, by the rule in `Mask`. Arguments broadcast against each other."""
    visible = (key_index <= query_index) & (query_index < visible_until)
    return visible if window is None else visible & (query_position - key_position < window)


def soft_capped(scores: jax.Array, cap: float | None) -> jax.Array:
    return scores if cap is None else cap * jnp.tanh(scores * (1 / cap))


def through_soft_cap(gradient: jax.Array, capped: jax.Array, cap: float | None) -> jax.Array:
    """From the gradient of `capped` scores to that of the scores before the cap. Masked ones get 0."""
    return gradient if cap is None else gradient * (1 - jnp.square(jnp.maximum(capped * (1 / cap), -1)))


def live_blocks(mask: Mask, queries: int, keys: int, query_block: int, key_block: int) -> jax.Array:
    """Which pairs of blocks hold a query that sees a key: [R, queries / query_block, keys / key_block]."""
    index, until = mask.first_viewers(keys), mask.visible_until[:, :keys]
    until = jnp.where(until > index, until, 0)
    first_query = (mask.query_offset + jnp.arange(0, queries, query_block))[:, None]
    next_query = first_query + query_block
    if mask.window is None:
        first_key = _blocks(jnp.where(until > 0, index, jnp.iinfo(jnp.int32).max), key_block).min(-1)
        last_seen_by = _blocks(until, key_block).max(-1)
        return (first_key[:, None] < next_query) & (first_query < last_seen_by[:, None])
    # Positions fall where a branch starts, so a block's extremes say too little: each key is tested against
    # the lowest position among its viewers. They fill every block of queries but the one where they end.
    lowest_so_far = jax.lax.cummin(_blocks(mask.query_positions(queries), query_block), axis=2)
    last_viewer = jnp.clip(until - 1 - mask.query_offset, 0, queries - 1)
    lowest_at_end = jnp.take_along_axis(lowest_so_far.reshape(-1, queries), last_viewer, axis=1)
    lowest = jnp.where(until[:, None] < next_query, lowest_at_end[:, None], lowest_so_far[:, :, -1:])
    index = index[:, None]
    near = (index >= first_query) | (lowest - mask.positions[:, None, :keys] < mask.window)
    return _blocks((index < next_query) & (first_query < until[:, None]) & near, key_block).any(-1)


def full_blocks(mask: Mask, queries: int, keys: int, query_block: int, key_block: int) -> jax.Array:
    """Which pairs of blocks need no mask, as every query sees every key. Shaped like `live_blocks`."""
    first_query = (mask.query_offset + jnp.arange(0, queries, query_block))[:, None]
    last_key = _blocks(mask.first_viewers(keys), key_block).max(-1)[:, None]
    all_seen_until = _blocks(mask.visible_until[:, :keys], key_block).min(-1)
    full = (last_key <= first_query) & (first_query + query_block <= all_seen_until[:, None])
    if mask.window is None:
        return full
    highest_query = _blocks(mask.query_positions(queries), query_block).max(-1)
    lowest_key = _blocks(mask.positions[:, :keys], key_block).min(-1)
    return full & (highest_query[:, :, None] - lowest_key[:, None] < mask.window)


def _blocks(array: jax.Array, size: int) -> jax.Array:
    return array.reshape(*array.shape[:-1], -1, size)


def block_lists(live: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Lists block indices along the last axis, the live ones first and in order, and counts the live."""
    return jnp.argsort(~live, axis=-1, stable=True).astype(jnp.int32), live.sum(-1, dtype=jnp.int32)
