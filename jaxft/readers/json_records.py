"""Reads records from JSON and JSON Lines. What a file holds decides, since their suffixes get mixed up."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from jaxft.errors import UserError
from jaxft.readers import files
from jaxft.readers.encodings import Decoding

_LONGEST_RECORD = 2**28  # Escapes can make a character 12 times as long.
# What a decoded value costs, however short its text. Lists count for more: they slow Python's collector.
_MOST_BYTES, _BYTES = 2**29, {"[": 400, "{": 400, ".": 400, "e": 400, "E": 400, ",": 30}
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_BETWEEN_VALUES = re.compile(r"[\s,]*")


class _WrittenNumber(float):
    """A float that prints as it was written, so that the answer 1.50 does not become 1.5."""

    text: str

    def __str__(self) -> str:
        return self.text


def _number(text: str) -> float:
    number = _WrittenNumber(text)
    number.text = text
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        seen: set[str] = set()
        for name, _ in pairs:
            if name in seen:
                raise ValueError(f"the key {name} appears twice")
            seen.add(name)
    return values


DECODER = json.JSONDecoder(strict=False, parse_float=_number, object_pairs_hook=_object)


def read_json_records(path: Path, headings: Collection[str], decoding: Decoding) -> Iterator[files.Record]:
    """Streams a file's records: one on each line, one after another, in a list, or in an object's list."""
    lines = files.read_lines(path, files.BLOCK, decoding)
    first = next((line for line in lines if line.strip()), "")
    is_lines = first.lstrip().startswith("{") and first.rstrip().endswith("}") and len(first) < files.BLOCK
    records = _read_by_line(path, decoding) if is_lines else _Values(path, headings, decoding).records()
    for place, record in records:
        if (wrapped := _wrapped_records(record, headings)) is None:
            yield place, record
        else:
            yield from ((f"{place}, record {number}", each) for number, each in enumerate(wrapped, 1))


def _is_record(value: Any, headings: Collection[str]) -> bool:
    return isinstance(value, dict) and any(files.snake_case(name) in headings for name in value)


def _wrapped_records(value: Any, headings: Collection[str]) -> list[Any] | None:
    """The records in an object such as {"version": 1, "data": [...]}."""
    if not isinstance(value, dict) or _is_record(value, headings):
        return None
    lists = [
        each for each in value.values() if isinstance(each, list) and each and _is_record(each[0], headings)
    ]
    return lists[0] if len(lists) == 1 else None


def _check_size(place: str, text: str) -> None:
    """Refuses a text whose values would not fit in memory, before they are decoded."""
    if len(text) * max(_BYTES.values()) <= 2 * _MOST_BYTES:
        return
    bare, strings = _STRING.subn("", text, count=_MOST_BYTES // 200)
    if 200 * strings + sum(bare.count(mark) * size for mark, size in _BYTES.items()) >= _MOST_BYTES - 200:
        raise UserError(
            f"{place} starts a record with too many values to hold in memory. Split or remove it."
        )


def _read_by_line(path: Path, decoding: Decoding) -> Iterator[files.Record]:
    for number, line in enumerate(files.read_lines(path, _LONGEST_RECORD, decoding), 1):
        place = f"{path}, line {number}"
        if len(line) >= _LONGEST_RECORD:
            raise files.too_long(place, _LONGEST_RECORD)
        if line := line.strip():
            _check_size(place, line)
            try:
                yield place, DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{place} is not JSON ({_cause(error)}). Put one object on each line."
                ) from error


class _Values:
    """The values in a list, or one after another. Each is decoded by itself, to learn its line."""

    def __init__(self, path: Path, headings: Collection[str], decoding: Decoding) -> None:
        self._window, self._headings = files.Window(path, decoding, _LONGEST_RECORD), headings
        self._line, self._count = 1, 0  # Of the last record, and so far

    def records(self) -> Iterator[files.Record]:
        while mark := self._peek():
            if mark == "[":
                yield from self._listed(self._window.position + 1)
            elif mark == "{" and (start := self._start_of_a_long_list()):
                yield from self._listed(start)
                self._skip_rest_of_object()
            else:
                yield self._record()

    def _peek(self) -> str:
        """Moves to the next character that counts. Empty at the file's end."""
        window = self._window
        while True:
            window.advance(_skip(window.text, window.position))
            if window.position < len(window.text) or not window.extend():
                return window.text[window.position : window.position + 1]

    def _listed(self, start: int) -> Iterator[files.Record]:
        self._window.advance(start)
        while (mark := self._peek()) != "]":
            if not mark:
                raise UserError(
                    f"{self._window.path} is cut off after the record on line {self._line}: its list has "
                    "no closing ]."
                )
            yield self._record()
        self._window.advance(self._window.position + 1)

    def _record(self) -> files.Record:
        is_same_line, self._line, self._count = (
            self._line == self._window.line,
            self._window.line,
            self._count + 1,
        )
        number = f", record {self._count}" if self._count > 1 and is_same_line else ""
        place = f"{self._window.path}, line {self._line}{number}"
        return place, self._value(place)

    def _value(self, place: str) -> Any:
        window = self._window
        while True:
            try:
                value, end = DECODER.raw_decode(window.text, window.position)
                if end < len(window.text) or not window.extend():
                    window.advance(end)
                    return value
            except (ValueError, RecursionError) as error:
                if not (_is_cut_short(error) and window.extend()):
                    at = getattr(error, "pos", window.position)
                    if breaks := window.text.count("\n", window.position, at):
                        start = window.line
                        place = f"{window.path}, line {start + breaks}, in the record from line {start},"
                    raise UserError(f"{place} is not JSON ({_cause(error)}). Mend it there.") from error
            _check_size(place, window.text)

    def _start_of_a_long_list(self) -> int | None:
        """Where the records start, if this object is too long to decode whole and has a list of them."""
        window = self._window
        if len(window.text) - window.position < files.BLOCK // 2:
            window.extend()
        text, position = window.text, window.position + 1
        if window.is_last:
            return None
        with contextlib.suppress(ValueError, RecursionError):
            DECODER.raw_decode(text, window.position)
            return None
        with contextlib.suppress(ValueError, RecursionError):
            while True:
                name, position = DECODER.raw_decode(text, _skip(text, position))
                if not isinstance(name, str) or files.snake_case(name) in self._headings:
                    return None
                position = _skip(text, _skip(text, position) + 1)
                has_objects = text.startswith("[", position) and text.startswith(
                    "{", first := _skip(text, position + 1)
                )
                if has_objects and _is_record(DECODER.raw_decode(text, first)[0], self._headings):
                    return position + 1
                position = DECODER.raw_decode(text, position)[1]
        return None

    def _skip_rest_of_object(self) -> None:
        window = self._window
        while self._peek() != "}":
            place = f"{window.path}, line {window.line}"
            name = self._value(place)
            has_colon = self._peek() == ":"
            window.advance(window.position + has_colon)
            self._peek()
            rest = {str(name): self._value(place)}
            if _is_record(rest, self._headings) or _wrapped_records(rest, self._headings):
                raise UserError(
                    f"{place}: {name} follows the list of records, and holds data too. Keep one of them."
                )
        window.advance(window.position + 1)


def _skip(text: str, position: int) -> int:
    return _BETWEEN_VALUES.match(text, position).end()  # type: ignore[union-attr]


def _is_cut_short(error: Exception) -> bool:
    """Whether more text could mend it."""
    is_syntax = isinstance(error, json.JSONDecodeError)
    return is_syntax and (error.msg.startswith("Unterminated") or error.pos + 16 > len(error.doc))  # type: ignore[attr-defined]


def _cause(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    return f"{error.msg.removesuffix(' at')} at {repr(found) if found else 'the end'}"
