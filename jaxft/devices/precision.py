"""What `model.dtype=auto` means on each device."""

from collections.abc import Container
from typing import Any

import jax.numpy as jnp

AMPERE = 8
"""The first generation of NVIDIA GPUs that computes in bfloat16."""
HOPPER = 9


def nvidia_generation(device: Any) -> int:
    """The major compute capability, or 0. An AMD GPU reports a name such as gfx942 instead."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdecimal() else 0


def choose_dtype(name: str, device: Any, unsafe: Container[str]) -> Any:
    """The type to compute in. `auto` is a 16-bit one, fast here and not `unsafe`, or failing that float32."""
    if name != "auto":
        return jnp.dtype(name)
    fast = {"tpu": ["bfloat16"], "gpu": ["bfloat16", "float16"]}.get(device.platform, [])
    if 0 < nvidia_generation(device) < AMPERE:
        fast = ["float16"]
    return jnp.dtype(next((each for each in fast if each not in unsafe), "float32"))
