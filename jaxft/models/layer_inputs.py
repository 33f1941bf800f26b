"""Per-layer embeddings, as in the small Gemma 4 models: each layer gets a short vector for each token."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from jaxft.devices import sharding
from jaxft.models.layers import ACTIVATIONS, DropoutKeys, Embedding, Linear, Norm, padding_frozen
from jaxft.models.spec import Spec


class LayerInputs(nnx.Module):
    """Makes all layers' vectors, from a table of their own and from the ordinary embedding."""

    def __init__(self, spec: Spec, mesh: Mesh) -> None:
        self.spec, self.mesh, width = spec, mesh, spec.layers * spec.layer_input_width
        self.table = Embedding(spec.layer_input_vocabulary, width)
        self.projection = Linear(spec.width, width, (None, "width"), bias=False)
        self.norm = Norm(spec.layer_input_width, spec.norm, spec.norm_epsilon)

    def __call__(self, tokens: jax.Array, embedded: jax.Array, keys: DropoutKeys) -> jax.Array:
        """From tokens [R, T] and their embeddings [R, T, E] to [L, R, T, the inputs' width]."""
        spec, shape = self.spec, (*tokens.shape, self.spec.layers, -1)
        looked_up, projected = (
            sharding.constrain(each, self.mesh, "row", "token", None)
            for each in (self.table(tokens, embedded.dtype), self.projection(embedded, keys))
        )
        looked_up = padding_frozen(looked_up * spec.layer_input_width**0.5, tokens, spec.padding_token)
        projected = self.norm((projected * spec.width**-0.5).reshape(shape))
        return jnp.moveaxis((projected + looked_up.reshape(shape)) * 2**-0.5, 2, 0)


class LayerInput(nnx.Module):
    """Turns one layer's vectors into an update of its hidden states, which gate them."""

    def __init__(self, spec: Spec) -> None:
        self.activation = spec.activation
        self.gate = Linear(spec.width, spec.layer_input_width, (None, "width"), bias=False)
        self.output = Linear(spec.layer_input_width, spec.width, ("width", None), bias=False)
        self.norm = Norm(spec.width, spec.norm, spec.norm_epsilon)

    def __call__(self, hidden: jax.Array, own_input: Any, keys: DropoutKeys) -> jax.Array:
        return self.norm(self.output(ACTIVATIONS[self.activation](self.gate(hidden, keys)) * own_input, keys))
