"""Where derived data is kept, and what it is keyed by."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from jaxft.errors import UserError


def cache_folder(name: str) -> Path:
    """A folder under `JAXFT_CACHE`. Anything in it can be deleted and will be rebuilt."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxft"
    folder = Path(os.environ.get("JAXFT_CACHE") or default) / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create the cache folder {folder}: {error.strerror}. Set JAXFT_CACHE to a writable one."
        ) from error
    return folder


def digest(value: Any) -> str:
    """A stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def file_stamp(path: Path) -> tuple[str, int, int, int]:
    """A file's path, size and times: a key that changes when the file does, without reading it."""
    status = path.stat()
    return os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
