"""Column descriptions, from the database_description/TABLE.csv files beside a database."""

import csv
import dataclasses
import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxft.errors import UserError
from jaxft.readers import files
from jaxft.readers.encodings import Decoding
from jaxft.sql.schema import DESCRIPTION_CHARACTERS, Table, shorten


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold())


def _name(text: str) -> str:
    return " ".join(text.casefold().split())


def _description(row: Mapping[str, str]) -> str:
    """The row's three texts, without those that only repeat the column's name or each other."""
    parts, seen = [], {"", _letters(row["original_column_name"])}
    for heading in ("column_name", "column_description", "value_description"):
        text = " ".join(row.get(heading, "").split())
        if _letters(text) not in seen:
            seen.add(_letters(text))
            parts.append(text)
    return shorten("; ".join(parts), DESCRIPTION_CHARACTERS)


def read_descriptions(path: Path, decoding: Decoding | None = None) -> dict[str, str]:
    """One table's descriptions, by column name in lower case."""
    rows = _read_table(files.read_text(path, decoding or Decoding()), path, "original_column_name")
    return {_name(row[key]): _description(row) for row in rows if (key := "original_column_name") in row}


def describe(tables: Sequence[Table], database: Path, notes: Counter[str], encoding: str = "") -> list[Table]:
    """The tables with their descriptions. BIRD's own files have gaps, so those are counted, not refused."""
    folder = database.parent / "database_description"
    paths = {_name(path.stem): path for path in sorted(folder.glob("*.[cC][sS][vV]"))}
    described = []
    for table in tables:
        texts = {}
        if path := paths.get(_name(table.name)):
            try:
                texts = read_descriptions(path, Decoding(encoding, notes))
            except UserError as error:
                notes[f"description file ignored: {error}"] += 1
        else:
            notes["tables have no description file"] += 1
        if unknown := texts.keys() - {"", *(_name(column.name) for column in table.columns)}:
            notes["descriptions ignored: they name no column of their table"] += len(unknown)
        columns = [
            dataclasses.replace(column, description=texts.get(_name(column.name), ""))
            for column in table.columns
        ]
        described.append(dataclasses.replace(table, columns=columns))
    return described


def _read_table(text: str, path: Path, required: str) -> list[dict[str, str]]:
    """The rows under the first row that has the heading `required`, keyed by heading in snake case.

    The delimiter is whichever one splits that row best. Unlike `delimited`, it forgives BIRD's broken rows.
    """
    best: list[list[str]] = []
    for delimiter in ",;\t|":
        try:
            rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            continue
        start = next(
            (index for index, row in enumerate(rows) if required in map(files.snake_case, row)), None
        )
        if start is not None and (not best or len(rows[start]) > len(best[0])):
            best = rows[start:]
    if not best:
        raise UserError(f"{path} is not a table with a column called {required}. Give it a header row.")
    headings = [files.snake_case(cell) for cell in best[0]]
    return [dict(zip(headings, row, strict=False)) for row in best[1:] if any(map(str.strip, row))]
