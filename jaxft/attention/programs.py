"""How both GPU kernels divide a sweep: a program for each own block, query head and row.

Each loops over the blocks that its own meets. So a key head's gradient comes in parts, one for each of its
query heads. With one program for all of them, most of the GPU would idle.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxft.attention import flash
from jaxft.attention.mask import pad_axis


class Schedule(NamedTuple):
    blocks: Any  # [R, own blocks]: the longest programs start first, so that none is left alone at the end
    order: Any  # [R, own blocks, other blocks]: the full ones, then the partly masked
    full: Any  # [R, own blocks]: how many are full
    live: Any  # And how many are either


class Programs:
    def __init__(self, own: Any, other: Any, kinds: jax.Array, size: int) -> None:
        """The arguments are a `Driver`'s, and the head size that the kernel pads to."""
        self.pairing, self._size = flash.HeadPairing(own, other), size
        self.grid = self.pairing.own_heads * self.pairing.turns, kinds.shape[1], kinds.shape[0]
        full, live = ((kinds <= kind).sum(-1, dtype=jnp.int32) for kind in (flash.FULL, flash.PARTIAL))
        blocks, order = (jnp.argsort(each, stable=True).astype(jnp.int32) for each in (-live, kinds))
        self.inputs = Schedule(blocks, order, full, live), *jax.tree.map(self._widened, (own, other))

    def _widened(self, array: jax.Array) -> jax.Array:
        return pad_axis(array, 3, self._size - array.shape[3]) if array.ndim == 4 else array

    def result_shapes(self, shapes: Sequence[jax.ShapeDtypeStruct]) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.eval_shape(lambda a: self._widened(a).repeat(self.pairing.turns, 2), each) for each in shapes
        ]

    def joined(self, results: Sequence[jax.Array], shapes: Sequence[jax.ShapeDtypeStruct]) -> list[jax.Array]:
        def join(result: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
            if result.ndim < 4:
                return result
            return result[..., : like.shape[3]].reshape(*like.shape[:3], self.pairing.turns, -1).sum(3)

        return list(map(join, results, shapes))


def address(reference: Any, row: jax.Array, span: Any, head: jax.Array) -> tuple[Any, ...]:
    """The index of some tokens, in an array of any of a `Driver`'s ranks."""
    return {4: (row, span, head, slice(None)), 3: (row, head, span), 2: (row, span)}[reference.ndim]
