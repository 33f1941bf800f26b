"""Checks one record, and reads a pre-tokenised one with transformers' conventions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxft.errors import UserError
from jaxft.tasks import files, tables
from jaxft.tasks.base import Tokens

_IGNORED = -100


def read_record(place: str, record: Any, column: str) -> str | Tokens:
    if not isinstance(record, Mapping):
        raise UserError(f"{place} must be an object with {column} or input_ids.")
    found = ", ".join(record)
    # A key that is spelt exactly wins over one in another case.
    record = {files.snake_case(name): value for name, value in record.items()} | dict(record)
    column = column if column in record else files.snake_case(column)
    if record.get("input_ids") is not None:
        return _read_tokens(place, record)
    if column not in record:
        raise UserError(
            f"{place} has neither {column} nor input_ids, only: {found}. Set the task's `column`."
        )
    text = record[column]
    if isinstance(text, list | dict | bytes):
        raise UserError(f"{place}: {column} must be text, not {type(text).__name__}.")
    if isinstance(text, str) and len(text) > tables.MOST_CHARACTERS:
        raise UserError(
            f"{place} holds more than {tables.MOST_CHARACTERS:,} characters. Split it, or save it as .txt."
        )
    return files.value_text(text)


def _read_tokens(place: str, record: Mapping[str, Any]) -> Tokens:
    ids = _integers(place, record, "input_ids", None)
    labels, mask = (
        default if record.get(name) is None else _integers(place, record, name, len(ids))
        for name, default in (("labels", ids), ("attention_mask", np.ones_like(ids)))
    )
    (kept,) = mask.nonzero()
    if (mask[kept] != 1).any() or (len(kept) and kept[-1] - kept[0] >= len(kept)):
        raise UserError(
            f"{place}: attention_mask must be 1 on one run of tokens, and 0 on the padding around it."
        )
    ids, labels = ids[kept], labels[kept]
    trained = labels != _IGNORED
    if len(different := kept[trained & (labels != ids)]):
        raise UserError(
            f"{place}: labels differ from input_ids at index {different[0]}. Each label must be its own "
            f"token or {_IGNORED}; do not shift them."
        )
    return Tokens(ids, trained, place)


def _integers(place: str, record: Mapping[str, Any], name: str, length: int | None) -> np.ndarray:
    values = record[name]
    if not isinstance(values, list) or not {int, bool}.issuperset(map(type, values)):
        raise UserError(f"{place}: {name} must be a list of whole numbers.")
    if length is not None and len(values) != length:
        raise UserError(f"{place}: {name} has {len(values)} entries, but input_ids has {length}.")
    try:
        return np.array(values, np.int64)
    except OverflowError:
        raise UserError(f"{place}: {name} holds a number far outside any vocabulary.") from None
