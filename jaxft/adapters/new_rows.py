"""Trains the embedding and head rows of a few tokens, added or untrained, while the others stay frozen."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxft.devices import sharding
from jaxft.hf.tensors import Change
from jaxft.models.base import Model
from jaxft.models.layers import AdapterParam, DropoutKeys, Embedding, Linear, declare, project


def attach_new_rows(model: Model, tokens: Sequence[int]) -> None:
    model.embedding = NewRowsEmbedding(model.embedding, tokens)
    model.head = NewRowsHead(model.head, tokens)


def merged_change(trained: jax.Array, tokens: Sequence[int]) -> Change:
    """Puts the `trained` rows [len(tokens), E] in their places among the base's. Every host must call it."""
    new = np.asarray(sharding.gather(trained))

    def with_new_rows(rows: slice, base: np.ndarray) -> np.ndarray:
        index, exact = np.array(tokens) - rows.start, base.copy()
        is_here = (index >= 0) & (index < len(base))
        exact[index[is_here]] = new[is_here]
        return exact

    return with_new_rows


class NewRowsEmbedding(Embedding):
    def __init__(self, base: Embedding, tokens: Sequence[int]) -> None:
        self.weight, self.tokens = base.weight, tuple(tokens)
        width = base.weight.get_value().shape[1]
        self.new_rows = declare((len(tokens), width), (None, "width"), AdapterParam)

    def __call__(self, tokens: jax.Array, dtype: jnp.dtype) -> jax.Array:
        """Embeds tokens [R, T] as [R, T, E]."""
        matches = tokens[..., None] == np.array(self.tokens)
        new = self.new_rows[...][matches.argmax(-1)].astype(dtype)
        return jnp.where(matches.any(-1, keepdims=True), new, super().__call__(tokens, dtype))


class NewRowsHead(Linear):
    def __init__(self, base: Linear, tokens: Sequence[int]) -> None:
        self.weight, self.bias, self.tokens = base.weight, base.bias, tuple(tokens)
        width = base.weight.get_value().shape[1]
        self.new_rows = declare((len(tokens), width), (None, "width"), AdapterParam)

    def __call__(
        self, inputs: jax.Array, keys: DropoutKeys, dtype: jnp.dtype | None = None, first_token: Any = 0
    ) -> jax.Array:
        """From hidden states [..., E] to logits [..., V]."""
        logits, new = super().__call__(inputs, keys, dtype), project(inputs, self.new_rows[...], dtype)
        if self.bias is not None:
            new += self.bias[...][np.array(self.tokens)].astype(new.dtype)
        # A slice for each run of consecutive ids, since a scatter is slow on a sharded vocabulary.
        starts = [0, *np.flatnonzero(np.diff(self.tokens) != 1) + 1, len(self.tokens)]
        for start, stop in itertools.pairwise(starts):
            span = slice(self.tokens[start], self.tokens[stop - 1] + 1)
            logits = logits.at[..., span].set(new[..., start:stop])
        return logits
