"""From `model.attention` to a kernel that is known to work on the device."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxft import terminal
from jaxft.attention.check import Heads, find_fault
from jaxft.attention.dispatch import Kernel, xla_kernel
from jaxft.attention.flash import LARGEST_HEAD
from jaxft.errors import UserError, first_line
from jaxft.precision import AMPERE, nvidia_generation


def planned_kernel(name: str, device: Any, heads: Heads) -> Kernel:
    """What `choose_kernel` gives if the check passes, for a device that is only compiled for."""
    return _unchecked(name, device, heads)[1]


def _unchecked(name: str, device: Any, heads: Heads) -> tuple[str, Kernel]:
    backend, problem = _backend(name, device, heads)
    if problem:
        terminal.say(f"Attention: xla, since {problem}.")
    elif backend != "xla":
        try:
            return backend, pallas_kernel(backend, device, heads)
        except Exception as error:  # A jax that has moved a name raises more than ImportError.
            _give_up(name, f"{backend} cannot be imported with jax {jax.__version__} ({first_line(error)}).")
    return "xla", xla_kernel(device.platform)


def _give_up(name: str, failure: str) -> None:
    if name != "auto":
        raise UserError(f"model.attention={failure} Set model.attention to auto or xla.")
    terminal.warn(f"Attention: {failure} Using xla instead, which gives the same results more slowly.")


def choose_kernel(name: str, device: Any, heads: Heads) -> Kernel:
    """`auto` falls back to xla and says why. A named backend raises instead."""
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
    if name == "auto" and device.platform not in ("gpu", "tpu"):
        return "xla", f"the device is a {device.platform.upper()}"
    backend = f"pallas_{device.platform}" if name == "auto" else name
    problem = None if backend == "xla" else _obstacle(backend, device, heads)
    if problem and name != "auto":
        raise UserError(f"model.attention={name} {problem}. Set model.attention to auto or xla.")
    return backend, problem and f"{backend} {problem}"


def _obstacle(backend: str, device: Any, heads: Heads) -> str | None:
    """Why the backend does not apply, if it does not."""
    platform = backend.removeprefix("pallas_")
    if device.platform not in (platform, "cpu"):
        return f"needs a {platform.upper()}, and the device is {device.device_kind}"
    if device.platform == "gpu" and nvidia_generation(device) < AMPERE:
        return f"needs an NVIDIA GPU from Ampere on, and the device is {device.device_kind}"
    if heads.size > LARGEST_HEAD:
        return f"takes head sizes up to {LARGEST_HEAD}, and the model's is {heads.size}"
    if platform == "tpu" and jnp.dtype(heads.dtype) == jnp.float16:
        return "takes bfloat16 and float32, and model.dtype is float16"
    return None


def pallas_kernel(backend: str, device: Any, heads: Heads) -> Kernel:
    interpret = device.platform == "cpu"
    # Imported late, so that a jax without one of the backends still runs the others.
    if backend == "pallas_tpu":
        from jaxft.attention.pallas_tpu import TpuKernel

        return TpuKernel(interpret=interpret)
    from jaxft.attention.pallas_gpu import gpu_kernel

    return gpu_kernel(heads.size, heads.dtype, nvidia_generation(device), interpret)
