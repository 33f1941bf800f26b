"""One layer of the decoder. It and its parts take and return hidden states [R, T, E]."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from jaxft.devices import sharding
from jaxft.models.attention import Attend, Attention, KeysValues, Rotation
from jaxft.models.delta import GatedDelta, Recur
from jaxft.models.experts import Mixture, Usage
from jaxft.models.layer_inputs import LayerInput
from jaxft.models.layers import ACTIVATIONS, ConstantParam, DropoutKeys, Linear, Norm, declare
from jaxft.models.spec import Spec


class Mlp(nnx.Module):
    def __init__(self, spec: Spec, mesh: Mesh) -> None:
        self.spec, self.mesh = spec, mesh
        axes = ("mlp", "width")
        if spec.mlp == "gated":
            self.gate = Linear(spec.width, spec.mlp_width, axes, spec.mlp_bias)
        up_width = spec.mlp_width * (2 if spec.mlp == "gated_fused" else 1)
        self.up = Linear(spec.width, up_width, axes, spec.mlp_bias)
        self.down = Linear(spec.mlp_width, spec.width, axes[::-1], spec.mlp_bias)

    def __call__(self, hidden: jax.Array, keys: DropoutKeys) -> jax.Array:
        def widen(linear: Linear) -> jax.Array:
            return sharding.constrain(linear(hidden, keys), self.mesh, "row", "token", "mlp")

        activation, up = ACTIVATIONS[self.spec.activation], widen(self.up)
        if self.spec.mlp == "plain":
            return self.down(activation(up), keys)
        gate, up = (widen(self.gate), up) if self.spec.mlp == "gated" else jnp.split(up, 2, axis=-1)
        return self.down(activation(gate) * up, keys)


class Surroundings(NamedTuple):
    """All that a layer takes besides its hidden states."""

    rotation: Rotation
    attend: Attend
    recur: Recur
    reused: KeysValues | None
    own_input: jax.Array | None
    holders: jax.Array
    """[R, T]: how many examples each token counts for. No expert runs on a token with none."""


class Block(nnx.Module):
    def __init__(self, spec: Spec, mesh: Mesh) -> None:
        def norm(is_used: bool) -> Norm | None:
            return Norm(spec.width, spec.norm, spec.norm_epsilon) if is_used else None

        self.spec, self.mesh = spec, mesh
        self.attention_norm = norm(spec.normalises_inputs)
        if spec.delta:
            self.delta = GatedDelta(spec)
        else:
            self.attention = Attention(spec)
        self.attention_output_norm = norm(spec.normalises_outputs)
        self.mlp_norm = norm(spec.normalises_inputs and spec.residual != "parallel_one_norm")
        self.mlp = None if spec.experts and spec.experts.beside == "nothing" else Mlp(spec, mesh)
        self.mixture = Mixture(spec, mesh) if spec.experts else None
        self.mlp_output_norm = norm(spec.normalises_outputs)
        self.own_input = LayerInput(spec) if spec.layer_input_width else None
        self.layer_scalar = declare((1,), (None,), ConstantParam) if spec.scales_layers else None

    def __call__(
        self, hidden: jax.Array, around: Surroundings, keys: DropoutKeys
    ) -> tuple[jax.Array, tuple[Any, Usage | None]]:
        """Also returns what later tokens need of these, and how they used the experts."""
        hidden = self._placed(hidden)
        normed = _normed(self.attention_norm, hidden)
        if self.spec.delta:
            attended, kept = self.delta(normed, around.recur, keys)
        else:
            attended, kept = self.attention(normed, around.rotation, around.attend, around.reused, keys)
        after = self._added(hidden, _normed(self.attention_output_norm, attended))
        if self.spec.residual != "parallel_one_norm":
            normed = _normed(self.mlp_norm, after if self.spec.residual == "serial" else hidden)
        update: Any = self.mlp and self.mlp(normed, keys)
        update, usage = (
            self.mixture(after, normed, update, around.holders, keys) if self.mixture else (update, None)
        )
        hidden = self._added(after, _normed(self.mlp_output_norm, update))
        if self.own_input:
            hidden = self._added(hidden, self.own_input(hidden, around.own_input, keys))
        if self.layer_scalar is not None:
            hidden = (hidden * self.layer_scalar[...]).astype(hidden.dtype)
        return hidden, (kept, usage)

    def _added(self, hidden: jax.Array, update: jax.Array) -> jax.Array:
        if self.spec.residual_scale != 1:  # In float32, or the scale itself would be rounded.
            update = (update.astype(jnp.float32) * self.spec.residual_scale).astype(update.dtype)
        return self._placed(hidden + update)

    def _placed(self, hidden: jax.Array) -> jax.Array:
        """Pins the sharding of activations, so that it is the layer's weights that move between devices."""
        return sharding.constrain(hidden, self.mesh, "row", "token", None)


def _normed(norm: Norm | None, hidden: jax.Array) -> jax.Array:
    return hidden if norm is None else norm(hidden)
