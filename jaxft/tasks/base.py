"""What a task is: it gives the examples of a split, and scores one prediction."""

import abc
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol, cast

Json = Mapping[str, Any]
"""An object that JSON can hold."""


@dataclasses.dataclass(frozen=True)
class Example:
    """A conversation. Assistant turns are trained; in evaluation the last turn is generated.

    One that ends without an assistant turn, as in a test split, gets a prediction and no score. An
    assistant turn may have `reasoning_content`, `tool_calls`, and a `weight` of 0 to be context only.
    """

    messages: Sequence[Mapping[str, Any]]
    info: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Whatever `Task.score` needs. It is written beside the prediction, so JSON must be able to hold it."""
    tools: Sequence[Mapping[str, Any]] = ()
    """The functions that the assistant may call, in OpenAI's form."""
    rejected: Sequence[Mapping[str, Any]] = ()
    """For DPO: the same conversation with a worse answer."""

    @property
    def is_answered(self) -> bool:
        return bool(self.messages) and self.messages[-1]["role"] == "assistant"


@dataclasses.dataclass(frozen=True)
class Tokens:
    """Token ids to train on as they are. More than `model.max_length` of them are split into pieces."""

    ids: Any
    trained: Any = None
    """For each token, whether it is a target. None: all are."""
    source: str = ""
    """Where they came from, for error messages."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """What a task may ask of the run while it builds one split."""

    max_length: int
    room: int
    """Tokens that one user turn and one assistant turn may hold together, the chat template's apart."""
    answer_room: int
    """The part of `room` to leave for a generated answer; 0 in the train split."""
    tokenize: Callable[[Sequence[str]], list[list[int]]]
    """Adds no special tokens, and makes a token of any that a text holds."""
    as_text: Callable[[Iterable[str], Counter[str]], Iterable[str]] = lambda blocks, notes: blocks
    """Marks one document's blocks so that `tokenize` spells special tokens out, and counts it in `notes`."""
    bos: int | None = None
    """The token that the tokenizer opens a text with, if it does."""
    eos: int | None = None
    trains_reasoning: bool = True
    """False if a turn's reasoning will be left out, and so needs no room."""
    reads_pairs: bool = False
    """True under DPO, which needs `Example.rejected`."""
    notes: Counter[str] = dataclasses.field(default_factory=Counter)
    """Shown to the user as "N REASON". Count here whatever is cut or dropped."""

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return [len(ids) for ids in self.tokenize(texts)]


@dataclasses.dataclass(frozen=True)
class Score:
    values: Mapping[str, float]
    """One number for each of `Task.metrics`. Accuracies are percentages."""
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Written beside the prediction, for people to read."""


@dataclasses.dataclass(frozen=True)
class ReportLayout:
    """How `report.html` shows a task's predictions. A field is a key of `Example.info` or `Score.details`."""

    groups: tuple[tuple[str, str], ...] = (("difficulty", "difficulty"), ("db_id", "database"))
    """The fields to break the scores down by, each with its title."""
    first_groups: tuple[str, ...] = ()
    """Values of those fields that come first, in this order."""
    reference_title: str = "Reference"
    answer_field: str = "prediction"
    hidden_fields: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Repair:
    """How to write the constrained part of an answer again."""

    offset: int
    """Where the part goes wrong. Without `pieces`, the token there is banned and the model picks another."""
    pieces: Sequence[Sequence[str]] = ()
    """The new part begins with one text from each of these."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Beginning:
    """What a task may use to write examples of its own."""

    seed: int = 0
    kept: Json = dataclasses.field(default_factory=dict)
    """What the task wrote when the run first started. Empty for a new run."""
    is_finished: bool = False
    """Whether that run has ended, so that `kept` need not outlast a change in the user's files."""
    earlier: Json = dataclasses.field(default_factory=dict)
    """What it wrote for the run that `adapter.load_from` names."""
    earlier_predictions: Sequence[Json] = ()
    """That run's answers to its validation split, with their scores."""


