"""Reads users' text files, however their editor or spreadsheet saved them."""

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
from jaxft.readers.encodings import Decoding

Record = tuple[str, Any]
"""A record's place in its file, for messages, and its value."""

BLOCK = 2**20
_GUESSING = Decoding()


@contextlib.contextmanager
def _open_text(path: Path, decoding: Decoding, newline: str | None = None) -> Iterator[TextIO]:
    try:
        encoding, errors = decoding.of(path)
        with path.open(encoding=encoding, errors=errors, newline=newline) as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise UserError(f"{path} starts as {encoding} but is damaged. Save it again as UTF-8.") from error


def read_text(path: Path, decoding: Decoding = _GUESSING) -> str:
    with _open_text(path, decoding, newline="") as file:
        return file.read().lstrip("\ufeff")


def read_lines(path: Path, longest: int, decoding: Decoding = _GUESSING) -> Iterator[str]:
    """Streams what `read_text` gives, with every line ending as \\n. A longer line comes in parts."""
    with _open_text(path, decoding) as file:
        number, is_start = 1, True
        while line := file.readline(longest):
            if "\0" in line:
                raise UserError(
                    f"{path}, line {number} holds NUL bytes, so it is not text. Remove them, unpack the "
                    "file, or save it as UTF-8."
                )
            line, is_start = line.lstrip("\ufeff") if is_start else line, line.endswith("\n")
            number += is_start
            if line:
                yield line


def read_whole(path: Path) -> str:
    """What `read_lines` gives, as one text."""
    return "".join(read_lines(path, -1))


class Window:
    """A stretch of what `read_lines` gives, for formats whose records can span lines."""

    def __init__(self, path: Path, decoding: Decoding, longest: int) -> None:
        """No more than `longest` characters are read of a record, with all its quotes and escapes."""
        self.path, self._lines, self._longest = path, read_lines(path, BLOCK, decoding), longest
        self.text, self.position, self.line, self.is_last = "", 0, 1, False
        self.extend()

    def advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.position, end)
        self.position = end

    def extend(self) -> bool:
        """Forgets all before `position`, and at least doubles the rest. False at the file's end."""
        if self.is_last:
            return False
        parts = [self.text[self.position :]]
        if (size := len(parts[0])) >= self._longest:
            raise too_long(f"{self.path}, line {self.line}", self._longest)
        wanted = min(size + max(size, BLOCK), self._longest)
        while size < wanted and not self.is_last:
            parts.append(next(self._lines, ""))
            size, self.is_last = size + len(parts[-1]), not parts[-1]
        self.text, self.position = "".join(parts), 0
        return True


def too_long(place: str, longest: int) -> UserError:
    return UserError(
        f"{place} starts a record that is longer than {longest:,} characters. Split or remove it, or "
        "close a quote that was left open."
    )


def read_json(path: Path, decoding: Decoding = _GUESSING) -> Any:
    try:
        return json.loads(read_text(path, decoding), strict=False)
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
