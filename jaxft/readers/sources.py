"""Where records come from: a file, a folder or a `datasets` name."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxft.errors import UserError, first_line
from jaxft.readers import files, tables
from jaxft.readers.encodings import Decoding
from jaxft.system import cache

_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev", "eval"},
    "test": {"test"},
}
_SPREADSHEETS = (".xlsx", ".xls", ".ods")


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    fingerprint: Any
    text_files: tuple[Path, ...] = ()
    """Plain text files, each of which is one document."""
    records: Callable[[], Iterator[files.Record]] = lambda: iter(())
    notes: Counter[str] = dataclasses.field(default_factory=Counter)
    """What reading its records has had to assume."""


@dataclasses.dataclass(frozen=True)
class Reader:
    """Opens the sources of one task, and knows which files and columns that task can read."""

    suffixes: Sequence[str]
    headings: Collection[str]
    """The columns that the task knows, in snake case."""
    subset: str
    held_out: str
    """The task's `validation_path`, which is no part of a folder that holds it."""
    encoding: str = ""

    def open(self, key: str, name: str, split: str | None) -> Source | None:
        """Opens one split of the source `name`, which the config key `key` gave.

        A single file has only "train". `split=None` takes whatever the source holds for validation, as
        `validation_path` needs.
        """
        path, setting = Path(name).expanduser(), f"{key}={name}"
        if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
            return _dataset(key, name, split, lambda datasets: datasets.load_from_disk(str(path)))
        if not path.exists():
            is_file_name = path.suffix.lower() in (".txt", *tables.SUFFIXES, *_SPREADSHEETS)
            if is_file_name or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
                raise UserError(f"{setting} does not exist. Give a file, a folder or a `datasets` name.")
            subset = self.subset or None
            return _dataset(key, name, split, lambda datasets: datasets.load_dataset(name, subset))
        chosen = _choose(setting, self._files(setting, path), split)
        if chosen is None:
            return None
        stamps = [cache.file_stamp(file) for file in chosen]
        if chosen[0].suffix.lower() == ".txt":
            return Source(name, stamps, text_files=tuple(chosen))

        notes = Counter[str]()
        decoding = Decoding(self.encoding, notes)

        def records() -> Iterator[files.Record]:
            return (each for file in chosen for each in tables.stream_records(file, self.headings, decoding))

        return Source(name, stamps, records=records, notes=notes)

    def _files(self, setting: str, path: Path) -> dict[str, list[Path]]:
        """The readable files by split, so that a folder's validation and test files are not trained on."""
        found = [path]
        if path.is_dir():
            found = sorted(file for file in path.iterdir() if file.is_file() and file.name[0] != ".")
            if self.held_out:
                held_out = Path(self.held_out).expanduser().resolve()
                found = [file for file in found if file.resolve() != held_out]
        readable = [file for file in found if file.suffix.lower() in self.suffixes]
        if len({file.suffix.lower() for file in readable}) != 1:
            raise UserError(
                f"{setting} must be a file, or a folder of files, of one kind: {', '.join(self.suffixes)}."
            )
        named = {file: _split_in_name(file) for file in readable}
        # Text files are often named by their titles, which may hold such words by chance.
        has_titles = readable[0].suffix.lower() == ".txt" and None in named.values()
        if has_titles or not {"train", None} & {*named.values()}:
            return {"train": readable}
        splits: dict[str, list[Path]] = {}
        for file, split in named.items():
            splits.setdefault(split or "train", []).append(file)
        return splits


def _split_in_name(file: Path) -> str | None:
    words = files.snake_case(file.stem).split("_")
    return next((split for split, known in _SPLIT_WORDS.items() if known.intersection(words)), None)


def _choose(setting: str, splits: Mapping[str, Any], split: str | None) -> Any:
    wanted = [split] if split else ["validation", *(splits if len(splits) == 1 else ())]
    chosen = next((splits[each] for each in wanted if each in splits), None)
    if chosen is None and split in ("train", None):
        raise UserError(f"{setting} has no {wanted[0]} split, only: {', '.join(splits)}.")
    return chosen


def _dataset(key: str, name: str, split: str | None, load: Callable[[Any], Any]) -> Source | None:
    import datasets

    try:
        data = load(datasets)
    except Exception as error:  # `datasets` passes on the errors of many libraries.
        cause = first_line(error)
        raise UserError(f"{key}={name} is no local file, and `datasets` cannot load it: {cause}") from error
    chosen = _choose(f"{key}={name}", data if isinstance(data, Mapping) else {"train": data}, split)
    if chosen is None:
        return None
    stamps = [cache.file_stamp(Path(file["filename"])) for file in chosen.cache_files]
    records = functools.partial(tables.arrow_records, name, chosen.with_format(None))
    return Source(name, [chosen._fingerprint, stamps], records=records)