class Rules(Protocol):
    """What an answer is held to while it is generated. It is free text, and then one *part* to its end."""

    grammar: str
    """The part's, in llguidance's Lark."""
    stamp: object
    """A JSON value that changes whenever the rules do. None if there is none: then no answer is cached."""

    def opening(self, answer: str) -> str:
        """The part so far, if the answer has just begun it."""

    def demand(self, answer: str) -> str:
        """A text that begins the part, for an answer that would end without one."""

    def tidy(self, part: str) -> str:
        """A whole part that was not accepted, with the slips mended that need no choice by the model."""

    def check(self, part: str) -> Repair | None:
        """None while the part can still come right."""

    def accepts(self, answer: str) -> bool:
        """Whether the answer may end."""

    def finish(self, part: str) -> Repair | None:
        """For the part of an answer that may not."""


@dataclasses.dataclass(kw_only=True)
class Task(abc.ABC):
    """Subclasses are dataclasses whose fields are the keys under `tasks.NAME` in a config."""

    path: str = ""
    validation_path: str = ""
    weight: float | None = None
    """The task's share of an epoch's examples, relative to the other tasks' weights."""
    prefix: str = ""
    """A tuned prefix, as a PEFT folder or a run, that this task's examples use instead of a common one."""

    metrics: ClassVar[tuple[str, ...]] = ()
    """What `score` returns; higher is better. With none, evaluation measures loss and generates nothing."""
    report_layout: ClassVar[ReportLayout] = ReportLayout()
    gives_partial_credit: ClassVar[bool] = False
    """Whether `reward` gives a little for a wrong answer that has the right form. GRPO then leaves rewards
    unscaled by default: in a group without a right answer, scaling makes that little count as one."""
    unconstrained_metric: ClassVar[str] = ""
    """The name under which the first metric is also given for one free answer: no rules, and no vote."""
    rules_key: ClassVar[str] = ""
    """The field that switches `decoding_rules` on. If it is None, a command sets it to suit the model."""
    kept_keys: ClassVar[tuple[str, ...]] = ()
    """Fields that shape the examples. If a config leaves one at its default, a begun run keeps its own."""
    source_snapshot = cast(Json, {})
    """What `take_snapshot` returned, for `examples` to use. A run sets it on every host."""
    written_examples = cast(Json, {})
    """What `write_examples` returned. A command sets it on every host."""

    @abc.abstractmethod
    def examples(self, split: str, context: Context) -> Iterable[Example | Tokens]:
        """The examples of "train", "validation" or "test", always in one order; none if it is absent."""

    def fingerprint(self, split: str) -> Any:
        """A JSON value that changes whenever the split does. Overriding `examples` resets it to None.

        With one, a split whose answers are not scored is read as a stream and only once, so it can be
        larger than memory.
        """
        return None

    def write_examples(self, beginning: Beginning) -> Json:
        """Examples that the task generates, as lists under "train" and "validation". The run keeps them."""
        return {}

    def take_snapshot(self, kept: Json, is_finished: bool) -> Json:
        """What the examples take from a source that may change during a run, such as a live database.

        The run keeps it. When the run starts again it is `kept`, so that the same examples can be made.
        """
        return {}

    def check_files(self) -> None:  # noqa: B027
        """Raises `UserError` for a missing file. It is called before anything slow is imported."""

    def notice(self) -> str:
        """Said to the user before anything else."""
        return ""

    def starts_at(self) -> str:
        """The text for `adapter.starts_at=auto`, which follows what prompts share. Empty: the user's turn."""
        return ""

    def score(self, example: Example, prediction: str) -> Score:
        """Scores one generated answer. Called from several threads at once."""
        raise NotImplementedError(f"{type(self).__name__} lists metrics, so it must define score().")

    def reward(self, example: Example, prediction: str) -> float:
        """What GRPO maximises. By default the first metric over 100. Called from several threads."""
        return self.score(example, prediction).values[self.metrics[0]] / 100

    def decoding_rules(self, example: Example) -> Rules | None:
        """What the answer is held to in evaluation, if to anything."""
        return None

    def vote(self, example: Example, answers: Sequence[str]) -> str:
        """Picks one of several sampled answers, without the reference. Called from several threads."""
        return Counter(answers).most_common(1)[0][0]

    def summarize(self, examples: Sequence[Example], scores: Sequence[Score]) -> dict[str, float]:
        """The figures for a whole split: each metric's mean, and any breakdown that a subclass adds."""
        return {name: sum(score.values[name] for score in scores) / len(scores) for name in self.metrics}

    def write_predictions(  # noqa: B027 - optional
        self, stem: Path, examples: Sequence[Example], predictions: Sequence[str]
    ) -> None:
        """Writes the task's own format, if it has one, to a file whose name starts with `stem`."""
