"""The attention backends, and how `model.attention` becomes a kernel that is known to work here."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxft.attention.check import Heads, find_fault
from jaxft.attention.dispatch import Kernel, xla_kernel
from jaxft.attention.flash import LARGEST_HEAD
from jaxft.devices.precision import AMPERE, nvidia_generation
from jaxft.errors import UserError, first_line
from jaxft.system import terminal


@dataclasses.dataclass(frozen=True)
class Backend:
    """A fused kernel for one platform. `xla` needs no entry, as it runs anywhere."""

    platform: str
    load: Callable[[Any, Heads], Kernel]
    """Imports the kernel when called, so that a jax without one backend still runs the others."""
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")


def _triton_kernel(device: Any, heads: Heads) -> Kernel:
    from jaxft.attention.pallas_gpu import gpu_kernel

    return gpu_kernel(heads.size, heads.dtype, nvidia_generation(device), interpret=device.platform == "cpu")


def _tpu_kernel(device: Any, heads: Heads) -> Kernel:
    from jaxft.attention.pallas_tpu import TpuKernel

    return TpuKernel(interpret=device.platform == "cpu")


# By the value of `model.attention`. `auto` takes the first for the device's platform.
BACKENDS = {
    "pallas_gpu": Backend("gpu", _triton_kernel),
    "pallas_tpu": Backend("tpu", _tpu_kernel, dtypes=("bfloat16", "float32")),
}


def load_kernel(backend: str, device: Any, heads: Heads) -> Kernel:
    return BACKENDS[backend].load(device, heads)


def planned_kernel(name: str, device: Any, heads: Heads) -> Kernel:
    """The kernel that `choose_kernel` gives if its check passes, for a device that is only compiled for."""
    return _unchecked(name, device, heads)[1]


def _unchecked(name: str, device: Any, heads: Heads) -> tuple[str, Kernel]:
    backend, problem = _backend(name, device, heads)
    if problem:
        terminal.say(f"Attention: xla, since {problem}.")
    elif backend != "xla":
        try:
            return backend, load_kernel(backend, device, heads)
        except Exception as error:  # A jax that has moved a name raises more than ImportError.
            _give_up(name, f"{backend} cannot be imported with jax {jax.__version__} ({first_line(error)}).")
    return "xla", xla_kernel(device.platform)


def _give_up(name: str, failure: str) -> None:
    if name != "auto":
        raise UserError(f"model.attention={failure} Set model.attention to auto or xla.")
    terminal.warn(f"Attention: {failure} Using xla instead, which gives the same results more slowly.")


def choose_kernel(name: str, device: Any, heads: Heads) -> Kernel:
    """Loads and checks a kernel. On failure `auto` falls back to xla and says why; a named one raises."""
    backend, kernel = _unchecked(name, device, heads)
    if backend == "xla":
        return kernel
    if device.platform == "cpu":
        terminal.warn(f"model.attention={name} is interpreted on a CPU, which is slow and meant for tests.")
        return kernel
    fault = find_fault(kernel, device, heads)
    if not fault:
        terminal.say(f"Attention: {backend}, checked against xla on {device.device_kind}.")
        return kernel
    _give_up(name, f"{backend} FAILED its check on {device.device_kind}: {fault}.")
    return xla_kernel(device.platform)


def _backend(name: str, device: Any, heads: Heads) -> tuple[str, str | None]:
    """The backend that `name` asks for and, under `auto`, why it is not used."""
    own = [backend for backend, each in BACKENDS.items() if each.platform == device.platform]
    if name == "auto" and not own:
        return "xla", f"the device is a {device.platform.upper()}"
    backend = own[0] if name == "auto" else name
    problem = None if backend == "xla" else _obstacle(backend, device, heads)
    if problem and name != "auto":
        raise UserError(f"model.attention={name} {problem}. Set model.attention to auto or xla.")
    return backend, problem and f"{backend} {problem}"


def _obstacle(backend: str, device: Any, heads: Heads) -> str | None:
    """Why the backend cannot run these heads on this device, or None if it can."""
    platform, dtypes = BACKENDS[backend].platform, BACKENDS[backend].dtypes
    if device.platform not in (platform, "cpu"):
        return f"needs a {platform.upper()}, and the device is {device.device_kind}"
    if device.platform == "gpu" and nvidia_generation(device) < AMPERE:
        return f"needs an NVIDIA GPU from Ampere on, and the device is {device.device_kind}"
    if heads.size > LARGEST_HEAD:
        return f"takes head sizes up to {LARGEST_HEAD}, and the model has heads of {heads.size}"
    if (dtype := jnp.dtype(heads.dtype).name) not in dtypes:
        return f"takes {' and '.join(dtypes)}, and model.dtype is {dtype}"
    return None
