"""Files that appear whole or not at all, on a disk or in a bucket."""

import contextlib
import glob
import importlib.util
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxft.cache import cache_folder
from jaxft.errors import UserError, disk_problem

Place = Any
"""A `Path`, or an `epath.Path` in a bucket: there a file appears whole, and nothing can be renamed."""

COMMIT_MARKER = "commit_success.txt"
"""Orbax writes it once a checkpoint is whole."""
_LAST = ("config.json", "adapter_config.json", COMMIT_MARKER)


def locate(name: str) -> Place:
    if "://" not in name:
        return Path(name).expanduser()
    if not name.startswith("gs://"):
        raise UserError(f"{name} is no folder and no gs:// path. Mount other storage as a folder.")
    if not importlib.util.find_spec("gcsfs"):
        raise UserError(f"{name} needs jaxft's `gcs` extra: pip install '.[gcs]'.")
    import fsspec.config
    from etils import epath

    # Other hosts write there too, so a remembered listing would be wrong.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("cache_timeout", 0)
    return epath.Path(name)


def is_bucket(place: Place) -> bool:
    return not isinstance(place, Path)


def is_within(place: Place, folder: Place) -> bool:
    return f"{place.resolve()}/".startswith(f"{folder.resolve()}/")


def new_folder(path: Place) -> Place:
    """Checks that writing a command's `--out` folder would replace nothing."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} is not empty. Name a new folder.")
    require_writable(path.resolve().parent, str(path))
    return path.resolve()


def require_writable(folder: Place, setting: str) -> None:
    """So that a command fails before its work and not after. The folder need not exist yet."""
    if is_bucket(folder):
        return
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.exists(each))
    if not nearest.is_dir():
        raise UserError(f"{setting} cannot be written: {nearest} is a file. Name a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(
            f"{setting} cannot be written: {nearest} is read-only. Make it writable, or name another folder."
        )


@contextlib.contextmanager
def writing(place: Place) -> Iterator[None]:
    """Turns a full or read-only disk into a message that names `place`."""
    try:
        yield
    except Exception as error:
        files = [str(name) for key in ("filename", "filename2") if (name := getattr(error, key, None))]
        elsewhere = files and not any(is_within(Path(name), place.parent) for name in files)
        if isinstance(error, UserError) or elsewhere or not (problem := disk_problem(error)):
            raise
        raise UserError(
            f"Cannot write {place}: {problem}. Then run the same command: what was saved before is whole."
        ) from error


def _sibling(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_text(path: Place, text: str) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_bucket(path):
            path.write_bytes(text.encode())
            return
        partial = _sibling(path)
        try:
            partial.write_text(text, encoding="utf-8")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Place, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Place) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error


def remove(place: Place) -> None:
    if not place.is_dir() or (not is_bucket(place) and place.is_symlink()):
        place.unlink(missing_ok=True)
    elif is_bucket(place):
        place.rmtree()
    else:
        shutil.rmtree(place)


def copy(source: Place, target: Place) -> None:
    """A file or a folder. What says that a folder is whole, its config or commit marker, goes last."""
    if source.is_dir():
        for child in sorted(source.iterdir(), key=lambda child: child.name in _LAST):
            copy(child, target / child.name)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 2**24)


@contextlib.contextmanager
def local_folder(place: Place) -> Iterator[Path]:
    """For code that writes ordinary files. What it wrote is added to `place`."""
    if not is_bucket(place):
        yield place
        return
    with tempfile.TemporaryDirectory(dir=cache_folder("uploads")) as folder:
        yield Path(folder)
        copy(Path(folder), place)


@contextlib.contextmanager
def staged_folder(path: Place, *, replace: bool = True) -> Iterator[Path]:
    """Yields a temporary folder that becomes `path` if the block succeeds.

    With `replace=False` a folder that appeared meanwhile stays: another process filled the same cache entry.
    """
    if is_bucket(path):
        with local_folder(path) as folder:
            yield folder
            for name in _LAST:
                remove(path / name)
            remove(path)
        return
    with writing(path):
        for abandoned in list(path.parent.glob(f".{glob.escape(path.name)}.*.partial")) if replace else ():
            remove(abandoned)
        staging = _sibling(path)
        staging.mkdir(parents=True)
        try:
            yield staging
            _rename_over(staging, path, replace)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _rename_over(staging: Path, path: Path, replace: bool) -> None:
    old = _sibling(path)
    if replace and path.exists():
        path.rename(old)
    try:
        staging.rename(path)
    except OSError:
        if old.exists():
            old.rename(path)
        if replace or not path.is_dir():
            raise
    shutil.rmtree(old, ignore_errors=True)
