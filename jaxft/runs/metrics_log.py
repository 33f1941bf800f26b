"""A run's `metrics.jsonl`."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxft.devices import hosts
from jaxft.system import storage

Line = Mapping[str, Any]

# A bucket cannot append, so there the whole file is written again each time.
_SECONDS_BETWEEN_UPLOADS = 30


class MetricsLog:
    def __init__(self, path: storage.Place) -> None:
        self.path = path
        self.on_write: Callable[[Sequence[Line]], None] = lambda lines: None
        self._waiting: list[Line] = []
        self._flushed = time.monotonic()

    def add(self, line: Line) -> None:
        if hosts.is_first():
            self._waiting.append(strict(line))
            waited = time.monotonic() - self._flushed
            if not storage.is_bucket(self.path) or waited > _SECONDS_BETWEEN_UPLOADS:
                self.flush()

    def flush(self) -> None:
        if self._waiting:
            append(self.path, _to_jsonl(self._waiting).encode())
            self.on_write(self._waiting)
        self._waiting, self._flushed = [], time.monotonic()

    def lines(self) -> list[Line]:
        return read_lines(self.path)

    def keep_until(self, step: int, *, is_scored: bool) -> None:
        """Drops the lines of work that is about to be repeated, and a line that a kill cut short."""
        kept = [
            line
            for line in self.lines()
            if line["step"] < step or (line["step"] == step and (is_scored or "train/loss" in line))
        ]
        storage.write_text(self.path, _to_jsonl(kept))


def append(path: storage.Place, data: bytes) -> None:
    if storage.is_bucket(path):
        path.write_bytes(_read_or_empty(path) + data)
    else:
        with storage.writing(path), path.open("ab") as file:
            file.write(data)


def read_lines(path: storage.Place) -> list[Line]:
    """The whole lines of a JSONL file; none if it is absent."""
    lines = []
    for text in _read_or_empty(path).splitlines():
        with contextlib.suppress(ValueError):
            lines.append(json.loads(text))
    return lines


def measures(line: Line) -> dict[str, float]:
    """A line's metrics, whose names have a slash, with NaN for null."""
    return {name: math.nan if value is None else value for name, value in line.items() if "/" in name}


def strict(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with None for NaN and infinity, which JSON cannot hold."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}


def _read_or_empty(path: storage.Place) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _to_jsonl(lines: Sequence[Line]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)
