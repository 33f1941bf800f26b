"""Reads records from JSON and JSON Lines. What a file holds decides, since their suffixes get mixed up."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from jaxft.errors import UserError
from jaxft.readers import files

# Far above a book on one line, and still quick to refuse.
_LONGEST_LINE = 2**28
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


def read_json_records(path: Path, headings: Collection[str]) -> Iterator[files.Record]:
    """Yields a file's records. A file with one object on each line is streamed; any other is read whole."""
    lines = files.read_lines(path, _LONGEST_LINE)
    first = next((line.strip() for line in lines if line.strip()), "")
    is_lines = first.startswith("{") and (first.endswith("}") or len(first) >= _LONGEST_LINE // 2)
    records = _read_by_line(path) if is_lines else _read_whole(path)
    for place, record in records:
        if (wrapped := _wrapped_records(record, headings)) is None:
            yield place, record
        else:
            yield from ((f"{place}, record {number}", each) for number, each in enumerate(wrapped, 1))


def _wrapped_records(value: Any, headings: Collection[str]) -> list[Any] | None:
    """The records in an object such as {"version": 1, "data": [...]}."""

    def is_record(each: Any) -> bool:
        return isinstance(each, dict) and any(files.snake_case(name) in headings for name in each)

    if not isinstance(value, dict) or is_record(value):
        return None
    lists = [each for each in value.values() if isinstance(each, list) and each and is_record(each[0])]
    return lists[0] if len(lists) == 1 else None


def _read_by_line(path: Path) -> Iterator[files.Record]:
    for number, line in enumerate(files.read_lines(path, _LONGEST_LINE), 1):
        if len(line) >= _LONGEST_LINE:
            raise UserError(f"{path}, line {number} is longer than {_LONGEST_LINE:,} characters. Split it.")
        if line.strip():
            try:
                yield f"{path}, line {number}", DECODER.decode(line.strip())
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{path}, line {number} is not JSON ({_cause(error)}). Put one object on each line."
                ) from error


def _read_whole(path: Path) -> Iterator[files.Record]:
    """The values in a list, or one after another. Each is decoded by itself, to learn its line."""
    text = files.read_whole(path)
    position, counted, line, number, is_in_list = 0, 0, 1, 0, False
    while (position := _BETWEEN_VALUES.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        if text[position] == ("]" if is_in_list else "["):
            position, is_in_list = position + 1, not is_in_list
            continue
        breaks = text.count("\n", counted, position)
        line, counted, number = line + breaks, position, number + 1
        place = f"{path}, line {line}" + (f", record {number}" if number > 1 and not breaks else "")
        try:
            value, position = DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            if getattr(error, "lineno", line) != line:
                place = f"{path}, line {error.lineno}, in the record from line {line},"  # type: ignore[union-attr]
            raise UserError(f"{place} is not JSON ({_cause(error)}). Mend it there.") from error
        yield place, value
    if is_in_list:
        raise UserError(f"{path} is cut off after the record on line {line}: its list has no closing ].")


def _cause(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    return f"{error.msg.removesuffix(' at')} at {repr(found) if found else 'the end'}"
