"""Compile the attention kernels for hardware that is not here. Start it through with_compiler.sh.

Each case is a forward and backward pass under `shard_map` on four devices. Nothing is run. With --lower-only
nothing is compiled either, which plain jax can do: that checks the kernels' tracing and block shapes.
"""

import argparse
import dataclasses
import functools
import itertools
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxft.attention.dispatch import Kernel, attend
from jaxft.attention.mask import Mask
from jaxft.attention.pallas_gpu import gpu_kernel
from jaxft.attention.pallas_tpu import TpuKernel
from jaxft.devices.targets import Target

HEAD_SIZES = (64, 80, 96, 128, 256)
MESH = {"data": 1, "fsdp": 2, "tensor": 1, "context": 2}

TPUS = {"v4": "v4-8", "v5e": "v5e-4", "v5p": "v5p-8", "v6e": "v6e-4"}
GPUS = {"h100": "h100-4", "a100": "a100-4", "l4": "l4-4"}
LOWERED_H100 = "cuda"
# The name that JAX reports, and the cores in a device.
TPU_CHIPS = {"v4": ("TPU v4", 2), "v5e": ("TPU v5 lite", 1), "v5p": ("TPU v5p", 2), "v6e": ("TPU v6 lite", 1)}


@dataclasses.dataclass(frozen=True)
class Case:
    dtype: str
    head_size: int
    length: int = 4092
    heads: int = 6
    window: int | None = None
    soft_cap: float | None = None


def cases(dtypes: tuple[str, ...]) -> Iterator[Case]:
    # Windows alternate, so that each head size and each dtype is compiled with and without one.
    for turn, (dtype, size) in enumerate(itertools.product(dtypes, HEAD_SIZES)):
        yield Case(dtype, size, window=1024 if turn % 2 else None)
    yield Case("bfloat16", 256, window=1024, soft_cap=50.0)
    yield Case("bfloat16", 128, length=1, heads=2)
    yield Case("bfloat16", 128, length=131072)


def lower(kernel: Kernel, case: Case, mesh: Any, platform: str) -> Any:
    def passes(query: jax.Array, key: jax.Array, until: jax.Array, offset: jax.Array) -> Any:
        mask = Mask(until, until - 1, offset, case.window, soft_cap=case.soft_cap)
        function = functools.partial(attend, mask=mask, kernel=kernel, mesh=mesh)
        output, pull_back = jax.vjp(function, query, key, -key)
        return pull_back(output)

    def shaped(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
        spec = PartitionSpec("fsdp") if shape else PartitionSpec()
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    query, key = (shaped(case.dtype, 4, case.length, heads, case.head_size) for heads in (case.heads, 2))
    traced = jax.jit(passes).trace(query, key, shaped(jnp.int32, 4, case.length), shaped(jnp.int32))
    return traced.lower(lowering_platforms=(platform,))


@functools.cache
def mesh_of(target: str) -> Mesh:
    return Mesh(np.reshape(Target.named((TPUS | GPUS)[target]).devices, tuple(MESH.values())), tuple(MESH))


def abstract_mesh(target: str, sizes: dict[str, int]) -> Any:
    """Describes the target's devices without its compiler. Lower inside `use_abstract_mesh` of it."""
    if target in TPUS:
        name, cores = TPU_CHIPS[target]
        device = AbstractDevice(device_kind=name, num_cores=cores, platform="tpu")
    else:
        device = AbstractDevice(device_kind=Target.named(GPUS[target]).gpu[0], num_cores=None, platform="gpu")
    axes = (AxisType.Auto,) * len(sizes)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), axes, abstract_device=device)


def build(target: str, case: Case, lower_only: bool, mosaic: bool = False) -> str:
    """The program's text."""
    hardware, platform = Target.named((TPUS | GPUS)[target]), "tpu" if target in TPUS else "cuda"
    kernel: Kernel = TpuKernel()
    if mosaic:
        from jaxft.attention.mosaic_gpu import mosaic_kernel

        kernel = mosaic_kernel(case.head_size)
    elif target not in TPUS:
        kernel = gpu_kernel(case.head_size, case.dtype, hardware.gpu[1])
    if not lower_only:
        return lower(kernel, case, mesh_of(target), platform).compile(hardware.compiler_options).as_text()
    mesh = abstract_mesh(target, MESH)
    with jax.sharding.use_abstract_mesh(mesh):
        return lower(kernel, case, mesh, platform).as_text()


def count_kernels(program: str) -> int:
    return len(re.findall(r'[@"](tpu_custom_call|mosaic_gpu_v2|[\w$.]*xla\.gpu\.triton)\b', program))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", choices=[*TPUS, *GPUS, LOWERED_H100])
    parser.add_argument("--lower-only", action="store_true", help=f"as the target {LOWERED_H100} always is")
    parser.add_argument(
        "--mosaic", action="store_true", help="for an H100, that kernel and not the Triton one"
    )
    options = parser.parse_args()
    for name in options.targets:
        target, lower_only = ("h100", True) if name == LOWERED_H100 else (name, options.lower_only)
        dtypes = ("bfloat16", "float32") if target in TPUS else ("bfloat16", "float32", "float16")
        for case in cases(("bfloat16", "float16") if options.mosaic else dtypes):
            # Three sweeps, and on a TPU splash's three kernels as well. One token is never a tree, which
            # only the compiler finds out.
            expected = 6 if target in TPUS and (case.length > 1 or lower_only) else 3
            expected *= 2 if case.length > 1 else 1  # Along `context`, a device attends in two halves.
            started = time.monotonic()
            print(f"jax {jax.__version__} {target} {case}: ", end="", flush=True)
            kernels = count_kernels(build(target, case, lower_only, options.mosaic))
            if kernels != expected:
                sys.exit(f"The program holds {kernels} kernels instead of {expected}.")
            done = "lowered" if lower_only else "compiled"
            print(f"{done} {kernels} kernels in {time.monotonic() - started:.1f} s")


if __name__ == "__main__":
    main()
