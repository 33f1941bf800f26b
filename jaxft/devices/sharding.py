"""The one table from an array's logical axes to the mesh's, and the ways onto and off the mesh."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Axes = tuple[str | None, ...]

MESH_AXES: dict[str, tuple[str, ...]] = {
    "row": ("data", "fsdp"),
    "token": ("context",),
    "width": ("fsdp", "context"),
    "rank": ("fsdp", "context"),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocabulary": ("tensor",),
    "expert": ("tensor",),
    "state_heads": ("context", "tensor"),  # A state runs along a whole row, so its tokens cannot be split.
}


def shard_count(mesh: Mesh, axis: str | None) -> int:
    return math.prod(mesh.shape[name] for name in MESH_AXES[axis]) if axis else 1


def sharding_for(mesh: Mesh, shape: Sequence[int], axes: Axes) -> NamedSharding:
    """The sharding of an array with these logical axes. One that its devices do not divide stays whole."""
    parts = [
        MESH_AXES[axis] if axis and size % shard_count(mesh, axis) == 0 else None
        for size, axis in zip(shape, axes, strict=True)
    ]
    return NamedSharding(mesh, PartitionSpec(*parts))


def bytes_on_a_device(arrays: Any) -> int:
    """What each device holds of a tree of sharded arrays, or of their shapes."""
    leaves = jax.tree.leaves(arrays)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def constrain(array: jax.Array, mesh: Mesh, *axes: str | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(array, sharding_for(mesh, array.shape, axes))


def place(array: np.ndarray, placement: NamedSharding) -> jax.Array:
    """Puts a host array on the mesh. Each host uses only its own devices' parts of it."""
    return jax.make_array_from_callback(array.shape, placement, array.__getitem__)


def row_sharding(mesh: Mesh, shape: Sequence[int], *leading: str | None) -> NamedSharding:
    """The sharding that splits an array by row. `leading` names the axes before the rows."""
    return sharding_for(mesh, shape, (*leading, "row", *(None,) * len(shape))[: len(shape)])


def place_rows(arrays: Any, mesh: Mesh, *leading: str | None) -> Any:
    """Puts a tree of host arrays on the mesh, split by row."""
    return jax.tree.map(lambda array: place(array, row_sharding(mesh, array.shape, *leading)), arrays)


def abstract_rows(arrays: Any, mesh: Mesh) -> Any:
    """The shapes and shardings that `place_rows` would give."""
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=row_sharding(mesh, a.shape)), arrays
    )


def own_row_shards(mesh: Mesh) -> set[int]:
    """Which of the `shard_count(mesh, "row")` parts of a batch this host's devices hold."""
    shape = (shard_count(mesh, "row"),)
    indices = row_sharding(mesh, shape).addressable_devices_indices_map(shape)
    return {index[0].start or 0 for index in indices.values() if index}


def gather(array: Any, layer: int | None = None) -> Any:
    """The whole array, or one layer of a stack, on a device of this host. Every host must call it."""
    if isinstance(array, jax.Array):
        if not array.is_fully_replicated:
            return _gather(replicated(array.sharding.mesh), array, layer).addressable_data(0)  # type: ignore[attr-defined]
        array = array.addressable_data(0)
    return array if layer is None else array[layer]


@functools.partial(jax.jit, static_argnums=0)
def _gather(placement: NamedSharding, array: jax.Array, layer: int | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(array if layer is None else array[layer], placement)


def platform(mesh: Mesh) -> str:
    """The kind of device in the mesh: cpu, gpu or tpu."""
    device: Any = mesh.abstract_mesh.abstract_device
    return str(device.platform)
