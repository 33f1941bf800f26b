"""Safetensors files, single or sharded: read and written a block of rows at a time."""

import dataclasses
import hashlib
import json
import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors

from jaxft.errors import UserError
from jaxft.hf import hub
from jaxft.system import storage

_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16, "F64": np.float64}
FORMATS = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}
SHARD_BYTES = 5_000_000_000
BLOCK_SIZE = 2**23
"""How many numbers of a tensor the host works on at once."""
PIECES_IN_A_BLOCK = 8
"""A piece is what one thread reads at once."""
_SAMPLED_ROWS = 16
Box = tuple[range, ...]
"""A part of a tensor: its indices along every axis."""
Change = Callable[[Any, np.ndarray], np.ndarray]
"""Takes the index of some rows of a tensor and the base's float32 values. Returns their trained values."""


def row_blocks(shape: Sequence[int]) -> list[slice]:
    if not shape:  # A single number, which any index reads whole.
        return [slice(0, 1)]
    rows = max(BLOCK_SIZE // max(math.prod(shape[1:]), 1), 1)
    return [slice(start, min(start + rows, shape[0])) for start in range(0, shape[0], rows)]


def piece_size() -> int:
    return BLOCK_SIZE // PIECES_IN_A_BLOCK


def box_of(index: Sequence[slice], shape: Sequence[int]) -> Box:
    """The part that `index` picks. As in NumPy, it may leave out the last axes."""
    parts = [*index, *[slice(None)] * len(shape)]
    return tuple(range(size)[part] for size, part in zip(shape, parts, strict=False))


def index_of(box: Sequence[range]) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


def _cut(box: Box, shape: Sequence[int], size: int) -> Iterator[Box]:
    first, rest = box[0], box[1:]
    entry = math.prod(shape[1:])
    if entry > size and len(shape) > 2:
        for start in first:
            yield from ((range(start, start + 1), *part) for part in _cut(rest, shape[1:], size))
        return
    step = max(size // max(entry, 1), 1)
    if len(shape) == 2:
        step += step % 2  # NF4 keeps two rows in a byte.
    for start in range(0, len(first), step):
        yield first[start : start + step], *rest


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor of a checkpoint, whose values are read only on demand. Several threads may read at once."""

    file: Path
    name: str
    shape: tuple[int, ...]
    format: str

    @property
    def dtype(self) -> np.dtype:
        if self.format not in _DTYPES:
            raise UserError(
                f"{self.file}: {self.name} is {self.format}. "
                "Of quantised weights, only NF4, MXFP4 and FP8 load, with their quantization_config."
            )
        return np.dtype(_DTYPES[self.format])

    def read(self, index: Sequence[slice] = ()) -> np.ndarray:
        raise NotImplementedError

    def cut(self, box: Box, size: int) -> Iterator[Box]:
        """Splits `box` into parts that each lie within about `size` stored numbers."""
        return _cut(box, self.shape, size)

    def rows(self, indices: Iterable[int]) -> np.ndarray:
        """A few rows, in float32."""
        return np.concatenate([self.read([slice(index, index + 1)]) for index in indices]).astype(np.float32)

    def blocks(self) -> Iterator[np.ndarray]:
        return (self.read([rows]) for rows in row_blocks(self.shape))


class _OpenFile:
    """A file that stays open for as long as any of its tensors is in use."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        """A copy opens the file itself. The descriptor's number may come to mean another file."""
        return _OpenFile, (self._path,)

    def fill(self, array: np.ndarray, offset: int) -> np.ndarray:
        left = array.reshape(-1).view(np.uint8)
        while left.size:
            count = os.preadv(self._descriptor, [left.data], offset)
            if not count:
                raise UserError(f"{self._path} was truncated while it was in use. Fetch it again.")
            left = left[count:]
            offset += count
        return array


@dataclasses.dataclass(frozen=True)
class InFile(Stored):
    """A tensor as its file holds it.

    It is read without the safetensors library, which maps the whole file. The pages that had been read would
    count as this process's memory until the file was closed.
    """

    opened: _OpenFile
    offset: int

    def read(self, index: Sequence[slice] = ()) -> np.ndarray:
        box = box_of(index, self.shape)
        values = np.empty([*map(len, box)], np.uint8 if self.format == "U8" else self.dtype)
        if not box:
            return self.opened.fill(values, self.offset)
        self._fill(values, box, self.shape, self.offset)
        return values

    def _fill(self, values: np.ndarray, box: Box, shape: tuple[int, ...], offset: int) -> None:
        """Reads a part of the array of this `shape` that starts at `offset`."""
        first, rest = box[0], box[1:]
        entry = math.prod(shape[1:])
        if values.shape[1:] == shape[1:]:
            self.opened.fill(values, offset + first.start * entry * values.itemsize)
        elif entry > piece_size():
            for row, own in zip(first, values, strict=True):
                self._fill(own, rest, shape[1:], offset + row * entry * values.itemsize)
        else:  # Whole rows, since a system call for each part of one would cost more.
            step = piece_size() // entry
            for done in range(0, len(first), step):
                rows = np.empty((len(first[done : done + step]), *shape[1:]), values.dtype)
                self.opened.fill(rows, offset + first[done] * entry * values.itemsize)
                values[done : done + step] = rows[:, *index_of(rest)]


@dataclasses.dataclass(frozen=True)
class Pending:
    """A tensor to be written, whose blocks of rows are made only then."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: Iterable[np.ndarray]

    @classmethod
    def of(cls, name: str, array: np.ndarray) -> "Pending":
        return cls(name, array.shape, array.dtype, [array])

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def list_file(path: Path) -> dict[str, Stored]:
    try:
        with safetensors.safe_open(path, "numpy") as file:  # It checks the header against the file's size.
            names = file.keys()
        opened = _OpenFile(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is missing, truncated or damaged ({error}). Fetch it again.") from error
    length = opened.fill(np.empty(1, "<u8"), 0).item()
    header = json.loads(opened.fill(np.empty(length, np.uint8), 8).tobytes())

    def tensor(name: str) -> InFile:
        entry = header[name]
        offset = 8 + length + entry["data_offsets"][0]
        return InFile(path, name, tuple(entry["shape"]), entry["dtype"], opened, offset)

    return {name: tensor(name) for name in names}


def list_folder(folder: Path) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for file in hub.weight_files(folder):
        for name, stored in list_file(folder / file).items():
            if tensors.setdefault(name, stored) is not stored:
                raise UserError(f"{folder}: {name} is in both {tensors[name].file.name} and {file}.")
    return tensors


def fingerprint(tensors: dict[str, Stored]) -> str:
    """Tells one model's weights from another's by a row of each tensor, however they are sharded."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        if tensors[name].format in _DTYPES and tensors[name].shape:
            first = [slice(0, 1)] * max(len(tensors[name].shape) - 1, 1)
            digest.update(name.encode() + tensors[name].read(first).tobytes())
    return digest.hexdigest()[:32]


def usual_size(tensors: dict[str, Stored]) -> float:
    """The median of the matrices' root mean squares, by a few rows of each. 0 if there is none.

    It passes over what is no usable matrix, for the checks of a checkpoint to name.
    """
    matrices = (each for each in tensors.values() if len(each.shape) == 2 and each.format in _DTYPES)
    samples = (each.read([slice(0, _SAMPLED_ROWS)]).astype(np.float64) for each in matrices)
    sizes = [np.sqrt(np.mean(np.square(each))) for each in samples if each.size and np.isfinite(each).all()]
    return float(np.median(sizes or [0]))


def require_finite(name: str, array: np.ndarray) -> None:
    if not np.isfinite(array).all():
        raise UserError(f"{name} is not finite in {array.dtype}. Export with --dtype float32.")


def write_file(path: Path, tensors: Sequence[Pending]) -> None:
    """Writes a safetensors file, a block of rows at a time.

    The safetensors library writes only what is whole in memory, so it is used only to read this back.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize):  # So that each is aligned.
        if tensor.dtype not in FORMATS:
            raise UserError(f"{tensor.name} is {tensor.dtype}. Quantised weights are not supported.")
        span = [end, end := end + tensor.size]
        header[tensor.name] = {"dtype": FORMATS[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            file.seek(8 + len(text) + header[tensor.name]["data_offsets"][0])
            for block in tensor.blocks:
                file.write(block.tobytes())


def split_files(tensors: Iterable[Pending], shard_bytes: int) -> Any:
    """Which tensor goes into which file, named as transformers expects."""
    return huggingface_hub.split_state_dict_into_shards_factory(
        {tensor.name: tensor for tensor in tensors},
        get_storage_size=lambda tensor: tensor.size,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )


def write_folder(folder: Path, tensors: Iterable[Pending], shard_bytes: int = SHARD_BYTES) -> None:
    named = {tensor.name: tensor for tensor in tensors}
    split = split_files(named.values(), shard_bytes)
    for file, names in split.filename_to_tensors.items():
        write_file(folder / file, [named[name] for name in names])
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        storage.write_json(folder / hub.INDEX, index)
