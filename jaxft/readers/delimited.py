"""Reads CSV and TSV strictly: a row that could be read in two ways is an error.

The `csv` module is not used. It drops stray quotes silently or refuses a space after one, and its limit on
a cell's size is global to the process.
"""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxft.errors import UserError
from jaxft.readers import files
from jaxft.readers.encodings import Decoding

_HEADER_LINES = 50
_LONGEST_ROW = 2**26
_MOST_CELLS = 2**14  # In a row, as in Excel


class _Cell(NamedTuple):
    text: str
    is_quoted: bool


class _Header(NamedTuple):
    cells: list[_Cell]
    delimiter: str
    line: int
    end: int


def read_delimited(path: Path, headings: Collection[str], decoding: Decoding) -> Iterator[files.Record]:
    """The rows under the header, keyed by its cells as they are written."""
    window = files.Window(path, decoding, _LONGEST_ROW)
    header = _find_header(path, window.text, headings)
    names = [cell.text.strip() for cell in header.cells]
    while not names[-1]:
        names.pop()
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise UserError(f"{path}, line {header.line} has two columns called {name}. Rename one.")
    # Spaces are a value's own, unless the header shows that they only pad the cells.
    typed = [cell.text for cell in header.cells if not cell.is_quoted]
    left = " " if any(name.startswith(" ") for name in typed) else ""
    right = " " if any(name.endswith(" ") for name in typed) else ""
    by_plain_name = {files.snake_case(name): name for name in names}
    window.advance(header.end)
    while window.position < len(window.text) or (window.extend() and window.text):
        place = f"{path}, line {window.line}"
        cells = _next_row(place, window, header.delimiter, len(names))
        values = [cell.text if cell.is_quoted else cell.text.lstrip(left).rstrip(right) for cell in cells]
        bare = [value.strip() for value in values]
        if not any(bare) or bare[: len(names)] == names or _is_rule(bare):
            continue
        if len(names) > 1 and _spells(bare[: len(names)], by_plain_name):  # Files that were joined.
            names = [by_plain_name[files.snake_case(name)] for name in bare[: len(names)]]
            continue
        if len(values) < len(names) or any(bare[len(names) :]):
            raise UserError(
                f"{place} has {len(values)} cell(s), but the header on line {header.line} has {len(names)}. "
                f"Give each row every cell, and quote any that holds {header.delimiter!r} or a line break."
            )
        yield place, {name: value for name, value in zip(names, values, strict=False) if name}


def _spells(values: list[str], plain_names: Collection[str]) -> bool:
    """Whether the values are the header again, in any order and case."""
    is_short = sum(map(len, values)) < 4 * sum(map(len, plain_names)) + 8 * len(values)
    return is_short and sorted(map(files.snake_case, values)) == sorted(plain_names)


def _next_row(place: str, window: files.Window, delimiter: str, columns: int) -> list[_Cell]:
    while True:
        cells, end = _row(window.text, window.position, delimiter)
        if len(cells) > _MOST_CELLS:
            raise UserError(
                f"{place} has more than {_MOST_CELLS:,} cells. Check its line breaks, or remove it."
            )
        if (end is not None and end < len(window.text)) or not window.extend():
            break
    if end is None or not cells:
        raise UserError(
            f"{place} has a cell that opens with a quote and does not end with one. Put the whole "
            "cell in quotes, and double each quote inside it."
        )
    if delimiter == "\t" and columns > 1 and any("\n" in cell.text for cell in cells):
        _refuse_two_readings(place, window.text[window.position : end], window.text, len(cells))
    window.advance(end)
    return cells


def _refuse_two_readings(place: str, row: str, around: str, cells: int) -> None:
    """Many programs write TSV with no quoting. Then each line is a row, and a quote in it is text."""
    own = row.removesuffix("\n").split("\n")
    others = (line[0] for line in re.finditer(r"(?m)^.+\n", around) if line[0].strip())
    in_table = itertools.dropwhile(lambda line: "\t" not in line, others)
    if all(line.count("\t") == cells - 1 for line in itertools.chain(own, in_table)):
        raise UserError(
            f"{place} starts {len(own)} lines that are one row if their quotes enclose a cell, and "
            f"{len(own)} rows if the quotes are text. Save the table as CSV or JSON Lines."
        )


def _is_rule(values: list[str]) -> bool:
    return all(re.fullmatch(r"-{3,}|={3,}", value) for value in values)


def _find_header(path: Path, text: str, headings: Collection[str]) -> _Header:
    """The header: the line and delimiter with the most known headings, so a title cannot pass for it."""
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    lines = list(itertools.islice(re.finditer(r".*\n|.+", text), _HEADER_LINES))
    best, most = None, (0, 0)
    for (number, line), delimiter in itertools.product(enumerate(lines, 1), delimiters):
        cells, end = _row(line[0], 0, delimiter)
        cells = cells if end and len(cells) <= _MOST_CELLS else []
        names = {files.snake_case(cell.text) for cell in cells} - {""}
        if (known := len(names.intersection(headings))) and (known, len(names)) > most:
            best, most = _Header(cells, delimiter, number, line.end()), (known, len(names))
    if best is None:
        first = next((line[0].strip() for line in lines if line[0].strip()), "")
        raise UserError(
            f"{path} has no header in its first {_HEADER_LINES} lines; it starts with {first[:80]!r}. "
            f"Add a row that names the columns, with names from: {', '.join(sorted(headings))}."
        )
    return best


def _row(text: str, position: int, delimiter: str) -> tuple[list[_Cell], int | None]:
    """The cells from `position` to the row's end, and where the next row starts.

    That is None if a quote is still open at the text's end. A quote that is amiss gives no cells.
    """
    (pattern, still_open), cells = _patterns(delimiter), list[_Cell]()
    while found := pattern.match(text, position):
        quoted, plain, closing = found.groups()
        cells.append(_Cell(plain, False) if quoted is None else _Cell(quoted.replace('""', '"'), True))
        position = found.end()
        if closing != delimiter or len(cells) > _MOST_CELLS:
            return cells, position
    return [], None if still_open.fullmatch(text, position) else position


@functools.cache
def _patterns(delimiter: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    # After a tab, spaces before a quote are text: nobody pads TSV, and Excel would quote such a cell.
    opening, inside = '"' if delimiter == "\t" else ' *"', '((?:[^"]++|"")*+)'
    cell = rf'(?:{opening}{inside}" *|(?!{opening})([^{delimiter}\n]*+))([{delimiter}\n]|\Z)'
    return re.compile(cell), re.compile(opening + inside)
