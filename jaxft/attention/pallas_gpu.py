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
from jaxft.attention.mask import Mask
from jaxft.attention.programs import Programs, Schedule, address
from jaxft.attention.sweeps import Arrays, Operations, Sweep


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
    """This backend's `Driver`."""
    sweep = sweep if interpret else dataclasses.replace(sweep, do=_Operations())
    programs = Programs(own, other, kinds, _padded_size(own[0].shape[-1]))
    results = pl.pallas_call(
        functools.partial(_program, sweep, tiling.blocks, programs.pairing),
        out_shape=programs.result_shapes(shapes),
        grid=programs.grid,
        compiler_params=triton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
        interpret=interpret,
        name=f"attention_{type(sweep).__name__}",
    )(*programs.inputs)
    return programs.joined(results, shapes)


class _Operations(Operations):
    def exp2(self, array: jax.Array) -> jax.Array:
        """One instruction. `jnp.exp2` adds steps to keep results below 1e-38, which weigh nothing."""
        shape = jax.ShapeDtypeStruct(array.shape, array.dtype)
        return triton.elementwise_inline_asm(
            "ex2.approx.ftz.f32 $0, $1;",
            args=[array],
            constraints="=f,f",
            pack=1,
            result_shape_dtypes=[shape],
        )[0]


def _program(
    sweep: Sweep,
    blocks: Blocks,
    pairing: flash.HeadPairing,
    schedule: Schedule,
    own: Any,
    other: Any,
    *results: Any,
) -> None:
    result_head, row = pl.program_id(0), pl.program_id(2)
    head, other_head = pairing.heads_of(result_head)
    block = schedule.blocks[row, pl.program_id(1)]
    span = pl.ds(block * blocks.own, blocks.own)

    def load(side: Any, span: Any, head: jax.Array, new_axis: int) -> Any:
        def load_one(reference: Any) -> jax.Array:
            array = reference[address(reference, row, span, head)]
            return array if array.ndim == 2 else jnp.expand_dims(array, new_axis)

        return jax.tree.map(load_one, side)

    held = load(own, span, head, new_axis=1)
    full, live = schedule.full[row, block], schedule.live[row, block]

    def add_block(masked: bool, place: jax.Array, sums: Arrays) -> Arrays:
        other_span = pl.ds(schedule.order[row, block, place] * blocks.other, blocks.other)
        return sweep.add(sums, held, load(other, other_span, other_head, new_axis=0), masked)

    # Two loops, since a branch inside one would stop Triton from loading ahead.
    sums = jax.lax.fori_loop(0, full, functools.partial(add_block, False), sweep.start(*held[0].shape))
    sums = jax.lax.fori_loop(full, live, functools.partial(add_block, True), sums)
    for reference, result in zip(results, sweep.finish(sums), strict=True):
        result = result if reference.ndim == 4 else result.squeeze(1)
        reference[address(reference, row, span, result_head)] = result.astype(reference.dtype)
