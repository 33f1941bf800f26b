"""One transformer layer and its parts. Each takes and returns hidden states [R, T, E]."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from jaxft.devices import sharding
from jaxft.models.layers import ACTIVATIONS, DropoutKeys, Linear, Norm
from jaxft.models.rope import rotate
from jaxft.models.spec import Spec

Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # Query, key and value to [R, T, H, D]
Rotation = tuple[jax.Array, jax.Array]  # The cosines and sines of `Rope.rotation`
KeysValues = tuple[jax.Array, jax.Array]  # [R, T, G, D] each, for one layer


class Attention(nnx.Module):
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        queries, keys = spec.heads * spec.head_size, spec.key_value_heads * spec.head_size
        axes = ("heads", "width")
        if spec.qkv == "separate":
            self.query = Linear(spec.width, queries, axes, spec.qkv_bias)
            self.key = Linear(spec.width, keys, axes, spec.qkv_bias)
            self.value = Linear(spec.width, keys, axes, spec.qkv_bias)
        else:
            self.qkv = Linear(spec.width, queries + 2 * keys, axes, spec.qkv_bias)
        if spec.head_norm != "none":
            sizes = (queries, keys) if spec.head_norm == "together" else (spec.head_size,) * 2
            self.query_norm, self.key_norm = (Norm(size, spec.norm, spec.norm_epsilon) for size in sizes)
        self.output = Linear(queries, spec.width, axes[::-1], spec.output_bias)

    def __call__(
        self, hidden: jax.Array, rotation: Rotation, attend: Attend, keys: DropoutKeys
    ) -> tuple[jax.Array, KeysValues]:
        query, key, value = self._heads(hidden, keys)
        if self.spec.head_norm != "none":
            query, key = _norm_heads(self.query_norm, query), _norm_heads(self.key_norm, key)
        query, key = rotate(query, rotation), rotate(key, rotation)
        return self.output(attend(query, key, value).reshape(*hidden.shape[:2], -1), keys), (key, value)

    def _heads(self, hidden: jax.Array, keys: DropoutKeys) -> list[jax.Array]:
        spec = self.spec
        shape = (*hidden.shape[:2], -1, spec.head_size)
        if spec.qkv == "separate":
            return [linear(hidden, keys).reshape(shape) for linear in (self.query, self.key, self.value)]
        fused = self.qkv(hidden, keys)
        if spec.qkv == "interleaved":
            return jnp.split(fused.reshape(*hidden.shape[:2], spec.heads, -1), 3, axis=-1)
        return jnp.split(fused.reshape(shape), [spec.heads, spec.heads + spec.key_value_heads], axis=2)


def _norm_heads(norm: Norm, heads: jax.Array) -> jax.Array:
    """Normalises [R, T, heads, D] in runs of the norm's width: one head, or all."""
    return norm(heads.reshape(*heads.shape[:2], -1, norm.weight.shape[0])).reshape(heads.shape)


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


class Block(nnx.Module):
    def __init__(self, spec: Spec, mesh: Mesh) -> None:
        def norm(is_used: bool) -> Norm | None:
            return Norm(spec.width, spec.norm, spec.norm_epsilon) if is_used else None

        self.spec, self.mesh = spec, mesh
        self.attention_norm = norm(spec.normalises_inputs)
        self.attention = Attention(spec)
        self.attention_output_norm = norm(spec.normalises_outputs)
        self.mlp_norm = norm(spec.normalises_inputs and spec.residual != "parallel_one_norm")
        self.mlp = Mlp(spec, mesh)
        self.mlp_output_norm = norm(spec.normalises_outputs)

    def __call__(
        self, hidden: jax.Array, rotation: Rotation, attend: Attend, keys: DropoutKeys
    ) -> tuple[jax.Array, KeysValues]:
        hidden = self._placed(hidden)
        normed = _normed(self.attention_norm, hidden)
        attended, keys_values = self.attention(normed, rotation, attend, keys)
        after = self._added(hidden, _normed(self.attention_output_norm, attended))
        if self.spec.residual != "parallel_one_norm":
            normed = _normed(self.mlp_norm, after if self.spec.residual == "serial" else hidden)
        return self._added(after, _normed(self.mlp_output_norm, self.mlp(normed, keys))), keys_values

    def _added(self, hidden: jax.Array, update: jax.Array) -> jax.Array:
        if self.spec.residual_scale != 1:  # In float32, or the scale itself would be rounded.
            update = (update.astype(jnp.float32) * self.spec.residual_scale).astype(update.dtype)
        return self._placed(hidden + update)

    def _placed(self, hidden: jax.Array) -> jax.Array:
        """Pins the sharding of activations, so that it is the layer's weights that move between devices."""
        return sharding.constrain(hidden, self.mesh, "row", "token", None)


def _normed(norm: Norm | None, hidden: jax.Array) -> jax.Array:
    return hidden if norm is None else norm(hidden)
