"""A split whose conversations are encoded in another way than to train on their answers."""

import array
import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxft.data.corpus import Selection, TokenSequence, write_corpus
from jaxft.data.encode import ExampleEncoder, Split
from jaxft.data.tokenising import TOO_LONG, UNANSWERED
from jaxft.system import cache, storage
from jaxft.system.entries import cached_folder
from jaxft.tasks import Example


def recoded(split: Split, encode: Callable[[Example], list[TokenSequence] | str], key: Any) -> Split:
    """Keeps the conversations for which `encode` gives sequences, not the reason to drop them.

    `key` names that function in the cache.
    """
    rejected = hashlib.sha256()
    for example in split.conversations:
        rejected.update(json.dumps([dict(turn) for turn in example.rejected], sort_keys=True).encode())
    kept, notes, places = array.array("q"), Counter[str](), dict[str, str]()

    def sequences() -> Iterator[TokenSequence]:
        for number, example in enumerate(split.conversations):
            if isinstance(found := encode(example), str):
                place = places.setdefault(found, str(example.info.get("source") or f"example {number}"))
                notes[f"dropped: {found} (first in {place})"] += 1
            else:
                kept.append(number)
                yield from found

    def build(folder: Path) -> None:
        storage.write_json(
            folder / "summary.json", {"digest": write_corpus(folder, sequences()), "notes": notes}
        )
        np.save(folder / "kept.npy", np.array(kept, np.int64))

    folder = cached_folder("tokens", [split.folder.name, key, rejected.hexdigest()], build)
    summary = storage.read_json(folder / "summary.json")
    notes = Counter(
        {note: n for note, n in split.notes.items() if not note.startswith((TOO_LONG, UNANSWERED))}
    )
    return dataclasses.replace(
        split,
        conversations=Selection(split.conversations, np.load(folder / "kept.npy")),
        folder=folder,
        digest=cache.digest([split.digest, summary["digest"]]),  # Rewards depend on the references too.
        notes=notes + Counter(summary["notes"]),
    )


def prompts_of(split: Split, encoder: ExampleEncoder, new_tokens: int) -> Split:
    """Its corpus has each conversation's prompt, where that leaves room for `new_tokens`."""

    def encode(example: Example) -> list[TokenSequence] | str:
        (ids,) = encoder.chat.prompts([example.messages], [example.tools])
        if len(ids) + new_tokens > encoder.max_length:
            return f"no room for {new_tokens} new tokens in model.max_length={encoder.max_length}"
        return [TokenSequence(np.array(ids), np.zeros(len(ids), bool))]

    return recoded(split, encode, ["prompts", new_tokens, encoder.chat.thinks])
