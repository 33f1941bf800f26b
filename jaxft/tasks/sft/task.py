"""The SFT task: which records make each split, what of them is trained, and exact match."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxft.errors import UserError
from jaxft.readers import files, tables
from jaxft.readers.sources import Reader, Source
from jaxft.system import cache
from jaxft.tasks import reasoning
from jaxft.tasks.base import Context, Example, Score, Task
from jaxft.tasks.sft.records import Columns
from jaxft.tasks.sft.turns import calls_in

_SAMPLES = {False: Path(__file__).with_name("sample.jsonl"), True: Path(__file__).with_name("pairs.jsonl")}
# What a spreadsheet leaves of a text that starts with =, + or -, such as a list.
_SPREADSHEET_ERRORS = {"#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#N/A", "#ERROR!"}


@dataclasses.dataclass(kw_only=True)
class SftTask(Task):
    """Prompts with answers, or chats. `path` is a table or a `datasets` name; empty, it means the sample."""

    prompt_columns: tuple[str, ...] = ()
    """The columns that make the user's turn, joined by a blank line."""
    completion_column: str = ""
    messages_column: str = ""
    subset: str = ""
    holdout: float = 0.1
    """The share of `path` to validate on, unless there is a validation split."""
    exact_match: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.holdout < 1:
            raise UserError(f"holdout={self.holdout} must be from 0 (none) to below 1.")
        if self.messages_column and (self.prompt_columns or self.completion_column):
            raise UserError("Set either messages_column, or prompt_columns and completion_column.")

    @property
    def metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("exact_match",) if self.exact_match else ()

    def notice(self) -> str:
        if self.path:
            return ""
        return (
            "This is a small model-written sample of support messages; its scores say little.\n"
            "For your own data, add `--config.tasks.sft.path=FILE`."
        )

    def examples(self, split: str, context: Context) -> list[Example]:
        own = self._open(split, context.reads_pairs)
        holds_out = self.holdout and split != "test" and self._open("validation", context.reads_pairs) is None
        if not holds_out:
            return self._read(own, context, context.notes, needs_answer=split != "test")
        # Both splits read the same records, so only one of them reports on them.
        examples = self._read(
            self._open("train", context.reads_pairs),
            context,
            context.notes if split == "train" else Counter(),
        )
        pairs = zip(examples, _held_out(examples, self.holdout), strict=True)
        return [example for example, is_held_out in pairs if is_held_out == (split == "validation")]

    def score(self, example: Example, prediction: str) -> Score:
        answer, prediction = example.messages[-1], reasoning.reply(prediction)
        if calls := [call["function"] for call in answer.get("tool_calls", ())]:
            return Score({"exact_match": 100.0 * (calls_in(prediction) == calls)}, {"reference_calls": calls})
        return Score(
            {"exact_match": 100.0 * (prediction.strip() == reasoning.reply(answer["content"]).strip())}
        )

    @property
    def _columns(self) -> Columns:
        return Columns(
            files.snake_case(self.messages_column),
            [files.snake_case(name) for name in self.prompt_columns],
            files.snake_case(self.completion_column),
        )

    def _open(self, split: str, reads_pairs: bool) -> Source | None:
        reader = Reader(tables.SUFFIXES, self._columns.headings, self.subset, self.validation_path)
        if split == "validation" and self.validation_path:
            return reader.open("validation_path", self.validation_path, None)
        return reader.open("path", self.path or str(_SAMPLES[reads_pairs]), split)

    def _read(
        self, source: Source | None, context: Context, notes: Counter[str], *, needs_answer: bool = True
    ) -> list[Example]:
        if source is None:
            return []
        examples, columns = [], dataclasses.replace(self._columns, reads_pairs=context.reads_pairs)
        first_places: dict[str, str] = {}
        for place, record in source.records():
            record = tables.checked_record(place, record)
            example, remarks = columns.read(place, record, needs_answer=needs_answer)
            messages = _usable_turns(list(example.messages), remarks, needs_answer) if example else []
            for remark in sorted(remarks):
                notes[f"{remark} (first in {first_places.setdefault(remark, place)})"] += 1
            if example and messages:
                prompt = next(each["content"] for each in reversed(messages) if each["role"] == "user")
                worse = columns.rejected(place, record)
                rejected = _usable_turns(list(worse.messages), set(), True) if worse else ()
                examples.append(
                    Example(messages, {"source": place, "prompt": prompt}, example.tools, rejected)
                )
        if not examples:
            causes = "; ".join(f"{remark} in {place}" for remark, place in first_places.items())
            raise UserError(
                f"{source.name} has no record with a prompt and an answer ({causes or 'it is empty'}). "
                "Check the file, and the columns that the task names."
            )
        return examples


def _usable_turns(messages: list[Mapping[str, Any]], remarks: set[str], needs_answer: bool) -> list[Any]:
    """Ends a conversation at its last trained turn. Empty if it teaches nothing."""
    if any(message["content"].strip() in _SPREADSHEET_ERRORS for message in messages):
        remarks.add("kept, though a turn is a spreadsheet's error value such as #NAME?")
    asked = [index for index, each in enumerate(messages) if each["role"] == "user" and not _is_empty(each)]
    if not asked:
        remarks.add("dropped: the prompt is empty")
        return []
    last = messages[-1]
    if not needs_answer and (last["role"] != "assistant" or _is_empty(last)):
        return messages[:-1] if last["role"] == "assistant" else messages
    trained: list[int] = []
    skipped: list[int] = []
    for index, message in enumerate(messages):
        if _is_answer(message):
            (skipped if index < asked[0] or _is_empty(message) else trained).append(index)
    if not trained:
        remarks.add("dropped: no answer to train on")
        return []
    if skipped:
        remarks.add("with an assistant turn that is not trained, being empty or before the user's first")
    if trained[-1] < len(messages) - 1:
        remarks.add("cut after their last answer")
    kept = messages[: trained[-1] + 1]
    return [{**message, "weight": 0} if index in skipped else message for index, message in enumerate(kept)]


def _is_answer(message: Mapping[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _is_empty(message: Mapping[str, Any]) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _held_out(examples: Sequence[Example], share: float) -> list[bool]:
    """Whether each example is held out. A hash decides, so the file's format and order do not matter.

    Chats that open alike stay together: a log that is saved after each turn repeats its earlier answers.
    """
    keys = [cache.digest(_opening(example)) for example in examples]
    if len(set(keys)) == 1:
        keys = [cache.digest(example.messages[:-1]) for example in examples]
    counts, wanted = Counter(keys), min(max(1, round(share * len(keys))), len(keys) - 1)
    chosen = set()
    for key in sorted(counts):
        if counts[key] <= wanted:
            chosen.add(key)
            wanted -= counts[key]
    if not chosen and len(counts) > 1:
        chosen.add(min(sorted(counts), key=counts.__getitem__))
    return [key in chosen for key in keys]


def _opening(example: Example) -> Sequence[Mapping[str, Any]]:
    first = next(index for index, message in enumerate(example.messages) if _is_answer(message))
    return example.messages[:first]
