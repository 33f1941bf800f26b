"""The decoder that every family but T5 shares."""

import dataclasses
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
from jaxft.models.earlier import Earlier
from jaxft.models.layers import DropoutKeys, fold_in
from jaxft.models.spec import Runtime, Spec


class Decoder(Model):
    def __init__(self, spec: Spec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self.layers = Block(spec, runtime.mesh)

    def mask(self, positions: jax.Array, visible_until: jax.Array) -> Mask:
        """The mask of rows [R, T], before any layer's window.

        A tuned prefix is their trees' root, with the first keys and positions.
        """
        count = self.prefix_length
        if count:
            shape, end = (len(positions), count), visible_until.max(1, keepdims=True)
            positions = jnp.concatenate([jnp.broadcast_to(jnp.arange(count), shape), positions + count], 1)
            visible_until = jnp.concatenate([jnp.broadcast_to(end, shape), visible_until], 1) + count
        return Mask(visible_until, positions, count, None, self.spec.attention_scale, self.spec.attention_cap)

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
        prefix_index = jnp.zeros(len(tokens), int) if prefix_index is None else prefix_index
        prefix = self.prefix_keys_values(prefix_index)
        attend, choices = self._attention(mask, lambda before: before)
        lengths = _lengths(positions, visible_until)
        hidden, own = self.run_layers(tokens, positions, lengths, attend, (prefix, choices), keys)
        return hidden, after_prefix(prefix, own)

    def after(
        self,
        earlier: Earlier,
        tokens: jax.Array,
        positions: jax.Array,
        visible_until: jax.Array,
        lengths: jax.Array,
        keys: DropoutKeys = None,
    ) -> tuple[jax.Array, KeysValues]:
        """Runs rows that go on from `earlier` keys, which get no gradient. Returns only their own keys."""
        reads, count = earlier.reads, earlier.reads.places.shape[1]
        indices = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        mask = Mask(
            jnp.concatenate([reads.until, visible_until], 1) + count,
            jnp.concatenate([reads.positions, positions], 1),
            query_offset=count,
            scale=self.spec.attention_scale,
            soft_cap=self.spec.attention_cap,
            visible_from=jnp.concatenate([reads.first, indices], 1) + count,
            constants=count,
        )
        attend, choices = self._attention(mask, earlier.of_layer)
        return self.run_layers(tokens, positions, lengths, attend, (jnp.arange(len(choices)), choices), keys)

    def _attention(
        self, mask: Mask, keys_before: Callable[[Any], KeysValues | None]
    ) -> tuple[Callable[..., jax.Array], np.ndarray]:
        """An `attend` for `run_layers`. Its stacks are what `keys_before` takes, and these choices."""

        def attend_within(
            window: int | None, query: jax.Array, key: jax.Array, value: jax.Array
        ) -> jax.Array:
            windowed = dataclasses.replace(mask, window=window)
            return dispatch.attend(query, key, value, windowed, self.runtime.kernel, self.runtime.mesh)

        # A kernel is compiled for one window, so each layer picks among the model's.
        windows = self.spec.windows
        branches = [functools.partial(attend_within, window) for window in windows]

        def attend(sliced: tuple[Any, jax.Array], query: jax.Array, *own: jax.Array) -> jax.Array:
            before, choice = sliced
            return jax.lax.switch(choice, branches, query, *after_prefix(keys_before(before), own))

        return attend, np.array([windows.index(kind.window) for kind in self.spec.layer_kinds], np.int32)

    def target_states(self, batch: Batch, keys: DropoutKeys, earlier: Earlier | None = None) -> jax.Array:
        rows = batch.tokens, batch.positions, batch.visible_until
        if earlier:
            hidden, _ = self.after(earlier, *rows, _lengths(*rows[1:]), keys)
        else:
            hidden, _ = self(*rows, keys, batch.prefix_index)
        # A target's state can lie anywhere in its row, so the row's devices each hold all of them.
        hidden = sharding.constrain(hidden, self.runtime.mesh, "row", None, None)
        return jnp.take_along_axis(hidden, batch.target_index[..., None], axis=1)

    def count_work(self, batch: Batch) -> Work:
        lengths = (batch.positions + 1)[batch.visible_until > 0].astype(np.int64)
        seen = {
            each: np.minimum(lengths + self.prefix_length, each or math.inf).sum()
            for each in self.spec.windows
        }
        return Work(sum(seen[kind.window] for kind in self.spec.layer_kinds), lambda path: len(lengths))

    def run_layers(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        lengths: jax.Array,
        attend: Callable[..., jax.Array],
        stacks: Any,
        keys: DropoutKeys = None,
    ) -> tuple[jax.Array, KeysValues]:
        """Runs tokens [R, T] to hidden states [R, T, E], and their keys and values [L, R, T, G, D].

        `attend(that layer's slice of stacks, query, key, value)` says how tokens see each other.
        """
        spec, is_on = self.spec, tokens >= 0
        tokens = jnp.where(is_on, tokens, ~tokens)
        ropes = [kind.rope or spec.rope for kind in spec.layer_kinds]
        different = list(dict.fromkeys(ropes))
        rotations = [rope.rotation(positions, lengths) for rope in different]

        def layer(
            hidden: jax.Array, sliced: tuple[Block, Any, jax.Array, jax.Array]
        ) -> tuple[jax.Array, KeysValues]:
            block, own_slice, rope, index = sliced
            if self.is_activated:
                block.set_attributes(is_on=is_on)
            rotation = rotations[0]
            if len(rotations) > 1:
                rotation = jax.tree.map(functools.partial(jax.lax.select_n, rope), *rotations)

            def attend_here(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
                return attend(own_slice, spec.rope.grown(query, positions), key, value)

            return block(hidden, rotation, attend_here, fold_in(keys, index))

        embedded = self.embedding(tokens, self.runtime.dtype) * spec.embedding_scale
        if spec.padding_token is not None:
            is_padding = tokens[..., None] == spec.padding_token
            embedded = jnp.where(is_padding, jax.lax.stop_gradient(embedded), embedded)
        rope_choices = np.array([different.index(rope) for rope in ropes], np.int32)
        hidden, keys_values = self.scan(
            layer, embedded, (self.layers, stacks, rope_choices, jnp.arange(spec.layers))
        )
        return self.final_norm(hidden), keys_values


def _lengths(positions: jax.Array, visible_until: jax.Array) -> jax.Array:
    """Each token's example's. Exact where nothing is shared, and nothing is where RoPE depends on it."""
    return jnp.take_along_axis(positions, jnp.maximum(visible_until - 1, 0), axis=1) + 1


def after_prefix(prefix: KeysValues | None, own: Any) -> KeysValues:
    """Puts a prefix's keys and values, if any, before `own`, along the T of [..., T, G, D]."""
    return own if prefix is None else jax.tree.map(lambda *pair: jnp.concatenate(pair, -3), prefix, own)
