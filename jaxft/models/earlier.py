"""Keys and values that were computed before a row, and lie in a pool: a place for each token."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxft.devices import sharding
from jaxft.models.spec import Runtime, Spec

# Fewer tokens would wait for the weights more than they compute.
_SHORTEST_CHUNK = {"cpu": 256, "gpu": 1024, "tpu": 1024}
# Each chunk gathers all that comes before it, so a long sequence takes longer chunks and no more of them.
_MOST_CHUNKS = 16


class Reads(NamedTuple):
    """The earlier keys of each row, [R, C]. The row's token i sees one when first <= i < until."""

    places: Any
    positions: Any
    first: Any
    until: Any

    @classmethod
    def empty(cls, rows: int, keys: int) -> "Reads":
        return cls(*np.zeros((4, rows, keys), np.int32))

    def put(self, row: int, at: int, places: np.ndarray, first: int, until: Any) -> None:
        """Lists the start of one sequence, from column `at` on."""
        columns = row, slice(at, at + len(places))
        self.places[columns], self.positions[columns] = places, np.arange(len(places))
        self.first[columns], self.until[columns] = first, until


class Earlier(NamedTuple):
    reads: Reads
    of_layer: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    """Gathers one layer's keys and values, [R, C, G, D]."""


class Chunk(NamedTuple):
    """The next tokens [R, Q] to compute and put into a pool. The first three arrays are as in a `Batch`."""

    tokens: Any
    positions: Any
    visible_until: Any
    lengths: Any
    """Of each token's whole sequence, on which a RoPE may depend."""
    places: Any
    reads: Reads

    @classmethod
    def empty(cls, rows: int, length: int, keys: int, nowhere: int) -> "Chunk":
        """All padding, whose places are `nowhere`: outside the pool."""
        tokens, positions, until, lengths, places = np.zeros((5, rows, length), np.int32)
        return cls(tokens, positions, until, lengths + 1, places + nowhere, Reads.empty(rows, keys))

    def put(self, row: int, at: int, ids: np.ndarray, places: np.ndarray, position: int, length: int) -> None:
        """Lists tokens that follow each other from `position` on, in a sequence of this `length`."""
        columns = row, slice(at, at + len(ids))
        self.tokens[columns], self.places[columns] = ids, places
        self.positions[columns], self.lengths[columns] = position + np.arange(len(ids)), length


def chunk_length(runtime: Runtime, longest: int) -> int:
    """The tokens in a chunk, for sequences of up to `longest`."""
    wanted = max(_SHORTEST_CHUNK[sharding.platform(runtime.mesh)], longest // _MOST_CHUNKS)
    return 1 << (min(wanted, longest) - 1).bit_length()


def token_bytes(spec: Spec, runtime: Runtime) -> int:
    """The size of one token's keys and values in all layers."""
    return 2 * spec.layers * spec.key_value_heads * spec.head_size * runtime.dtype.itemsize
