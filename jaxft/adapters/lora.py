"""LoRA, with peft's shapes, scale and initial distributions."""

import dataclasses
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxft.adapters.partition import AdapterParam
from jaxft.models.base import Model
from jaxft.models.layers import DropoutKeys, Embedding, Linear, declare, fold_in, project


@dataclasses.dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float
    modules: tuple[str, ...]
    """Paths in the decoder, such as `layers.attention.query`."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def attach(self, model: Model) -> None:
        for path in self.modules:
            *parents, name = path.split(".")
            parent: Any = model
            for part in parents:
                parent = getattr(parent, part)
            base = getattr(parent, name)
            adapted = (
                LoraEmbedding(base, self) if isinstance(base, Embedding) else LoraLinear(base, self, path)
            )
            setattr(parent, name, adapted)

    def update(self, module: str, a: np.ndarray, b: np.ndarray, rows: slice) -> np.ndarray:
        """What merging adds to these rows of one layer's weight, in float32."""
        return ((b @ a[:, rows]).T if module == "embedding" else b[rows] @ a) * np.float32(self.scale)


def initial_value(path: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """One factor starts at zero, so training starts from the base model."""
    generator = np.random.default_rng([seed, zlib.crc32(path.encode())])
    if path == "embedding.lora_b":
        return generator.standard_normal(shape, np.float32)
    if path.endswith(".lora_a") and path != "embedding.lora_a":
        bound = shape[-1] ** -0.5
        return generator.uniform(-bound, bound, shape).astype(np.float32)
    return np.zeros(shape, np.float32)


def adaptable_modules(model: Model) -> list[str]:
    found = (path for path, node in nnx.iter_graph(model) if isinstance(node, Linear | Embedding))
    return [".".join(map(str, path)) for path in found]


class LoraLinear(Linear):
    def __init__(self, base: Linear, lora: Lora, path: str) -> None:
        self.weight, self.bias = base.weight, base.bias
        (outputs, inputs), (output_axis, input_axis) = base.weight.get_value().shape, base.weight.axes
        a_rank, b_rank = (None, "rank") if input_axis == "width" else ("rank", None)
        self.lora_a = declare((lora.rank, inputs), (a_rank, input_axis), AdapterParam)
        self.lora_b = declare((outputs, lora.rank), (output_axis, b_rank), AdapterParam)
        self.scale, self.dropout, self.stream = lora.scale, lora.dropout, zlib.crc32(path.encode()) >> 1

    def __call__(
        self, inputs: jax.Array, keys: DropoutKeys, dtype: jnp.dtype | None = None, first_token: Any = 0
    ) -> jax.Array:
        outputs, scale = super().__call__(inputs, keys, dtype), self.scale
        if keys is not None and self.dropout:
            kept = _kept(fold_in(keys, self.stream), inputs.shape[1:], self.dropout, first_token)
            inputs = jnp.where(kept, inputs, 0)
            scale /= 1 - self.dropout
        return outputs + project(project(inputs, self.lora_a[...]) * scale, self.lora_b[...], dtype)


class LoraEmbedding(Embedding):
    def __init__(self, base: Embedding, lora: Lora) -> None:
        self.weight = base.weight
        vocabulary, width = base.weight.get_value().shape
        self.lora_a = declare((lora.rank, vocabulary), ("rank", "vocabulary"), AdapterParam)
        self.lora_b = declare((width, lora.rank), ("width", None), AdapterParam)
        self.scale = lora.scale

    def __call__(self, tokens: jax.Array, dtype: jnp.dtype) -> jax.Array:
        low_rank = (self.lora_a[...].T[tokens] * self.scale).astype(dtype)
        return super().__call__(tokens, dtype) + project(low_rank, self.lora_b[...])


def _kept(keys: DropoutKeys, shape: tuple[int, ...], rate: float, first_token: Any = 0) -> jax.Array:
    """A keyed hash of each entry's index. JAX's own generator takes ten times the arithmetic."""

    def one_row(key: Any) -> jax.Array:
        offset, salt = jax.random.bits(key, (2,), jnp.uint32)
        tokens, columns = (jnp.arange(size, dtype=jnp.uint32) for size in shape)
        # The offset goes in first, or the layer scan would keep the whole array of indices as a constant.
        bits = ((tokens + jnp.uint32(first_token)) * shape[1] + offset)[:, None] + columns
        # The constants are those of Chris Wellons's lowbias32.
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x7FEB352D) ^ salt
        return (bits ^ (bits >> 15)) * jnp.uint32(0x846CA68B) >= jnp.uint32(rate * 2**32)

    return jax.vmap(one_row)(keys)
