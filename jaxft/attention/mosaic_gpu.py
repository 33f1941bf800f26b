"""FlashAttention for Hopper GPUs, through Pallas's Mosaic GPU backend.

A program has three warpgroups. One only starts copies (TMA) of the live blocks into a ring of buffers in
shared memory. The other two multiply from there (`wgmma`), each for its half of the own block.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

from jaxft.attention import flash
from jaxft.attention.flash import Blocks
from jaxft.attention.mask import Mask
from jaxft.attention.programs import Programs, Schedule, address
from jaxft.attention.sweeps import Arrays, Operations, Sweep

gpu: Any = mosaic_gpu  # Its names differ between the versions of jax that the types are checked on.
_WORKERS, _ROWS = 2, 64  # `wgmma` takes 64 rows a warpgroup.
_SWIZZLED = 64  # 16-bit numbers in a line of shared memory


@dataclasses.dataclass(frozen=True)
class Tiling:
    other: int
    """Tokens in a block of the other side."""
    stages: int
    """Buffers in the ring."""
    halves_columns: bool = False
    """Whether the two workers share 64 tokens and halve the results' columns, for lack of registers."""

    @property
    def blocks(self) -> Blocks:
        return Blocks(_ROWS if self.halves_columns else _WORKERS * _ROWS, self.other)


@dataclasses.dataclass(frozen=True)
class MosaicKernel:
    forward_tiling: Tiling
    backward_tiling: Tiling
    interpret: Any = None
    log_base = 2

    def forward(
        self, query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask
    ) -> tuple[jax.Array, jax.Array]:
        driver = functools.partial(_drive, self.forward_tiling, self.interpret)
        return flash.forward(driver, self.forward_tiling.blocks, query, key, value, mask)

    def backward(self, *saved_and_d_output: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        driver = functools.partial(_drive, self.backward_tiling, self.interpret)
        return flash.backward(driver, self.backward_tiling.blocks, *saved_and_d_output)


def mosaic_kernel(head_size: int, interpret: Any = None) -> MosaicKernel:
    """A kernel whose blocks fit Hopper's registers, and its 227 kB of shared memory."""
    if head_size <= 128:
        return MosaicKernel(Tiling(128, 2), Tiling(64, 3), interpret)
    return MosaicKernel(Tiling(64, 2), Tiling(64, 2, halves_columns=True), interpret)


class _Operations(Operations):
    """Blocks of vectors lie in shared memory, and a value for each token has one axis."""

    def __init__(self, columns: Any) -> None:
        self._columns = columns

    def filled(self, value: float, tokens: int, size: int | None = None) -> jax.Array:
        shape, layout = (
            ((tokens, size), gpu.Layout.WGMMA) if size else ((tokens,), gpu.Layout.WGMMA.reduce(1))
        )
        return gpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)

    def pairwise(self, own: Any, other: Any) -> jax.Array:
        def multiply(products: Any) -> jax.Array:
            gpu.wgmma(products, own, other.transpose((1, 0)))
            return products[...]

        return pl.run_scoped(multiply, gpu.ACC((own.shape[0], other.shape[0]), jnp.float32))

    def add_weighted(self, sums: jax.Array, weights: jax.Array, vectors: Any) -> jax.Array:
        def multiply(sums: Any) -> None:
            gpu.wgmma(sums, weights.astype(vectors.dtype), vectors.at[:, self._columns])

        return pl.run_state(multiply)(gpu.ACC.init(sums))

    def highest(self, scores: jax.Array) -> jax.Array:
        return scores.max(1)

    def total(self, weights: jax.Array) -> jax.Array:
        return weights.sum(1)

    def spread(self, by_token: jax.Array, like: jax.Array) -> jax.Array:
        return jax.lax.broadcast_in_dim(by_token, like.shape, [0])


