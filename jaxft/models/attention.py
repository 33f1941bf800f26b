"""A layer's attention: its projections, norms and rotation. Which tokens see each other is not its affair."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from jaxft.models.layers import DropoutKeys, Linear, Norm, declare, unit_rms
from jaxft.models.rope import rotate
from jaxft.models.spec import Spec

Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array | None], jax.Array]
"""From query, key, value and any sinks to [R, T, H, D]."""
Rotation = tuple[jax.Array, jax.Array]  # The cosines and sines of `Rope.rotation`
KeysValues = tuple[jax.Array, jax.Array]  # [R, T, G, D] each, for one layer


class Attention(nnx.Module):
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        queries, keys = spec.heads * spec.head_size, spec.key_value_heads * spec.head_size
        axes, has_keys = ("heads", "width"), spec.keys_from is None
        if spec.qkv == "separate":
            self.query = Linear(spec.width, queries * (1 + spec.gates_attention), axes, spec.qkv_bias)
            if has_keys:
                self.key = Linear(spec.width, keys, axes, spec.qkv_bias)
            if has_keys and not spec.value_is_key:
                self.value = Linear(spec.width, keys, axes, spec.qkv_bias)
        else:
            self.qkv = Linear(spec.width, queries + 2 * keys, axes, spec.qkv_bias)
        if spec.head_norm != "none":
            sizes = (queries, keys) if spec.head_norm == "together" else (spec.head_size,) * 2
            self.query_norm = Norm(sizes[0], spec.norm, spec.norm_epsilon)
            if has_keys:
                self.key_norm = Norm(sizes[1], spec.norm, spec.norm_epsilon)
        self.output = Linear(queries, spec.width, axes[::-1], spec.output_bias)
        self.sinks = declare((spec.heads,), (None,)) if spec.has_sinks else None

    def __call__(
        self,
        hidden: jax.Array,
        rotation: Rotation,
        attend: Attend,
        reused: KeysValues | None,
        keys: DropoutKeys,
    ) -> tuple[jax.Array, KeysValues | None]:
        """Also returns the layer's keys and values, unless they are `reused` ones of another layer."""
        spec, (query, *own) = self.spec, self._heads(hidden, keys)
        if spec.gates_attention:
            query, gate = jnp.split(query.reshape(*hidden.shape[:2], spec.heads, -1), 2, axis=-1)
        if spec.head_norm != "none":
            query = _norm_heads(self.query_norm, query)
        key, value = reused or self._keys_values(own[0], own[-1], rotation)
        attended = attend(
            rotate(query, rotation), key, value, None if self.sinks is None else self.sinks[...]
        )
        if spec.gates_attention:
            attended *= jax.nn.sigmoid(gate)
        return self.output(attended.reshape(*hidden.shape[:2], -1), keys), None if reused else (key, value)

    def _heads(self, hidden: jax.Array, keys: DropoutKeys) -> list[jax.Array]:
        """The query and, as far as the layer projects them, the key and the value."""
        spec = self.spec
        shape = (*hidden.shape[:2], -1, spec.head_size)
        if spec.qkv == "separate":
            linears = [getattr(self, name) for name in ("query", "key", "value") if hasattr(self, name)]
            return [linear(hidden, keys).reshape(shape) for linear in linears]
        fused = self.qkv(hidden, keys)
        if spec.qkv == "interleaved":
            return jnp.split(fused.reshape(*hidden.shape[:2], spec.heads, -1), 3, axis=-1)
        return jnp.split(fused.reshape(shape), [spec.heads, spec.heads + spec.key_value_heads], axis=2)

    def _keys_values(self, key: jax.Array, value: jax.Array, rotation: Rotation) -> KeysValues:
        if self.spec.head_norm != "none":
            key = _norm_heads(self.key_norm, key)
        if self.spec.normalises_values:
            value = unit_rms(value, self.spec.norm_epsilon).astype(value.dtype)
        return rotate(key, rotation), value


def _norm_heads(norm: Norm, heads: jax.Array) -> jax.Array:
    """Normalises [R, T, heads, D] in runs of the norm's width: one head, or all."""
    return norm(heads.reshape(*heads.shape[:2], -1, norm.weight.shape[0])).reshape(heads.shape)
