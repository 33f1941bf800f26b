"""The keys and values of a run's constant prefixes: on the devices, on the host, or computed again."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxft.data.stream import Span
from jaxft.devices import sharding
from jaxft.models.base import Weights
from jaxft.models.block import KeysValues
from jaxft.models.decoder import Decoder
from jaxft.models.earlier import Chunk, Earlier, Reads, chunk_length, token_bytes


def abstract_pool(model: Decoder, tokens: int) -> KeysValues:
    """Room for this many tokens' keys and values, [L, N, G, D], divided among the devices like a weight."""
    spec, mesh = model.spec, model.runtime.mesh
    count = max(tokens, 1) + -max(tokens, 1) % sharding.shard_count(mesh, "width")
    shape = spec.layers, count, spec.key_value_heads, spec.head_size
    placement = sharding.sharding_for(mesh, shape, (None, "width", "heads", None))
    half: Any = jax.ShapeDtypeStruct(shape, model.runtime.dtype, sharding=placement)
    return half, half


def from_pool(pool: KeysValues, reads: Reads) -> Earlier:
    return Earlier(reads, lambda layer: (pool[0][layer, reads.places], pool[1][layer, reads.places]))


class Store:
    """Keeps as many prefixes in a pool on the devices as fit. Every host must make the same calls.

    A prefix is computed in chunks by one program, whatever lies beside it. So it has the same bits each
    time, and no result depends on how much is kept.
    """

    def __init__(self, model: Decoder, prefixes: Sequence[np.ndarray], tokens: int, host_bytes: int) -> None:
        """The pool holds `tokens`. Prefixes that must leave it go to the host, up to `host_bytes`."""
        self._prefixes, self._mesh = prefixes, model.runtime.mesh
        self._shapes, self._host_tokens = (
            abstract_pool(model, tokens),
            host_bytes // token_bytes(model.spec, model.runtime),
        )
        self._size, self._longest = self._shapes[0].shape[1], max(1, *map(len, prefixes))
        self._chunk = chunk_length(model.runtime, self._longest)
        self._free = np.ones(self._size, bool)
        self._places: dict[int, np.ndarray] = {}  # By prefix; the latest used comes last.
        self._on_host: dict[int, list[Any]] = {}
        placement, replicated = self._shapes[0].sharding, sharding.replicated(self._mesh)
        # No program refers back to the store, so its pool is freed as soon as the store is dropped.
        self._extend = jax.jit(functools.partial(_extended, model), donate_argnums=1, out_shardings=placement)
        self._write = jax.jit(_written, donate_argnums=0, out_shardings=placement)
        self._read = jax.jit(_read, out_shardings=replicated)

    @functools.cached_property
    def pool(self) -> KeysValues:
        return jax.tree.map(
            lambda like: jnp.zeros(like.shape, like.dtype, device=like.sharding), self._shapes
        )

    def fetch(self, weights: Weights, rows: Sequence[Sequence[Span]], keys: int) -> Reads:
        """Brings these rows' prefixes into `pool`. Returns where each row finds its own, [R, `keys`]."""
        wanted = dict.fromkeys(span.prefix for row in rows for span in row)
        missing = [prefix for prefix in wanted if prefix not in self._places]
        # Every step goes through the prefixes in one order, so the latest used is the last to come again.
        spare = [prefix for prefix in self._places if prefix not in wanted]
        needed = sum(len(self._prefixes[prefix]) for prefix in missing)
        while needed and self._free.sum() < needed:
            self._evict(spare.pop())
        for prefix in wanted:
            places = self._places.pop(prefix, None)
            if places is None:
                places = np.flatnonzero(self._free)[: len(self._prefixes[prefix])].astype(np.int32)
            self._places[prefix], self._free[places] = places, False
        for prefix in filter(self._on_host.__contains__, missing):
            for places, values in zip(self._in_chunks(prefix), self._on_host[prefix], strict=True):
                self.pool = self._write(self.pool, places, values)
        self._compute(weights, [prefix for prefix in missing if prefix not in self._on_host])
        reads = Reads.empty(len(rows), keys)
        for number, row in enumerate(rows):
            used = 0
            for prefix, first, until in row:
                reads.put(number, used, self._places[prefix], first, until)
                used += len(self._prefixes[prefix])
        return reads

    def _evict(self, prefix: int) -> None:
        if prefix not in self._on_host and len(self._prefixes[prefix]) <= self._host_tokens:
            chunks = self._in_chunks(prefix)
            self._on_host[prefix] = [jax.device_get(self._read(self.pool, places)) for places in chunks]
            self._host_tokens -= chunks.size
        self._free[self._places.pop(prefix)] = True

    def _in_chunks(self, prefix: int) -> np.ndarray:
        """Its places, [chunks, Q]. Those that fill the last chunk lie outside the pool."""
        places = self._places[prefix]
        return np.pad(places, (0, -len(places) % self._chunk), constant_values=self._size).reshape(
            -1, self._chunk
        )

    def _compute(self, weights: Weights, prefixes: list[int]) -> None:
        at_once, size = sharding.shard_count(self._mesh, "row"), self._chunk
        prefixes = sorted(prefixes, key=lambda prefix: -len(self._prefixes[prefix]))
        for first in range(0, len(prefixes), at_once):
            group = prefixes[first : first + at_once]
            for start in range(0, len(self._prefixes[group[0]]), size):
                chunk = Chunk.empty(at_once, size, self._longest, self._size)
                for row, prefix in enumerate(group):
                    ids, places = self._prefixes[prefix], self._places[prefix]
                    count = len(ids[start : start + size])
                    chunk.put(
                        row, 0, ~ids[start : start + size], places[start : start + size], start, len(ids)
                    )
                    chunk.visible_until[row, :count] = count
                    chunk.reads.put(row, 0, places[:start], 0, count)
                self.pool = self._extend(weights, self.pool, sharding.place_rows(chunk, self._mesh))


def _extended(model: Decoder, weights: Weights, pool: KeysValues, chunk: Chunk) -> KeysValues:
    rows = chunk.tokens, chunk.positions, chunk.visible_until, chunk.lengths
    _, own = model.bind(weights).after(from_pool(pool, chunk.reads), *rows)
    return _written(pool, chunk.places, own)


def _written(pool: KeysValues, places: jax.Array, values: KeysValues) -> KeysValues:
    return jax.tree.map(lambda half, new: half.at[:, places].set(new, mode="drop"), pool, values)


def _read(pool: KeysValues, places: jax.Array) -> KeysValues:
    return jax.tree.map(lambda half: half[:, places], pool)
