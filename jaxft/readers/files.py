"""Reads users' text files, however their editor or spreadsheet saved them."""

import codecs
import contextlib
import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from jaxft.errors import UserError

Record = tuple[str, Any]
"""A record's place in its file, for messages, and its value."""

_CP1252 = "jaxft_cp1252"


def _as_cp1252(error: Any) -> tuple[str, int]:
    """Reads the bytes that are not valid UTF-8 as cp1252: real files mix the two."""
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_CP1252, _as_cp1252)


def decode(data: bytes) -> str:
    return data.decode(errors=_CP1252)


@contextlib.contextmanager
def _open_text(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        errors = _CP1252 if "8" in encoding else "strict"
        with path.open(encoding=encoding, errors=errors, newline=newline) as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise UserError(f"{path} starts as {encoding} but is damaged. Save it again as UTF-8.") from error


def read_text(path: Path) -> str:
    with _open_text(path, newline="") as file:
        return file.read().lstrip("\ufeff")


def read_lines(path: Path, longest: int) -> Iterator[str]:
    """Streams what `read_text` gives, with every line ending as \\n. A longer line comes in parts."""
    with _open_text(path) as file:
        number = 1
        while line := file.readline(longest):
            if "\0" in line:
                raise UserError(
                    f"{path}, line {number} holds NUL bytes, so it is not text. Remove them, unpack the "
                    "file, or save it as UTF-8."
                )
            number += line.endswith("\n")
            if line := line.lstrip("\ufeff"):
                yield line


def read_whole(path: Path) -> str:
    """What `read_lines` gives, as one text."""
    return "".join(read_lines(path, -1))


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path), strict=False)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Mend it or get a fresh copy.") from error


@functools.lru_cache(1024)
def snake_case(name: str) -> str:
    """One spelling for a column's name: "DB Id", "dbId" and " db-id " are all db_id."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", unicodedata.normalize("NFKC", name))
    return re.sub(r"[\W_]+", "_", words.casefold()).strip("_")


def value_text(value: Any) -> str:
    """A text, number, truth value or date as text. Null is empty, as is NaN, which pandas writes for it."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    # A lone surrogate is valid JSON, but no tokenizer takes it.
    return text.encode(errors="replace").decode()
