"""Token sequences on disk, memory-mapped, so that a corpus need not fit in memory."""

import bisect
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class TokenSequence(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray
    """Whether each token is a target. The first never is: nothing predicts it."""


def write_corpus(folder: Path, sequences: Iterable[TokenSequence]) -> str:
    """Returns a digest of the contents."""
    lengths, digest = [0], hashlib.sha256()
    with (folder / "ids.bin").open("wb") as ids, (folder / "trained.bin").open("wb") as trained:
        for sequence in sequences:
            lengths.append(len(sequence.ids))
            for file, array in ((ids, sequence.ids.astype("<i4")), (trained, sequence.trained.astype(bool))):
                file.write(array.tobytes())
                digest.update(array.tobytes())
    np.save(folder / "offsets.npy", np.cumsum(lengths))
    return digest.hexdigest()[:32]


class Selection(Sequence[TokenSequence]):
    def __init__(self, sequences: Sequence[TokenSequence], indices: Sequence[int]) -> None:
        self.sequences, self.indices = sequences, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.sequences[self.indices[index]]


class Corpus(Sequence[TokenSequence]):
    """The sequences of one or more folders, one after another."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._parts = []
        for folder in folders:
            offsets = np.load(folder / "offsets.npy")
            if offsets[-1]:
                ids, trained = (
                    np.asarray(np.memmap(folder / name, dtype, mode="r"))
                    for name, dtype in (("ids.bin", "<i4"), ("trained.bin", "?"))
                )
                self._parts.append((offsets, ids, trained))
        self._starts = [0, *itertools.accumulate(len(part[0]) - 1 for part in self._parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        part = bisect.bisect_right(self._starts, index) - 1
        offsets, ids, trained = self._parts[part]
        index -= self._starts[part]
        span = slice(offsets[index], offsets[index + 1])
        return TokenSequence(ids[span], trained[span])
