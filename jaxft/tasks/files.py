"""Reads users' text files, however their editor or spreadsheet saved them."""

import codecs
import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxft.errors import UserError

Record = tuple[str, Any]
"""Its place, for messages, and its value."""

# UTF-32's marks come first because its little-endian one starts with UTF-16's.
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_STRAY_BYTES_AS_CP1252 = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)
}


def decode(data: bytes) -> str:
    """UTF-8, with any byte that is not valid there read as cp1252: real files mix the two."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode(errors="surrogateescape").translate(_STRAY_BYTES_AS_CP1252)


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _WIDE_MARKS.items():
        if data.startswith(mark):
            return encoding
    if data[1:4:2] == b"\0\0":
        return "utf-16-le"
    return "utf-16-be" if data[0:4:2] == b"\0\0" else None


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    encoding = _wide_encoding(data)
    try:
        return (data.decode(encoding) if encoding else decode(data)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} starts as {encoding} but is damaged. Save it again as UTF-8.") from error


def read_lines(path: Path, longest: int) -> Iterator[str]:
    """Streams what `read_text` gives, with every line ending as \\n. A longer line comes in parts."""
    try:
        with path.open("rb") as file:
            encoding = _wide_encoding(file.read(4))
        with path.open(
            encoding=encoding or "utf-8", errors="strict" if encoding else "surrogateescape"
        ) as file:
            number = 1
            while line := file.readline(longest):
                if "\0" in line:
                    raise UserError(
                        f"{path}, line {number} holds NUL bytes, so it is not text. Remove them, unpack the "
                        "file, or save it as UTF-8."
                    )
                number += line.endswith("\n")
                if (
                    line := line
                    if line.isascii()
                    else line.translate(_STRAY_BYTES_AS_CP1252).lstrip("\ufeff")
                ):
                    yield line
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise UserError(f"{path} starts as {encoding} but is damaged. Save it again as UTF-8.") from error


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
