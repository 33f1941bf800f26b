"""Joins the user's own questions and generated ones into splits, so that no held-out question is trained."""

import dataclasses
import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence

from jaxft.sql import hiding
from jaxft.system.spool import Spool
from jaxft.tasks.base import Json
from jaxft.tasks.bird.answers import in_form
from jaxft.tasks.bird.question_files import Question
from jaxft.tasks.bird.splits import QuestionSplits, wording

_MOST_REPEATS = 4
_OPTIONAL_WORDS = frozenset({"as", "asc", "distinct", "inner"})


@dataclasses.dataclass(frozen=True)
class MixedSplits:
    splits: QuestionSplits
    exclude_columns: Sequence[str]
    pairs: Json
    """What `generated.write` gave, or nothing."""

    def questions(self, split: str, notes: Counter[str]) -> Spool[Question]:
        own = self.given(split, notes)
        written = self.written(split)
        if split != "train":
            questions = own or Spool(written)
            notes.update("are generated, which flatters the score" for each in questions if each.is_generated)
            return questions
        if not (written or any(each.is_generated for each in own)):
            return own
        mixed = _train_split(own, written, self.given("validation", Counter()), notes)
        notes.update(self.pairs.get("notes", {}))
        return Spool(mixed)

    def given(self, split: str, notes: Counter[str]) -> Spool[Question]:
        """Those from the user's files."""
        questions = self.splits.questions(split, notes)
        if not self.exclude_columns:
            return questions
        exclusion = functools.cache(functools.partial(hiding.exclusion, patterns=self.exclude_columns))
        kept = [
            place
            for place, each in enumerate(questions)
            if not exclusion(each.database).is_quoted_by(each.sql)
        ]
        if dropped := len(questions) - len(kept):
            notes["questions dropped: their gold SQL holds a value of an excluded column"] += dropped
        return questions.select(kept)

    def written(self, split: str) -> list[Question]:
        """Those that the run wrote."""
        if not (self.pairs.get(split) and (database := self.splits.sole_database)):
            return []
        return [
            Question(
                n, database.stem, database, pair["question"], pair["evidence"], pair["sql"], is_generated=True
            )
            for n, pair in enumerate(self.pairs[split])
        ]


def repeats_any(held_out: Sequence[Question]) -> Callable[[str, str], bool]:
    """Tells whether a question or its query is one of these, whatever its aliases, quotes and order."""

    def gist(sql: str) -> frozenset[str]:
        return frozenset(re.findall(r"\w+|[<>]", sql.casefold())) - _OPTIONAL_WORDS

    wordings = {wording(each.question) for each in held_out}
    queries = {gist(each.sql) for each in held_out}
    queries |= {gist(in_form(each.sql, each.database, table_names=True)) for each in held_out}
    return lambda question, sql: wording(question) in wordings or gist(sql) in queries


def _train_split(
    own: Sequence[Question], written: Sequence[Question], held_out: Sequence[Question], notes: Counter[str]
) -> list[Question]:
    """Real questions are repeated until they match the generated ones in number, up to four times."""
    real = [each for each in own if not each.is_generated]
    candidates = [*(each for each in own if each.is_generated), *written]
    is_held_out = repeats_any([each for each in held_out if not each.is_generated])
    generated = [each for each in candidates if not is_held_out(each.question, each.sql)]
    repeats = min(max(math.ceil(len(generated) / max(len(real), 1)), 1), _MOST_REPEATS)
    notes["are generated"] += len(generated)
    notes["are your own" + f": {len(real):,} questions, {repeats} times each" * (repeats > 1)] += (
        len(real) * repeats
    )
    notes["generated questions dropped: they repeat a held-out real one"] += len(candidates) - len(generated)
    return [*real * repeats, *generated]
