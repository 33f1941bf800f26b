"""Trains the embedding and head rows of added tokens while the other rows stay frozen."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxft.adapters.base import Change
from jaxft.devices import sharding
from jaxft.models.base import Model
from jaxft.models.layers import AdapterParam, DropoutKeys, Embedding, Linear, declare, project


def attach_new_rows(model: Model, tokens: range) -> None:
    model.embedding = NewRowsEmbedding(model.embedding, tokens)
    model.head = NewRowsHead(model.head, tokens)


def merged_change(trained: jax.Array, tokens: range) -> Change:
    """Puts the `trained` rows [len(tokens), E] in their places among the base's. Every host must call it."""
    new = np.asarray(sharding.gather(trained))

    def with_new_rows(rows: slice, base: np.ndarray) -> np.ndarray:
        index, exact = np.arange(rows.start, rows.stop) - tokens.start, base.copy()
        is_new = (index >= 0) & (index < len(new))
        exact[is_new] = new[index[is_new]]
        return exact

    return with_new_rows


class NewRowsEmbedding(Embedding):
    def __init__(self, base: Embedding, tokens: range) -> None:
        self.weight, self.tokens = base.weight, tokens
        width = base.weight.get_value().shape[1]
        self.new_rows = declare((len(tokens), width), (None, "width"), AdapterParam)

    def __call__(self, tokens: jax.Array, dtype: jnp.dtype) -> jax.Array:
        """Embeds tokens [R, T] as [R, T, E]."""
        is_new = (self.tokens.start <= tokens) & (tokens < self.tokens.stop)
        new = self.new_rows[...][jnp.where(is_new, tokens - self.tokens.start, 0)].astype(dtype)
        return jnp.where(is_new[..., None], new, super().__call__(tokens, dtype))


class NewRowsHead(Linear):
    def __init__(self, base: Linear, tokens: range) -> None:
        self.weight, self.bias, self.tokens = base.weight, base.bias, tokens
        width = base.weight.get_value().shape[1]
        self.new_rows = declare((len(tokens), width), (None, "width"), AdapterParam)

    def __call__(
        self, inputs: jax.Array, keys: DropoutKeys, dtype: jnp.dtype | None = None, first_token: Any = 0
    ) -> jax.Array:
        """From hidden states [..., E] to logits [..., V]."""
        span = slice(self.tokens.start, self.tokens.stop)
        new = project(inputs, self.new_rows[...], dtype)
        if self.bias is not None:
            new += self.bias[...][span].astype(new.dtype)
        return super().__call__(inputs, keys, dtype).at[..., span].set(new)
