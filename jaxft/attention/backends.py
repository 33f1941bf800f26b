"""The attention backends, and how `model.attention` becomes a kernel that is known to work here."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxft.attention.check import Heads, find_fault, seconds_for
from jaxft.attention.dispatch import Kernel, xla_kernel
from jaxft.attention.flash import LARGEST_HEAD
from jaxft.devices import hosts
from jaxft.devices.precision import AMPERE, HOPPER, nvidia_generation
from jaxft.devices.startup import DETERMINISTIC_FLAG
from jaxft.errors import UserError, first_line
from jaxft.system import terminal

MOSAIC_FROM = 0, 12, 1
"""The first version of jax that the Mosaic GPU kernel is tested on."""
_CLEARLY_FASTER = 0.95  # So that noise seldom changes the choice between runs.


@dataclasses.dataclass(frozen=True)
class Backend:
    """A fused kernel for one platform. `xla` needs no entry, as it runs anywhere."""

    platform: str
    load: Callable[[Any, Heads], Kernel]
    """Imports the kernel when called, so that a jax without one backend still runs the others."""
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")
    lacks: Callable[[Any], str | None] = lambda device: None
    """What it needs that a device of its platform, or this jax, does not have."""


def _mosaic_kernel(device: Any, heads: Heads) -> Kernel:
    from jaxft.attention.mosaic_gpu import mosaic_kernel

    return mosaic_kernel(heads.size)


def _mosaic_lacks(device: Any) -> str | None:
    if nvidia_generation(device) != HOPPER:  # Its interpreter cannot run within a training step.
        return f"a Hopper GPU, and the device is {device.device_kind}"
    if jax.__version_info__ < MOSAIC_FROM:
        return f"jax {'.'.join(map(str, MOSAIC_FROM))} on Python 3.12, and this is jax {jax.__version__}"
    return None


def _triton_kernel(device: Any, heads: Heads) -> Kernel:
    from jaxft.attention.pallas_gpu import gpu_kernel

    return gpu_kernel(heads.size, heads.dtype, nvidia_generation(device), interpret=device.platform == "cpu")


def _triton_lacks(device: Any) -> str | None:
    is_old = device.platform == "gpu" and nvidia_generation(device) < AMPERE
    return f"an NVIDIA GPU from Ampere on, and the device is {device.device_kind}" if is_old else None


def _tpu_kernel(device: Any, heads: Heads) -> Kernel:
    from jaxft.attention.pallas_tpu import TpuKernel

    return TpuKernel(interpret=device.platform == "cpu")


# By the value of `model.attention`. Where they cannot be timed, `auto` takes the first that suits the device.
BACKENDS = {
    "mosaic_gpu": Backend("gpu", _mosaic_kernel, ("bfloat16", "float16"), _mosaic_lacks),
    "pallas_gpu": Backend("gpu", _triton_kernel, lacks=_triton_lacks),
    "pallas_tpu": Backend("tpu", _tpu_kernel, dtypes=("bfloat16", "float32")),
}


def load_kernel(backend: str, device: Any, heads: Heads) -> Kernel:
    return BACKENDS[backend].load(device, heads)


def planned_kernel(name: str, device: Any, heads: Heads) -> Kernel:
    """The kernel that `choose_kernel` tries first, for a device that is only compiled for."""
    return next((kernel for _, kernel in _candidates(name, device, heads)), xla_kernel(device.platform))


def choose_kernel(name: str, device: Any, heads: Heads) -> Kernel:
    """Loads and checks a kernel. `auto` takes the fastest that passes, or else xla; a named one must pass.

    Every host must call it.
    """
    kernels = dict(_candidates(name, device, heads))
    if device.platform == "cpu" and kernels:
        terminal.warn(f"model.attention={name} is interpreted on a CPU, which is slow and meant for tests.")
        return kernels[name]
    is_timed = len(kernels) > 1 and DETERMINISTIC_FLAG not in os.environ.get("XLA_FLAGS", "")
    seconds = dict.fromkeys(BACKENDS, math.inf)
    for backend, kernel in kernels.items():
        if fault := find_fault(kernel, device, heads):
            _give_up(name, f"{backend} FAILED its check on {device.device_kind}: {fault}.")
        else:
            seconds[backend] = seconds_for(kernel, device, heads) if is_timed else 0
    everywhere = hosts.gather(seconds)  # All hosts must run one program, and wait for the slowest.
    passed = {
        each: slowest for each in seconds if (slowest := max(own[each] for own in everywhere)) < math.inf
    }
    if not passed:
        if kernels:
            terminal.warn("Attention: using xla, which gives the same results more slowly.")
        return xla_kernel(device.platform)
    best = next(each for each in passed if passed[each] * _CLEARLY_FASTER <= min(passed.values()))
    times = f" ({', '.join(f'{each} takes {passed[each] * 1e3:.2f} ms' for each in passed)})" * is_timed
    terminal.say(f"Attention: {best}, checked against xla on {device.device_kind}{times}.")
    return kernels[best]


def _candidates(name: str, device: Any, heads: Heads) -> Iterator[tuple[str, Kernel]]:
    """The kernels that `name` asks for, as far as they suit the device and can be imported."""
    own = [backend for backend, each in BACKENDS.items() if each.platform == device.platform]
    asked = {"auto": own, "xla": []}.get(name, [name])
    obstacles = {backend: _obstacle(backend, device, heads) for backend in asked}
    if name == "auto" and all(obstacles.values()):
        cause = (
            f"{asked[-1]} {obstacles[asked[-1]]}" if asked else f"the device is a {device.platform.upper()}"
        )
        terminal.say(f"Attention: xla, since {cause}.")
    for backend, obstacle in obstacles.items():
        if obstacle and name != "auto":
            raise UserError(f"model.attention={name} {obstacle}. Set model.attention to auto or xla.")
        try:
            kernel = None if obstacle else load_kernel(backend, device, heads)
        except Exception as error:  # A jax that has moved a name raises more than ImportError.
            _give_up(name, f"{backend} cannot be imported with jax {jax.__version__} ({first_line(error)}).")
        else:
            yield from [(backend, kernel)] if kernel else []


def _give_up(name: str, failure: str) -> None:
    if name != "auto":
        raise UserError(f"model.attention={failure} Set model.attention to auto or xla.")
    terminal.warn(f"Attention: {failure}")


def _obstacle(backend: str, device: Any, heads: Heads) -> str | None:
    """Why the backend cannot run these heads on this device, or None if it can."""
    platform, dtypes = BACKENDS[backend].platform, BACKENDS[backend].dtypes
    if device.platform not in (platform, "cpu"):
        return f"needs a {platform.upper()}, and the device is {device.device_kind}"
    if lacking := BACKENDS[backend].lacks(device):
        return f"needs {lacking}"
    if heads.size > LARGEST_HEAD:
        return f"takes head sizes up to {LARGEST_HEAD}, and the model has heads of {heads.size}"
    if (dtype := jnp.dtype(heads.dtype).name) not in dtypes:
        return f"takes {' and '.join(dtypes)}, and model.dtype is {dtype}"
    return None
