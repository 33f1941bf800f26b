"""A split's conversations in its cache entry, so that a warm start reads no record and holds none."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxft.tasks import Example

FILE = "examples.jsonl"
_FEW = 10_000


def to_line(example: Example) -> bytes:
    return json.dumps([example.messages, example.info, example.tools, example.rejected]).encode() + b"\n"


def _from_line(line: bytes) -> Example:
    messages, info, tools, rejected = json.loads(line)
    return Example(messages, info, tools or (), rejected or ())


def read_examples(folder: Path) -> Sequence[Example]:
    examples = _Stored(folder / FILE)
    return list(examples) if len(examples) <= _FEW else examples


class _Stored(Sequence[Example]):
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            sizes = np.fromiter(map(len, file), np.int64)
        self._path, self._starts = path, np.cumsum(sizes) - sizes

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Example]:
        with self._path.open("rb") as file:
            yield from map(_from_line, file)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        with self._path.open("rb") as file:
            file.seek(self._starts[index])
            return _from_line(file.readline())
