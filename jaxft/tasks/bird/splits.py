"""Which questions make the train, validation and test splits."""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from jaxft.errors import UserError
from jaxft.sql.addresses import Address
from jaxft.sql.engines import open_engine
from jaxft.system import cache
from jaxft.tasks.bird import layout, question_files
from jaxft.tasks.bird.question_files import Question

TABLE_HOLDOUT = 0.2
_NAMED_MISTAKES = 5


def _wording(question: Question) -> str:
    return " ".join(re.findall(r"\w+", question.question.casefold()))


def _draw(questions: Sequence[Question], share: float, purpose: str, *, spare: int = 0) -> set[int]:
    """The indices of about `share` of the questions: at least one wording, and all but `spare` at most.

    A hash of the wording decides, so duplicates stay together, the file's order does not count, and a
    smaller share is part of a larger one.
    """
    groups: dict[str, list[int]] = {}
    for question in questions:
        groups.setdefault(cache.digest([purpose, _wording(question)]), []).append(question.index)
    wanted = max(round(share * len(questions)), 1)
    drawn: set[int] = set()
    for key in sorted(groups)[: len(groups) - spare]:
        if len(drawn) < wanted:
            drawn.update(groups[key])
    return drawn


def _broken(questions: Sequence[Question], notes: Counter[str], fate: str, *, name_some: bool) -> set[int]:
    """The indices of those whose gold SQL does not compile, which are also counted."""
    queries: dict[Address, set[str]] = {}
    for question in questions:
        queries.setdefault(question.database, set()).add(question.sql)
    errors = {path: open_engine(path).broken_queries(group) for path, group in queries.items()}
    broken = [question for question in questions if question.sql in errors[question.database]]
    for number, question in enumerate(broken):
        if name_some and number < _NAMED_MISTAKES:
            error = errors[question.database][question.sql]
            notes[f"question {fate}: its gold SQL does not compile ({question.place}: {error})"] += 1
        else:
            notes[f"questions {fate}: their gold SQL does not compile"] += 1
    return {question.index for question in broken}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Splits:
    root: Path
    validation: Path | None
    test: Path | None
    holdout: float | None
    holdout_databases: int
    train_fraction: float
    database: Address | None = None

    def _is_own(self, path: Path) -> bool:
        return bool(self.database) or layout.is_own(path)

    def questions(self, split: str, notes: Counter[str]) -> list[Question]:
        holds_out = self.holdout_databases or self._held_share()
        if split == "train":
            questions = self._from_train(notes, held_out=False)
            if self.validation and not holds_out and self._is_own(self.root):
                asked = set(map(_wording, self._dev()))
                if seen := sum(_wording(question) in asked for question in questions):
                    notes["train questions are also in validation_path, which flatters its scores"] += seen
            drawn = _draw(questions, self.train_fraction, "train_fraction")
            return [question for question in questions if question.index in drawn]
        if split == "validation" and holds_out:
            return self._from_train(notes, held_out=True)
        if split == "validation":
            questions = self._dev()
            if self.validation and self._is_own(self.validation):
                _broken(questions, notes, "bound to score 0", name_some=True)
            return questions
        if self.test:
            source = self._source(self.test, "test", "dev", "minidev")
            return question_files.read_questions(source, needs_sql=False)
        if holds_out and (questions := self._dev()):
            return questions
        found = None if self._is_own(self.root) else layout.find_split(self.root, "test")
        return question_files.read_questions(found, needs_sql=False) if found else []

    def _held_share(self) -> float:
        if self.holdout is not None:
            return self.holdout
        is_alone = not self.validation and not self.holdout_databases and self._is_own(self.root)
        return TABLE_HOLDOUT if is_alone else 0.0

    def _source(self, path: Path, *names: str) -> question_files.Source:
        if not self._is_own(path):
            return layout.require_split(path, *names)
        others = [other for other in (self.root, self.validation, self.test) if other]
        return dataclasses.replace(
            layout.find_table(path, others=others, home=self.root), given=self.database
        )

    def _dev(self) -> list[Question]:
        if self.validation:
            return question_files.read_questions(self._source(self.validation, "dev", "minidev"))
        if self._is_own(self.root):
            return []
        split = layout.require_split(self.root, "dev", "minidev", "train", "test")
        return question_files.read_questions(split) if split.name in ("dev", "minidev") else []

    def _held_out(self, questions: Sequence[Question], file: Path) -> set[int]:
        if share := self._held_share():
            if held := _draw(questions, share, "holdout", spare=1):
                return held
            raise UserError(
                f"{file} holds only one distinct question, so none can be held out to validate on. "
                "Add questions, or set holdout to 0."
            )
        names = sorted({question.db_id for question in questions}, key=cache.digest)
        if self.holdout_databases >= len(names):
            raise UserError(
                f"holdout_databases is {self.holdout_databases}, which leaves none of the {len(names)} "
                f"databases of {file} to train on. Use at most {len(names) - 1}."
            )
        return {each.index for each in questions if each.db_id in names[: self.holdout_databases]}

    def _from_train(self, notes: Counter[str], *, held_out: bool) -> list[Question]:
        source = self._source(self.root, "train")
        questions = question_files.read_questions(source)
        held = self._held_out(questions, source.questions)
        chosen = [question for question in questions if (question.index in held) == held_out]
        # Users can mend their own table, whereas a benchmark's mistakes are known and many.
        broken = _broken(chosen, notes, "dropped", name_some=isinstance(source, layout.QuestionTable))
        return [question for question in chosen if question.index not in broken]
