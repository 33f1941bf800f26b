"""A split whose conversations are encoded in another way than to train on their answers."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxft.data.corpus import TokenSequence, write_corpus
from jaxft.data.encode import TOO_LONG, UNANSWERED, ExampleEncoder, Split
from jaxft.system import cache, storage
from jaxft.tasks import Example


def recoded(split: Split, encode: Callable[[Example], list[TokenSequence] | str], key: Any) -> Split:
    """Keeps the conversations for which `encode` gives sequences, not the reason to drop them.

    `key` names that function in the cache.
    """
    rejected = [[dict(turn) for turn in each.rejected] for each in split.conversations]
    folder = cache.cache_folder("tokens") / cache.digest([split.folder.name, key, rejected])
    if not folder.exists():
        kept, notes, places = list[int](), Counter[str](), dict[str, str]()

        def sequences() -> Iterator[TokenSequence]:
            for number, example in enumerate(split.conversations):
                if isinstance(found := encode(example), str):
                    place = places.setdefault(found, str(example.info.get("source") or f"example {number}"))
                    notes[f"dropped: {found} (first in {place})"] += 1
                else:
                    kept.append(number)
                    yield from found

        with storage.staged_folder(folder, replace=False) as staging:
            digest = write_corpus(staging, sequences())
            storage.write_json(staging / "summary.json", {"digest": digest, "kept": kept, "notes": notes})
    summary = storage.read_json(folder / "summary.json")
    notes = Counter(
        {note: n for note, n in split.notes.items() if not note.startswith((TOO_LONG, UNANSWERED))}
    )
    return dataclasses.replace(
        split,
        conversations=[split.conversations[number] for number in summary["kept"]],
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