class _Shared(NamedTuple):
    """A program's shared memory. The first two are shaped like the sides, with a leading axis."""

    own: Any  # For each group of 64 tokens
    ring: Any  # For each stage
    by_token: Any  # Each worker's log-sum-exps, on their way out
    own_arrived: Any
    arrived: Any
    consumed: Any
    finished: Any


def _drive(
    tiling: Tiling,
    interpret: Any,
    sweep: Sweep,
    own: Any,
    other: Any,
    kinds: jax.Array,
    shapes: Sequence[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """This backend's `Driver`."""
    size, groups = max(pl.next_power_of_2(own[0].shape[-1]), _SWIZZLED), tiling.blocks.own // _ROWS
    programs = Programs(own, other, kinds, size)

    def buffers(count: int, tokens: int, array: jax.Array) -> Any:
        if array.ndim < 4:
            return gpu.SMEM((count, tokens), array.dtype)
        transforms = gpu.TilingTransform((8, _SWIZZLED)), gpu.SwizzleTransform(2 * _SWIZZLED)
        return gpu.SMEM((count, tokens, size), array.dtype, transforms=transforms)

    shared = _Shared(
        jax.tree.map(functools.partial(buffers, groups, _ROWS), own),
        jax.tree.map(functools.partial(buffers, tiling.stages, tiling.other), other),
        gpu.SMEM((_WORKERS, _ROWS), jnp.float32),
        gpu.Barrier(num_arrivals=groups * len(jax.tree.leaves(own))),
        gpu.Barrier(num_arrivals=len(jax.tree.leaves(other)), num_barriers=tiling.stages),
        gpu.Barrier(num_arrivals=_WORKERS, num_barriers=tiling.stages),
        gpu.Barrier(num_arrivals=_WORKERS),
    )

    def attention(schedule: Schedule, own: Any, other: Any, *references: Any) -> None:
        *results, shared = references
        program, group = _Program(tiling, programs.pairing, schedule, shared), jax.lax.axis_index("group")
        pl.when(group == _WORKERS)(lambda: program.fetch(own, other))
        pl.when(group < _WORKERS)(lambda: program.compute(sweep, group, results))

    results = gpu.kernel(
        attention,
        out_type=programs.result_shapes(shapes),
        scratch_types=[shared],
        grid=programs.grid[::-1],
        grid_names=("row", "block", "head"),
        num_threads=_WORKERS + 1,
        thread_name="group",
        compiler_params=gpu.CompilerParams(approx_math=True),
        interpret=interpret,
    )(*programs.inputs)
    return programs.joined(results, shapes)


class _Program:
    def __init__(
        self, tiling: Tiling, pairing: flash.HeadPairing, schedule: Schedule, shared: _Shared
    ) -> None:
        self.tiling, self.pairing, self.schedule, self.shared = tiling, pairing, schedule, shared
        self.row, self.head = jax.lax.axis_index("row"), jax.lax.axis_index("head")
        self.block = schedule.blocks[self.row, jax.lax.axis_index("block")]
        self.live = schedule.live[self.row, self.block]

    def _own_tokens(self, group: Any) -> Any:
        return pl.ds(self.block * self.tiling.blocks.own + group * _ROWS, _ROWS)

    def _stage(self, turn: jax.Array) -> jax.Array:
        return jax.lax.rem(turn, jnp.int32(self.tiling.stages))

    def fetch(self, own: Any, other: Any) -> None:
        gpu.set_max_registers(40, action="decrease")
        tiling, shared, (own_head, other_head) = self.tiling, self.shared, self.pairing.heads_of(self.head)

        def copy(side: Any, span: Any, head: jax.Array, buffers: Any, index: Any, barrier: Any) -> None:
            for source, buffer in zip(side, buffers, strict=True):
                if source is not None:
                    gpu.copy_gmem_to_smem(
                        source.at[address(source, self.row, span, head)], buffer.at[index], barrier
                    )

        def wait_until_free(turn: jax.Array) -> None:
            gpu.barrier_wait(shared.consumed.at[self._stage(turn)])

        def fetch_block(turn: jax.Array) -> None:
            span = pl.ds(self.schedule.order[self.row, self.block, turn] * tiling.other, tiling.other)
            pl.when(turn >= tiling.stages)(lambda: wait_until_free(turn))
            copy(
                other, span, other_head, shared.ring, self._stage(turn), shared.arrived.at[self._stage(turn)]
            )

        for group in range(tiling.blocks.own // _ROWS):
            copy(own, self._own_tokens(group), own_head, shared.own, group, shared.own_arrived)
        pl.loop(0, self.live)(fetch_block)
        # No barrier may be left with a phase that nobody waited for.
        pl.loop(jnp.maximum(self.live - tiling.stages, 0), self.live)(wait_until_free)

    def compute(self, sweep: Sweep, worker: jax.Array, results: Sequence[Any]) -> None:
        gpu.set_max_registers(232, action="increase")
        tiling, shared, size = self.tiling, self.shared, results[0].shape[-1]
        group, columns = worker, slice(None)
        if tiling.halves_columns:
            group, columns, size = 0, pl.ds(worker * (size // 2), size // 2), size // 2  # type: ignore[assignment]
        sweep = dataclasses.replace(sweep, do=_Operations(columns))

        def view(buffers: Any, index: Any, axis: int) -> Any:
            """Vectors stay in shared memory. Values for each token are spread over a block of scores."""

            def one(buffer: Any) -> Any:
                if buffer is None or len(buffer.shape) == 3:
                    return None if buffer is None else buffer.at[index]
                values = gpu.load(buffer.at[index], layout=gpu.Layout.WGMMA.reduce(1 - axis))
                return jax.lax.broadcast_in_dim(values, (_ROWS, tiling.other), [axis])

            return buffers._make(map(one, buffers))

        def add_block(masked: bool, turn: jax.Array, sums: Arrays) -> Arrays:
            stage = self._stage(turn)
            gpu.barrier_wait(shared.arrived.at[stage])
            sums = sweep.add(sums, view(shared.own, group, 0), view(shared.ring, stage, 1), masked)
            gpu.commit_smem()  # Orders these reads before the copy that refills the buffer.
            gpu.barrier_arrive(shared.consumed.at[stage])
            return sums

        gpu.barrier_wait(shared.own_arrived)
        full = self.schedule.full[self.row, self.block]
        sums = jax.lax.fori_loop(0, full, functools.partial(add_block, False), sweep.start(_ROWS, size))
        sums = jax.lax.fori_loop(full, self.live, functools.partial(add_block, True), sums)
        self._store(sweep.finish(sums), results, worker, group, columns)

    def _store(
        self, values: Arrays, results: Sequence[Any], worker: jax.Array, group: Any, columns: Any
    ) -> None:
        """Results leave through the buffers of the own vectors. Workers that share those must meet."""
        shared, shares = self.shared, self.tiling.halves_columns
        vectors = (buffer.at[group] for buffer in shared.own if buffer is not None and len(buffer.shape) == 3)
        buffers = [next(vectors) if each.ndim == 4 else shared.by_token.at[worker] for each in results]

        def meet() -> None:
            gpu.commit_smem()
            if shares:
                gpu.barrier_arrive(shared.finished)
                gpu.barrier_wait(shared.finished)

        def copy_out() -> None:
            for buffer, each in zip(buffers, results, strict=True):
                gpu.copy_smem_to_gmem(
                    buffer, each.at[address(each, self.row, self._own_tokens(group), self.head)]
                )
            gpu.wait_smem_to_gmem(0)

        meet()
        for buffer, value in zip(buffers, values, strict=True):
            buffer[(slice(None), columns)[: value.ndim]] = value.astype(buffer.dtype)
        meet()
        pl.when(not shares or worker == 0)(copy_out)
