"""The layers that hold weights, in PyTorch's layout, so that loading and export permute nothing.

A new layer holds only the shapes of its weights; `Model.bind` gives it arrays.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxft.devices.sharding import Axes
from jaxft.models.nf4 import Quantized

DropoutKeys = jax.Array | None
"""One random key for each row; None outside training."""

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}
_FEW_TOKENS = 32
_SHORT_SUM, _MOST_SUMS = 512, 8


class AdapterParam(nnx.Param):
    """A weight that an adapter added. No base checkpoint holds it."""


class UnfrozenParam(nnx.Param):
    """A weight of the base that trains beside an adapter."""


class ConstantParam(nnx.Param):
    """A stored value that never trains: a buffer, in PyTorch's words."""


def declare(shape: tuple[int, ...], axes: Axes, kind: type[nnx.Param] = nnx.Param) -> nnx.Param:
    return kind(jax.ShapeDtypeStruct(shape, jnp.float32), axes=axes)


def fold_in(keys: DropoutKeys, number: jax.Array | int) -> DropoutKeys:
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, number)


def project(inputs: jax.Array, weight: jax.Array | Quantized, dtype: jnp.dtype | None = None) -> jax.Array:
    """Multiplies inputs [..., I] by a weight [O, I], giving [..., O] in `dtype`, or else the inputs' type."""
    if isinstance(weight, Quantized):
        return _project_quantized(inputs, weight).astype(dtype or inputs.dtype)
    if inputs.dtype == jnp.bfloat16 and (dtype == jnp.float32 or _is_on_cpu(inputs)):
        return _project_widening(inputs, weight).astype(dtype or inputs.dtype)
    return _project(inputs, weight, dtype)


def _is_on_cpu(array: jax.Array) -> bool:
    """XLA uses a CPU's bfloat16 instructions only for products that end in float32."""
    device: Any = jax.typeof(array).sharding.mesh.abstract_device
    return bool(device) and device.platform == "cpu"


def _project(inputs: jax.Array, weight: jax.Array, dtype: Any = None) -> jax.Array:
    # Without "highest", accelerators round float32 inputs to fewer bits.
    precision = "highest" if inputs.dtype == jnp.float32 else None
    weight = weight.astype(inputs.dtype)
    multiply = functools.partial(jnp.einsum, precision=precision, preferred_element_type=dtype)
    plain = functools.partial(multiply, "...i,oi->...o")
    if inputs.ndim != 3 or min(weight.shape) <= _FEW_TOKENS:
        return plain(inputs, weight)
    if inputs.shape[1] > _FEW_TOKENS:
        # On a CPU, XLA adds up to 2,048 terms in turn, and so rounds three times as badly as PyTorch.
        # Shorter sums mend that, at little cost where the outputs are no wider than the inputs.
        count = min(-(-weight.shape[1] // _SHORT_SUM), _MOST_SUMS)
        if (
            count == 1
            or inputs.dtype != jnp.float32
            or len(weight) > weight.shape[1]
            or not _is_on_cpu(inputs)
        ):
            return plain(inputs, weight)
        parts = map(plain, *(jnp.array_split(array, count, axis=-1) for array in (inputs, weight)))
        return functools.reduce(jnp.add, parts)

    def weight_first(inputs: jax.Array, weight: jax.Array) -> jax.Array:
        """A CPU repacks a product's second matrix, which for a few tokens costs more than the arithmetic."""
        columns = jax.lax.optimization_barrier(jnp.moveaxis(inputs, -1, 0))
        return jnp.moveaxis(jax.lax.optimization_barrier(multiply("oi,i...->o...", weight, columns)), 0, -1)

    return jax.lax.platform_dependent(inputs, weight, cpu=weight_first, default=plain)


@jax.custom_vjp
def _project_widening(inputs: jax.Array, weight: jax.Array) -> jax.Array:
    """Projects bfloat16 inputs to float32 outputs.

    The gradient is rounded first, as in PyTorch, or the backward product would run in float32.
    """
    return _project(inputs, weight, jnp.float32)


def _widening_backward(arrays: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[jax.Array, ...]:
    (inputs, weight), gradient = arrays, gradient.astype(jnp.bfloat16)
    if not _is_on_cpu(inputs):
        return tuple(jax.vjp(_project, inputs, weight)[1](gradient))
    multiply = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
    d_inputs = multiply("...o,oi->...i", gradient, weight.astype(inputs.dtype))
    return d_inputs.astype(inputs.dtype), multiply("...o,...i->oi", gradient, inputs).astype(weight.dtype)


_project_widening.defvjp(lambda *arrays: (_project_widening(*arrays), arrays), _widening_backward)


@jax.custom_vjp
def _project_quantized(inputs: jax.Array, weight: Quantized) -> jax.Array:
    """Its backward pass dequantises again, or the values of all layers would be kept for it."""
    return project(inputs, weight.dequantized(inputs.dtype))


_project_quantized.defvjp(
    lambda inputs, weight: (project(inputs, weight.dequantized(inputs.dtype)), weight),
    lambda weight, gradient: (project(gradient, weight.dequantized(gradient.dtype).T), None),
)


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, axes: Axes, bias: bool, experts: int = 0) -> None:
        """`axes` are the logical axes of the weight, [outputs, inputs].

        With `experts` it holds that many along a first axis, and is called once one has been picked.
        """
        many, axes = ((experts,), ("expert", *axes)) if experts else ((), axes)
        self.weight = declare((*many, outputs, inputs), axes)
        self.bias = declare((*many, outputs), axes[:-1]) if bias else None

    def __call__(
        self, inputs: jax.Array, keys: DropoutKeys, dtype: jnp.dtype | None = None, first_token: Any = 0
    ) -> jax.Array:
        outputs = project(inputs, self.weight.get_value(), dtype)
        return outputs if self.bias is None else outputs + self.bias[...].astype(outputs.dtype)


class Embedding(nnx.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        self.weight = declare((vocabulary, width), ("vocabulary", "width"))

    def __call__(self, tokens: jax.Array, dtype: jnp.dtype) -> jax.Array:
        return self.weight[...][tokens].astype(dtype)


def padding_frozen(embedded: jax.Array, tokens: jax.Array, padding_token: int | None) -> jax.Array:
    """Stops the gradient of the padding token's embedding, as PyTorch does."""
    if padding_token is None:
        return embedded
    return jnp.where(tokens[..., None] == padding_token, jax.lax.stop_gradient(embedded), embedded)


def unit_rms(inputs: jax.Array, epsilon: float) -> jax.Array:
    """RMSNorm without a weight, in float32."""
    values = inputs.astype(jnp.float32)
    return values * jax.lax.rsqrt(jnp.square(values).mean(-1, keepdims=True) + epsilon)


class Norm(nnx.Module):
    """RMSNorm or LayerNorm, computed in float32. `rms_plus_one` stores its weight less 1, as Gemma does."""

    def __init__(self, width: int, kind: str, epsilon: float) -> None:
        self.weight = declare((width,), (None,))
        self.bias = declare((width,), (None,)) if kind == "layer" else None
        self.epsilon, self.adds_one = epsilon, kind == "rms_plus_one"

    def __call__(self, inputs: jax.Array) -> jax.Array:
        values = inputs.astype(jnp.float32)
        if self.bias is not None:
            values -= values.mean(-1, keepdims=True)
        values = unit_rms(values, self.epsilon)
        values *= 1 + self.weight[...] if self.adds_one else self.weight[...]
        return (values if self.bias is None else values + self.bias[...]).astype(inputs.dtype)
