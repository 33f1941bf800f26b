"""Token sequences on disk, so that a corpus need not fit in memory."""

import array
import bisect
import hashlib
import itertools
import os
import weakref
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
    offsets, digest = array.array("q", [0]), hashlib.sha256()
    with (folder / "ids.bin").open("wb") as ids, (folder / "trained.bin").open("wb") as trained:
        for sequence in sequences:
            offsets.append(offsets[-1] + len(sequence.ids))
            for file, values in ((ids, sequence.ids.astype("<i4")), (trained, sequence.trained.astype(bool))):
                file.write(values.tobytes())
                digest.update(values.tobytes())
    np.save(folder / "offsets.npy", np.frombuffer(offsets, np.int64))
    return digest.hexdigest()[:32]


class Selection(Sequence[Any]):
    def __init__(self, sequences: Sequence[Any], indices: Sequence[int]) -> None:
        self.sequences, self.indices = sequences, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self.indices[index]
        return Selection(self.sequences, chosen) if isinstance(index, slice) else self.sequences[chosen]


class Corpus(Sequence[TokenSequence]):
    """The sequences of one or more folders, one after another. It is read, since mapped pages would stay."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders, self._parts = list(folders), list[tuple[Any, ...]]()
        for folder in folders:
            offsets = np.asarray(np.load(folder / "offsets.npy", mmap_mode="r"))
            if offsets[-1]:
                files = [os.open(folder / name, os.O_RDONLY) for name in ("ids.bin", "trained.bin")]
                self._parts.append((offsets, *files))
                for file in files:
                    weakref.finalize(self, os.close, file)
        self._starts = [0, *itertools.accumulate(len(part[0]) - 1 for part in self._parts)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self._folders,)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        index = range(self._starts[-1])[index]
        part = bisect.bisect_right(self._starts, index) - 1
        (offsets, ids, trained), index = self._parts[part], index - self._starts[part]
        start, end = offsets[index : index + 2].tolist()
        return TokenSequence(
            np.frombuffer(os.pread(ids, 4 * (end - start), 4 * start), "<i4"),
            np.frombuffer(os.pread(trained, end - start, start), bool),
        )
