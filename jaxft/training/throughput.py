"""How fast a run trains, and how much memory it takes."""

import math
import re
import resource
import sys
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

from jaxft.data.batch import Batch
from jaxft.data.stream import StepData
from jaxft.devices import hosts
from jaxft.models.base import Model, is_expert

# Per chip, in 16 bits and without sparsity. A whole name must match: a MIG slice or an L40 is another chip.
_PEAK_TERAFLOPS = {
    "TPU v4": 275,
    "TPU v5e|TPU v5 lite": 197,
    "TPU v5p?": 459,
    "TPU v6e|TPU v6 lite": 918,
    r"NVIDIA A100[- ](SXM4-\d+GB|PCIE-\d+GB|\d+GB PCIe)": 312,
    r"NVIDIA H100 \d+GB HBM3|NVIDIA H200": 989,
    "NVIDIA H[12]00 NVL": 835,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA L4": 121,
}


class Throughput:
    """Rates over the steps that were added since the last reading."""

    def __init__(self, model: Model) -> None:
        self._model, mesh = model, model.runtime.mesh
        self._peak = mesh.size * peak_flops(mesh.devices.flat[0].device_kind, model.runtime.dtype)
        self._examples = self._tokens = self._flops = self._seconds = 0.0

    def add(self, data: StepData, seconds: float) -> None:
        self._examples += len(data.examples)
        self._tokens += data.tokens
        self._seconds += seconds
        if self._peak and data.whole_batch and hosts.is_first():  # Only the first host logs.
            self._flops += step_flops(self._model, data.whole_batch())

    def read(self) -> dict[str, float]:
        values = {
            "examples_per_second": self._examples / self._seconds,
            "tokens_per_second": self._tokens / self._seconds,
            "peak_memory_bytes": peak_memory(self._model.runtime.mesh.local_devices),
        }
        if self._flops:
            values["model_flops_utilisation"] = 100 * self._flops / self._seconds / self._peak
        self._examples = self._tokens = self._flops = self._seconds = 0.0
        return values


def peak_flops(device_kind: str, dtype: Any) -> float:
    """A chip's peak FLOP/s, or 0 if unknown. In float32 a step mixes precisions, so no one peak applies."""
    dtypes = ("bfloat16",) if device_kind.startswith("TPU") else ("bfloat16", "float16")
    if jnp.dtype(dtype).name not in dtypes:
        return 0.0
    return 1e12 * next((peak for name, peak in _PEAK_TERAFLOPS.items() if re.fullmatch(name, device_kind)), 0)


def peak_memory(devices: Iterable[Any]) -> int:
    """Bytes on the fullest device. A CPU keeps no count, so there it is the process's resident size."""
    on_device = max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in devices)
    unit = 1 if sys.platform == "darwin" else 1024
    return on_device or unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def step_flops(model: Model, batch: Batch) -> float:
    """The arithmetic that a step on all hosts' rows needs, without what is padding or computed twice.

    A matrix costs 2 for each number and token forward, 2 backward, and 2 more if it trains. Attention costs
    4 x head size for each visible pair and head forward, and twice that backward.
    """
    spec, work, trainable = model.spec, model.count_work(batch), model.abstract_trainable()
    total = 12.0 * work.attention_pairs * spec.heads * spec.head_size + 6 * work.state_products
    for path, parameter in model.parameters().items():
        if parameter.is_layer_matrix:
            experts = spec.stacks[path.partition(".")[0]].spec.experts if is_expert(path) else None
            used = math.prod(parameter.shape) * (experts.active / experts.count if experts else 1)
            total += used * work.tokens(path) * (6 if path in trainable else 4)
    head = spec.vocabulary * spec.width * (6 if model.stored_at("head.weight") in trainable else 4)
    return total + head * int((batch.target_weight > 0).sum())
