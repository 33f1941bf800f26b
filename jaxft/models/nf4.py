"""Frozen matrices in 4 bits: QLoRA's NormalFloat, with the values that bitsandbytes gives.

Each run of 64 numbers has a float32 scale, their largest magnitude, and each number picks one of 16 levels.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxft.devices import sharding

BLOCK = 64
LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)


@dataclasses.dataclass(frozen=True)
class Quantization:
    """Says that the frozen matrices of a model's layers are held in 4 bits."""

    kept: frozenset[str] = frozenset()
    """The paths of the layers' modules that are not."""
    rounding: str = "float32"
    """As in `Quantized`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A matrix [O, I], or a stack [..., O, I] of them."""

    codes: Any
    """uint8 [O / 2, I]. A byte pairs two rows, so that unpacking leaves the last axis alone."""
    scales: Any
    """float32 [O, I / run]. A run is a block, or a part of one where rows do not hold whole blocks."""
    rounding: str = dataclasses.field(default="float32", metadata={"static": True})
    """The type that bitsandbytes would round the values to: for a saved checkpoint, the one that it names."""

    @classmethod
    def abstract(cls, shape: tuple[int, ...], axes: sharding.Axes, mesh: Mesh, rounding: str) -> "Quantized":
        def shaped(dtype: Any, *last: int) -> jax.ShapeDtypeStruct:
            whole = (*shape[:-2], *last)
            return jax.ShapeDtypeStruct(whole, dtype, sharding=sharding.sharding_for(mesh, whole, axes))

        outputs, inputs = shape[-2:]
        codes = shaped(jnp.uint8, (outputs + 1) // 2, inputs)
        return cls(codes, shaped(jnp.float32, outputs, inputs // run_length(inputs)), rounding)

    def dequantized(self, dtype: Any) -> jax.Array:
        """The values [O, I] of one matrix."""
        outputs, runs = self.scales.shape
        shifts = jnp.array([4, 0], jnp.uint8)[:, None]
        codes = ((self.codes[:, None] >> shifts) & 15).reshape(-1, self.codes.shape[1])[:outputs]
        # Selections rather than a lookup, which is slow on a TPU.
        levels = jax.lax.select_n(codes.astype(jnp.int32), *(jnp.full(codes.shape, each) for each in LEVELS))
        values = levels.reshape(outputs, runs, -1) * self.scales[:, :, None]
        return values.reshape(codes.shape).astype(self.rounding).astype(dtype)


def run_length(inputs: int) -> int:
    """How many numbers in a row of `inputs` share an entry of `Quantized.scales`."""
    return math.gcd(inputs, BLOCK)
