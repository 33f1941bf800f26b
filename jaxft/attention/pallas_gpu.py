"""FlashAttention for NVIDIA GPUs from Ampere on, through Pallas's Triton backend."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jaxft.attention import flash
from jaxft.attention.flash import Blocks
from jaxft.attention.mask import Mask, pad_axis
from jaxft.attention.sweeps import Arrays, Sweep


@dataclasses.dataclass(frozen=True)
class Tiling:
    blocks: Blocks
    warps: int
    stages: int
    """How many blocks of the other side are in shared memory or on their way there."""


@dataclasses.dataclass(frozen=True)
class GpuKernel:
    forward_tiling: Tiling
    backward_tiling: Tiling
    interpret: bool = False
    log_base = 2

    def forward(
        self, query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask
    ) -> tuple[jax.Array, jax.Array]:
        driver = functools.partial(_drive, self.forward_tiling, self.interpret)
        return flash.forward(driver, self.forward_tiling.blocks, query, key, value, mask)

    def backward(self, *saved_and_d_output: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        driver = functools.partial(_drive, self.backward_tiling, self.interpret)
        return flash.backward(driver, self.backward_tiling.blocks, *saved_and_d_output)


def gpu_kernel(head_size: int, dtype: Any, generation: int, interpret: bool = False) -> GpuKernel:
    """A kernel tiled to fit this major compute capability's shared memory. Size 128 was tuned on Hopper."""
    size = _padded_size(head_size)
    # Generations 9 and 10 give a block 227 kB. Some members of the others give it only 99 kB.
    stages = 3 if generation in (9, 10) else 2
    if jnp.dtype(dtype) == jnp.float32:
        forward = backward = Tiling(Blocks(32, 32 if size <= 128 else 16), warps=8, stages=1)
    elif size <= 64 or (size == 128 and stages == 3):
        forward, backward = Tiling(Blocks(128, 64), 4, 3), Tiling(Blocks(64, 64), 4, 3)
    elif size == 128:
        forward, backward = Tiling(Blocks(128, 64), 8, 2), Tiling(Blocks(64, 32), 4, 2)
    else:
        forward = Tiling(Blocks(64, 32), 4, stages)
        backward = Tiling(Blocks(64, 32), 8, 2) if stages == 3 else Tiling(Blocks(32, 32), 8, 1)
    return GpuKernel(forward, backward, interpret)


def _padded_size(head_size: int) -> int:
    """The head size for Triton, whose blocks are powers of two and matrix products at least 16 wide."""
    return max(pl.next_power_of_2(head_size), 16)


def _drive(
    tiling: Tiling,
    interpret: bool,
    sweep: Sweep,
    own: Any,
    other: Any,
    kinds: jax.Array,
    shapes: Sequence[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """The GPU's `Driver`. A program for each own block, query head and row loops over the blocks it meets.

    So a key head's gradient comes in parts. With one program for all of them, most of the GPU would idle.
    """
    size, pairing = own[0].shape[-1], flash.HeadPairing(own, other)
    (rows, blocks, _), parts = kinds.shape, pairing.turns

    def widen(array: Any) -> jax.Array:
        return pad_axis(array, 3, _padded_size(size) - size) if array.ndim == 4 else array

    def in_parts(array: jax.Array) -> jax.Array:
        return widen(array).repeat(parts, axis=2)

    def joined(result: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        if result.ndim < 4:
            return result
        return result[..., :size].reshape(*like.shape[:3], parts, size).sum(3)

    order = jnp.argsort(kinds, axis=-1, stable=True).astype(jnp.int32)
    ends = [(kinds <= kind).sum(-1, dtype=jnp.int32) for kind in (flash.FULL, flash.PARTIAL)]
    # The longest programs start first, so that none is left running alone at the end.
    schedule = jnp.argsort(-ends[1], axis=-1).astype(jnp.int32)
    sweep = sweep if interpret else dataclasses.replace(sweep, exp2=_exp2)
    results = pl.pallas_call(
        functools.partial(_program, sweep, tiling.blocks, pairing),
        out_shape=[jax.eval_shape(in_parts, shape) for shape in shapes],
        grid=(pairing.own_heads * parts, blocks, rows),
        compiler_params=triton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
        interpret=interpret,
        name=f"attention_{type(sweep).__name__}",
    )(schedule, order, *ends, *jax.tree.map(widen, (own, other)))
    return list(map(joined, results, shapes))


def _exp2(array: jax.Array) -> jax.Array:
    """2 ** x as one instruction. `jnp.exp2` adds steps to keep results below 1e-38, which weigh nothing."""
    shape = jax.ShapeDtypeStruct(array.shape, array.dtype)
    return triton.elementwise_inline_asm(
        "ex2.approx.ftz.f32 $0, $1;", args=[array], constraints="=f,f", pack=1, result_shape_dtypes=[shape]
    )[0]


def _program(
    sweep: Sweep,
    blocks: Blocks,
    pairing: flash.HeadPairing,
    schedule: Any,
    order: Any,
    full_end: Any,
    partial_end: Any,
    own: Any,
    other: Any,
    *results: Any,
) -> None:
    result_head, row = pl.program_id(0), pl.program_id(2)
    head, part = (divide(result_head, jnp.int32(pairing.turns)) for divide in (jax.lax.div, jax.lax.rem))
    block = schedule[row, pl.program_id(1)]
    span = pl.ds(block * blocks.own, blocks.own)

    def load(side: Any, span: Any, head: jax.Array, new_axis: int) -> Any:
        def load_one(reference: Any) -> jax.Array:
            array = reference[_address(reference, row, span, head)]
            return array if array.ndim == 2 else jnp.expand_dims(array, new_axis)

        return jax.tree.map(load_one, side)

    held, other_head = load(own, span, head, new_axis=1), pairing.other_head(head, part)
    full, live = full_end[row, block], partial_end[row, block]

    def add_block(masked: bool, place: jax.Array, sums: Arrays) -> Arrays:
        other_span = pl.ds(order[row, block, place] * blocks.other, blocks.other)
        return sweep.add(sums, held, load(other, other_span, other_head, new_axis=0), masked)

    # Two loops, since a branch inside one would stop Triton from loading ahead.
    sums = jax.lax.fori_loop(0, full, functools.partial(add_block, False), sweep.start(*held[0].shape))
    sums = jax.lax.fori_loop(full, live, functools.partial(add_block, True), sums)
    for reference, result in zip(results, sweep.finish(sums), strict=True):
        result = result if reference.ndim == 4 else result.squeeze(1)
        reference[_address(reference, row, span, result_head)] = result.astype(reference.dtype)


def _address(reference: Any, row: jax.Array, span: Any, head: jax.Array) -> tuple[Any, ...]:
    return {4: (row, span, head, slice(None)), 3: (row, head, span), 2: (row, span)}[reference.ndim]
