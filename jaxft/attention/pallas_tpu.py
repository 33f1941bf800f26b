"""FlashAttention for TPUs: splash for each row without branches, and a kernel of our own for trees."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu

from jaxft.attention import flash, splash
from jaxft.attention.flash import Blocks
from jaxft.attention.mask import Mask
from jaxft.attention.sweeps import Sweep

_LANES = 128

# A step of the grid is one integer, to spare scalar memory: own block, other block, kind.
_OWN_SHIFT, _OTHER_SHIFT = 16, 2


@dataclasses.dataclass(frozen=True)
class TpuKernel:
    block: int = 512
    """Tokens in a block of queries or keys: a multiple of 128."""
    interpret: Any = False
    log_base = 2

    def forward(
        self, query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask
    ) -> tuple[jax.Array, jax.Array]:
        return self._each_row(splash.forward, flash.forward, query, key, value, mask)

    def backward(self, *saved_and_d_output: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self._each_row(splash.backward, flash.backward, *saved_and_d_output)

    def _each_row(
        self,
        for_chains: Callable[..., Any],
        for_trees: Callable[..., Any],
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        mask: Mask,
        *rest: jax.Array,
    ) -> Any:
        block = min(self.block, pl.cdiv(query.shape[1], _LANES) * _LANES)
        for_chains = functools.partial(for_chains, block, self.interpret)
        driver = functools.partial(_drive, block, self.interpret)
        for_trees = functools.partial(for_trees, driver, Blocks(block, block))

        def one_row(arrays: Any) -> Any:
            query, key, value, (until, positions, first), *rest = jax.tree.map(lambda a: a[None], arrays)
            row = dataclasses.replace(mask, visible_until=until, positions=positions, visible_from=first)
            inputs = query, key, value, row, *rest
            if first is None:
                results = jax.lax.cond(splash.can_express(row), for_chains, for_trees, *inputs)
            else:
                results = for_trees(*inputs)
            return tuple(result[0] for result in results)

        by_key = mask.visible_until, mask.positions, mask.visible_from
        return jax.lax.map(one_row, (query, key, value, by_key, *rest))


def _drive(
    block: int,
    interpret: Any,
    sweep: Sweep,
    own: Any,
    other: Any,
    kinds: jax.Array,
    shapes: Sequence[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """The TPU's `Driver`, for one row. The grid lists only live pairs, so an empty one takes no step."""
    pairing = flash.HeadPairing(own, other)
    steps, count = _list_steps(kinds[0])

    def block_spec(is_own: bool, array: Any) -> pl.BlockSpec:
        is_column = is_own or array.ndim == 4

        def address(head: jax.Array, step: jax.Array, turn: jax.Array, steps: Any) -> tuple[Any, ...]:
            own_block, other_block, _ = _read_step(steps[step])
            head, place = (head, own_block) if is_own else (pairing.other_head(head, turn), other_block)
            return (head if array.ndim > 2 else 0, *((place, 0) if is_column else (0, place)))

        width = array.shape[-1] if array.ndim == 4 else 1
        return pl.BlockSpec((None, block, width) if is_column else (None, 1, block), address)

    def on_both_sides(function: Callable[[bool, Any], Any]) -> list[Any]:
        return [jax.tree.map(functools.partial(function, side is own), side) for side in (own, other)]

    sums = jax.eval_shape(lambda: sweep.start(block, own[0].shape[-1]))
    results = pl.pallas_call(
        functools.partial(_step, sweep, pairing.turns),
        out_shape=[[jax.eval_shape(functools.partial(_heads_first, True), shape) for shape in shapes]],
        grid_spec=tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pairing.own_heads, count, pairing.turns),
            in_specs=on_both_sides(block_spec),
            out_specs=[[block_spec(True, shape) for shape in shapes]],
            scratch_shapes=[tpu.VMEM(each.shape, each.dtype) for each in sums],
        ),
        compiler_params=tpu.CompilerParams(dimension_semantics=("parallel", "arbitrary", "arbitrary")),
        interpret=interpret,
        name=f"attention_{type(sweep).__name__}",
    )(steps, *on_both_sides(_heads_first))[0]
    return [
        result.swapaxes(0, 1)[None] if shape.ndim == 4 else result.reshape(shape.shape)
        for result, shape in zip(results, shapes, strict=True)
    ]


def _heads_first(is_own: bool, array: jax.Array) -> jax.Array:
    """Lays vectors out as [heads, T, D], and single values as columns (own side) or rows (other side)."""
    if array.ndim == 4:
        return array[0].swapaxes(0, 1)
    return jnp.expand_dims(array.reshape(-1, array.shape[-1]), 2 if is_own else 1)


def _list_steps(kinds: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The grid's steps, sorted by own block and padded by repeating the last; and how many there are."""
    own, other = jnp.indices(kinds.shape, jnp.int32)
    live = kinds != flash.EMPTY
    # A block that meets nothing still needs a step, to write its zeros.
    listed = live | ((other == 0) & ~live.any(1, keepdims=True))
    steps = own << _OWN_SHIFT | other << _OTHER_SHIFT | kinds
    last = jnp.where(listed, steps, 0).max()
    return jnp.sort(jnp.where(listed, steps, last).ravel()), listed.sum(dtype=jnp.int32)


def _read_step(step: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    return step >> _OWN_SHIFT, (step & (2**_OWN_SHIFT - 1)) >> _OTHER_SHIFT, step & (2**_OTHER_SHIFT - 1)


def _step(sweep: Sweep, turns: int, steps: Any, own: Any, other: Any, results: Any, *sums: Any) -> None:
    step, last_step, turn = pl.program_id(1), pl.num_programs(1) - 1, pl.program_id(2)
    block, _, kind = _read_step(steps[step])
    previous_block, _, _ = _read_step(steps[jnp.maximum(step - 1, 0)])
    next_block, _, _ = _read_step(steps[jnp.minimum(step + 1, last_step)])

    @pl.when(((step == 0) | (previous_block != block)) & (turn == 0))
    def start() -> None:
        _store(sums, sweep.start(*own[0].shape))

    def add(masked: bool) -> None:
        _store(sums, sweep.add(_load(sums), _load(own), _load(other), masked))

    pl.when(kind == flash.FULL)(functools.partial(add, False))
    pl.when(kind == flash.PARTIAL)(functools.partial(add, True))

    @pl.when(((step == last_step) | (next_block != block)) & (turn == turns - 1))
    def finish() -> None:
        _store(results, sweep.finish(_load(sums)))


def _load(references: Any) -> Any:
    return jax.tree.map(lambda reference: reference[...], references)


def _store(references: Sequence[Any], arrays: Sequence[jax.Array]) -> None:
    for reference, array in zip(references, arrays, strict=True):
        reference[...] = array.astype(reference.dtype)
