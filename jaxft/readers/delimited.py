"""Reads CSV and TSV strictly: a row that could be read in two ways is an error.

The `csv` module is not used. It drops stray quotes silently or refuses a space after one, and its limit on
a cell's size is global to the process.
"""

import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxft.errors import UserError
from jaxft.readers import files

_HEADER_LINES = 50


class _Cell(NamedTuple):
    text: str
    is_quoted: bool


class _Header(NamedTuple):
    cells: list[_Cell]
    delimiter: str
    line: int
    end: int


def read_delimited(path: Path, headings: Collection[str]) -> Iterator[files.Record]:
    """The rows under the header, keyed by its cells as they are written."""
    text = files.read_whole(path)
    header = _find_header(path, text, headings)
    names = [cell.text.strip() for cell in header.cells]
    while not names[-1]:
        names.pop()
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UserError(f"{path}, line {header.line} has two columns called {name}. Rename one.")
    # Spaces are a value's own, unless the header shows that they only pad the cells.
    typed = [cell.text for cell in header.cells if not cell.is_quoted]
    left = " " if any(name.startswith(" ") for name in typed) else ""
    right = " " if any(name.endswith(" ") for name in typed) else ""
    position, line = header.end, header.line + 1
    while position < len(text):
        place = f"{path}, line {line}"
        if (row := _row(text, position, header.delimiter)) is None:
            raise UserError(
                f"{place} has a cell that opens with a quote and does not end with one. Put the whole "
                "cell in quotes, and double each quote inside it."
            )
        cells, end = row
        position, line = end, line + text.count("\n", position, end)
        values = [cell.text if cell.is_quoted else cell.text.lstrip(left).rstrip(right) for cell in cells]
        bare = [value.strip() for value in values]
        if not any(bare) or bare[: len(names)] == names or _is_rule(bare):
            continue
        if len(values) < len(names) or any(bare[len(names) :]):
            raise UserError(
                f"{place} has {len(values)} cell(s), but the header on line {header.line} has {len(names)}. "
                f"Give each row every cell, and quote any that holds {header.delimiter!r} or a line break."
            )
        yield place, {name: value for name, value in zip(names, values, strict=False) if name}


def _is_rule(values: list[str]) -> bool:
    return all(re.fullmatch(r"-{3,}|={3,}", value) for value in values)


def _find_header(path: Path, text: str, headings: Collection[str]) -> _Header:
    """The header: the line and delimiter with the most known headings, so a title cannot pass for it."""
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    lines = list(itertools.islice(re.finditer(r".*\n|.+", text), _HEADER_LINES))
    best, most = None, (0, 0)
    for (number, line), delimiter in itertools.product(enumerate(lines, 1), delimiters):
        cells, _ = _row(line[0], 0, delimiter) or ([], 0)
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


def _row(text: str, position: int, delimiter: str) -> tuple[list[_Cell], int] | None:
    """The cells from `position` to the row's end, and where the next row starts. None: a quote is amiss."""
    # After a tab, spaces before a quote are text: nobody pads TSV, and Excel would quote such a cell.
    opening = '"' if delimiter == "\t" else ' *"'
    pattern = re.compile(
        rf'(?:{opening}((?:[^"]++|"")*+)" *|(?!{opening})([^{delimiter}\n]*+))([{delimiter}\n]|\Z)'
    )
    cells = []
    while found := pattern.match(text, position):
        quoted, plain, closing = found.groups()
        cells.append(_Cell(plain, False) if quoted is None else _Cell(quoted.replace('""', '"'), True))
        position = found.end()
        if closing != delimiter:
            return cells, position
    return None
