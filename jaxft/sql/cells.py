"""A result's cells, in a form that compares by meaning across a database's types."""

import datetime
import decimal
import math
from collections.abc import Iterable
from typing import Any

from jaxft.sql.schema import VALUE_CHARACTERS, shorten


def plain(cell: Any) -> Any:
    """None, a truth value, number, text or bytes, or a tuple of those.

    Fractions keep 12 digits, since their last ones depend on the type and on the order of a sum. A date
    equals its midnight, and a JSON object itself in any order of keys.
    """
    if isinstance(cell, decimal.Decimal):
        cell = int(cell) if cell.is_finite() and cell == cell.to_integral_value() else float(cell)
    if isinstance(cell, float) and not cell.is_integer():
        return "NaN" if math.isnan(cell) else float(f"{cell:.12g}")  # In SQL, NaN equals itself.
    if cell is None or isinstance(cell, int | float | str | bytes):
        return cell
    if isinstance(cell, list | tuple):
        return tuple(map(plain, cell))
    if isinstance(cell, dict):
        return tuple((str(key), plain(cell[key])) for key in sorted(cell, key=str))
    if isinstance(cell, datetime.datetime):
        return str(cell.replace(tzinfo=None)).removesuffix(" 00:00:00")
    return str(cell)


def canonical(cell: Any) -> Any:
    """One spelling for the `plain` cells that are equal, such as 1, 1.0 and True."""
    if isinstance(cell, tuple):
        return tuple(map(canonical, cell))
    return int(cell) if isinstance(cell, bool) or (isinstance(cell, float) and cell.is_integer()) else cell


def examples(cells: Iterable[Any], count: int) -> list[Any]:
    """The first distinct values that are worth showing, cut short."""
    values: list[Any] = []
    for cell in cells:
        value = shorten(cell, VALUE_CHARACTERS) if isinstance(cell, str) else cell
        if value is not None and str(value).strip() and value not in values:
            values.append(value)
        if len(values) == count:
            break
    return values
