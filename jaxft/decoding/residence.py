"""Where the weights lie while a model decodes.

Training splits each weight over `mesh.fsdp` and `mesh.context`, and gathers it for every use. Decoding uses
it once for each token, so there it is gathered once beforehand, if the devices have room for that.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxft.devices import hosts, sharding
from jaxft.devices.memory import free_bytes, host_bytes
from jaxft.models.base import ByLayer, Model, Weights, is_stacked
from jaxft.system import terminal

# The other half is for the prompts' activations and the cache of keys and values.
_SHARE_OF_FREE_MEMORY = 0.5
_SHARE_OF_CPU_MEMORY = 0.2
_FEWEST_BYTES = 2**27  # Below this, unrolling the layers takes longer to compile than it saves.


class Residence:
    def __init__(self, model: Model) -> None:
        self._model, self._mesh = model, model.runtime.mesh
        self._fits: bool | None = None

    def place(self, weights: Weights) -> Weights:
        """The weights to decode with: a gathered copy if it fits, or else these. Every host must call it."""
        if sharding.shard_count(self._mesh, "width") == 1:
            return weights
        if self._fits is None:  # Decided once, since each answer has a compiled program of its own.
            self._fits = self._has_room(weights)
        if not self._fits:
            return weights
        return jax.device_put(weights, jax.tree.map(lambda like: like.sharding, self._gathered(weights)))

    @functools.cached_property
    def is_by_layer(self) -> bool:
        """Whether to decode with an array for each layer: on one CPU, with room for a copy of the weights.

        A CPU copies a layer's slice out of a stack before each use, which takes as long as the arithmetic.
        """
        if sharding.platform(self._mesh) != "cpu" or self._mesh.size > 1 or self._model.spec.quantization:
            return False
        shapes = [each.shape for path, each in self._model.parameters().items() if is_stacked(path)]
        size = sum(map(math.prod, shapes)) * jnp.dtype(self._model.runtime.dtype).itemsize
        return _FEWEST_BYTES <= size <= _SHARE_OF_CPU_MEMORY * host_bytes()

    def by_layer(self, weights: Weights) -> Weights:
        """With the layers' matrices unstacked, if `is_by_layer`."""
        return weights | {
            path: ByLayer(list(jnp.unstack(array)))
            for path, array in weights.items()
            if self.is_by_layer and is_stacked(path) and array.ndim >= 3
        }

    def planned(self, weights: Weights, free: int) -> tuple[Weights, int]:
        """The shapes that `place` gives where `free` bytes are left, and the bytes that a copy then takes."""
        gathered = self._gathered(weights)
        needed = sharding.bytes_on_a_device(gathered)
        is_copied = sharding.shard_count(self._mesh, "width") > 1 and needed <= _SHARE_OF_FREE_MEMORY * free
        return (gathered, needed) if is_copied else (weights, 0)

    def _gathered(self, weights: Weights) -> Weights:
        """The weights' shapes, sharded over `mesh.tensor` alone."""
        parameters = self._model.parameters()

        def gathered(path: tuple[Any, ...], array: Any) -> jax.ShapeDtypeStruct:
            axes = tuple(None if axis in ("width", "rank") else axis for axis in parameters[path[0].key].axes)
            return jax.ShapeDtypeStruct(
                array.shape, array.dtype, sharding=sharding.sharding_for(self._mesh, array.shape, axes)
            )

        return jax.tree.map_with_path(gathered, weights)

    def _has_room(self, weights: Weights) -> bool:
        needed = sharding.bytes_on_a_device(self._gathered(weights))
        free = min(hosts.gather(min(map(free_bytes, self._mesh.local_devices))))
        if needed <= _SHARE_OF_FREE_MEMORY * free:
            return True
        terminal.warn(
            f"Decoding gathers the weights again for every token, which is slow: a copy takes "
            f"{needed / 2**30:.1f} GiB, and a device has {free / 2**30:.1f} free. "
            "A larger mesh.tensor makes the copy smaller."
        )
        return False
