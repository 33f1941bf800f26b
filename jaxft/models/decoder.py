"""The decoder that every family but T5 shares."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxft.attention import dispatch
from jaxft.attention.mask import Mask
from jaxft.data.batch import Batch
from jaxft.devices import sharding
from jaxft.models.base import Model, Work
from jaxft.models.block import Block, KeysValues
from jaxft.models.layers import DropoutKeys, fold_in
from jaxft.models.spec import Runtime, Spec


class Decoder(Model):
    def __init__(self, spec: Spec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self.layers = Block(spec, runtime.mesh)

    def mask(self, positions: jax.Array, visible_until: jax.Array) -> Mask:
        """The mask of rows [R, T]. A tuned prefix is their trees' root, with the first keys and positions."""
        count = self.prefix_length
        if count:
            shape, end = (len(positions), count), visible_until.max(1, keepdims=True)
            positions = jnp.concatenate([jnp.broadcast_to(jnp.arange(count), shape), positions + count], 1)
            visible_until = jnp.concatenate([jnp.broadcast_to(end, shape), visible_until], 1) + count
        return Mask(visible_until, positions, count, self.spec.window)

    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        visible_until: jax.Array,
        keys: DropoutKeys = None,
        prefix_index: jax.Array | None = None,
    ) -> tuple[jax.Array, KeysValues]:
        """Runs packed rows [R, T]. Returns hidden states [R, T, E], and keys and values [L, R, K, G, D]."""
        mask = self.mask(positions, visible_until)
        positions = mask.positions[:, self.prefix_length :]
        # Exact where nothing is shared, and nothing is shared where RoPE depends on the length.
        lengths = jnp.take_along_axis(positions, jnp.maximum(visible_until - 1, 0), axis=1) + 1
        prefix_index = jnp.zeros(len(tokens), int) if prefix_index is None else prefix_index
        prefix = self.prefix_keys_values(prefix_index)

        def attend(before: KeysValues | None, query: jax.Array, *own: jax.Array) -> jax.Array:
            key, value = after_prefix(before, own)
            return dispatch.attend(query, key, value, mask, self.runtime.kernel, self.runtime.mesh)

        hidden, own = self.run_layers(tokens, positions, lengths, attend, prefix, keys)
        return hidden, after_prefix(prefix, own)

    def target_states(self, batch: Batch, keys: DropoutKeys) -> jax.Array:
        hidden, _ = self(batch.tokens, batch.positions, batch.visible_until, keys, batch.prefix_index)
        # A target's state can lie anywhere in its row, so the row's devices each hold all of them.
        hidden = sharding.constrain(hidden, self.runtime.mesh, "row", None, None)
        return jnp.take_along_axis(hidden, batch.target_index[..., None], axis=1)

    def count_work(self, batch: Batch) -> Work:
        lengths = (batch.positions + 1)[batch.visible_until > 0].astype(np.int64)
        pairs = np.minimum(lengths + self.prefix_length, self.spec.window or math.inf).sum()
        return Work(self.spec.layers * pairs, lambda path: len(lengths))

    def run_layers(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        lengths: jax.Array,
        attend: Callable[..., jax.Array],
        cache: Any,
        keys: DropoutKeys = None,
    ) -> tuple[jax.Array, KeysValues]:
        """Runs tokens [R, T] to hidden states [R, T, E], and their keys and values [L, R, T, G, D].

        `attend(that layer's slice of cache, query, key, value)` says how tokens see each other.
        """
        rotation = self.spec.rope.rotation(positions, lengths)

        def layer(hidden: jax.Array, sliced: tuple[Block, Any, jax.Array]) -> tuple[jax.Array, KeysValues]:
            block, layer_cache, index = sliced
            return block(hidden, rotation, functools.partial(attend, layer_cache), fold_in(keys, index))

        embedded = self.embedding(tokens, self.runtime.dtype)
        if self.spec.padding_token is not None:
            is_padding = tokens[..., None] == self.spec.padding_token
            embedded = jnp.where(is_padding, jax.lax.stop_gradient(embedded), embedded)
        hidden, keys_values = self.scan(layer, embedded, (self.layers, cache, jnp.arange(self.spec.layers)))
        return self.final_norm(hidden), keys_values


def after_prefix(prefix: KeysValues | None, own: Any) -> KeysValues:
    """Puts a tuned prefix's keys and values, if any, before `own`, along the T of [..., T, G, D]."""
    return own if prefix is None else jax.tree.map(lambda *pair: jnp.concatenate(pair, -3), prefix, own)
