"""What both sides are given, and how each reports. Imports neither JAX nor PyTorch."""

import dataclasses
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxft.data.corpus import Corpus

LEARNING_RATE = 2e-4


@dataclasses.dataclass(frozen=True)
class Work:
    folder: str
    """Holds the corpora `examples` and `sample`, and the adapter that both sides start from."""
    keys: dict[str, str]
    """jaxft's config."""
    steps: list[list[int]]
    """The examples of each timed step. For evaluation they are prompts."""
    numbers: list[int]
    """Which steps of the epoch those are."""
    stop_tokens: list[int]
    """Empty for training."""
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What jaxft's check found, and the peer must match: the precision, the device and the LoRA."""
    peer_steps: list[list[int]] = dataclasses.field(default_factory=list)
    """Those of each step's examples that the peer is timed on."""

    def corpus(self, name: str) -> Corpus:
        return Corpus([Path(self.folder, name)])

    @property
    def adapter(self) -> Path:
        return Path(self.folder, "adapter.safetensors")


def serve(actions: dict[str, Callable[..., dict[str, Any]]]) -> None:
    """A side's `main`: `python -m benchmarking.SIDE REQUEST_FILE`, which the answer then replaces."""
    path = Path(sys.argv[1])
    request = json.loads(path.read_text())
    path.write_text(json.dumps(actions[request["action"]](Work(**request["work"]), *request["arguments"])))


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result


def product_rate(square: Callable[[int], Callable[[int], Any]], on_cpu: bool) -> float:
    """The best FLOP/s of `square(size)(repeats)`, which multiplies square matrices and waits."""
    size, repeats = (2048, 2) if on_cpu else (8192, 20)
    multiply = square(size)
    return 2 * size**3 * repeats / min(timed(multiply, repeats)[0] for _ in range(5))
