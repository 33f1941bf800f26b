"""The text-to-SQL task: its examples, and their scores."""

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxft.errors import UserError
from jaxft.sql import hiding
from jaxft.sql.engines import addresses, dialect_of, open_engine
from jaxft.sql.engines.addresses import Address
from jaxft.sql.engines.base import Limits
from jaxft.sql.execution import QueryResult
from jaxft.system import cache
from jaxft.tasks import caveats
from jaxft.tasks.base import Beginning, Context, Example, Json, ReportLayout, Rules, Score
from jaxft.tasks.batches import ExampleBatch, ExampleBatches, RunAll, run_here
from jaxft.tasks.bird import metrics, prompt, question_files, scoring
from jaxft.tasks.bird.answers import SqlRules, query_in
from jaxft.tasks.bird.examples import ExampleMaker, Snapshot
from jaxft.tasks.bird.metrics import DIFFICULTIES
from jaxft.tasks.bird.mixing import MixedSplits
from jaxft.tasks.bird.options import BirdOptions, optional_path
from jaxft.tasks.bird.question_files import Question
from jaxft.tasks.bird.splits import by_database

_EXAMPLES_VERSION = 4  # Raise it when the same files would give other examples.
_QUESTIONS_AT_ONCE = 2048
_MOST_OWN_DATABASES = 200  # A table about more is a published collection, such as SynSQL, and stands still.
_UNUSED = "exclude_columns has {}, which matches no column. Write TABLE.COLUMN."


def _warn(message: str) -> None:
    from jaxft.system import terminal  # Here, so that `jaxft score` starts quickly.

    terminal.warn(message)


def _database_of(example: Example) -> Address:
    return addresses.locate(example.info["database"])


def _query(example: Example, answer: str) -> str:
    return query_in(answer, _database_of(example))


@dataclasses.dataclass(kw_only=True)
class BirdTask(BirdOptions):
    """Text-to-SQL. `path` holds BIRD, Spider or a table of questions; empty, it means the embedded sample."""

    gives_partial_credit = True
    rules_key = "constrain"
    kept_keys = ("narrow_values",)
    report_layout = ReportLayout(
        first_groups=DIFFICULTIES, reference_title="Gold SQL", answer_field="sql", hidden_fields=("database",)
    )

    def starts_at(self) -> str:
        # Without the punctuation, which tokenizers join to what follows it.
        dialect = dialect_of(self._database).name
        return prompt.instruction(dialect) if self.prompt == "create_table" and not self.template else ""

    def write_examples(self, beginning: Beginning) -> Json:
        if not self.written:
            return {}
        from jaxft.tasks.bird import generated  # Here, so that `jaxft score` starts quickly.

        self.check_files()
        database = self._splits.sole_database
        if database and (unused := self._check_databases([database])):
            raise UserError(_UNUSED.format(min(unused)))
        own = MixedSplits(self._splits, self.exclude_columns, {})
        return generated.write(own, self.written, optional_path(self.queries), beginning)

    def take_snapshot(self, kept: Json, is_finished: bool) -> Json:
        """A `Snapshot` of each of the user's own databases. A finished run's ends with a change of schema."""
        groups: dict[Address, list[Question]] = {}
        mixed = self._mixed("train")
        written = [*mixed.written("train"), *mixed.written("validation")]
        try:
            for question in itertools.chain(self._splits.own_questions(), written):
                groups.setdefault(question.database, []).extend([question] if self.matched_values else [])
                if len(groups) > _MOST_OWN_DATABASES:
                    return {}
        except UserError:
            return {}  # `examples` reports it, unless a subclass reads its files in another way.
        maker = self._maker
        snapshots = {}
        for database, questions in groups.items():
            key = maker.snapshot_key(database)
            old = Snapshot.from_json(kept[key]) if key in kept else None
            if old and is_finished and old.structure != maker.snapshot(database, [], None).structure:
                old = None
            snapshots[key] = dataclasses.asdict(maker.snapshot(database, questions, old))
        return snapshots

    def fingerprint(self, split: str) -> Any:
        """None for a server, since nothing says when its contents change."""
        if not self.path or not isinstance(self._database, Path | None):
            return None
        if self._database:
            open_engine(self._database)  # Says so if it is missing.
        stamps = [addresses.file_stamps(path) for path in self._splits.files(split)]
        return cache.digest([_EXAMPLES_VERSION, stamps, self.source_snapshot, self._mixed(split).pairs])

    def examples(self, split: str, context: Context) -> Iterator[Example]:
        yield from self.batches(split, context, run_here).examples(context)

    def batches(self, split: str, context: Context, run: RunAll) -> ExampleBatches:
        questions = self._mixed(split).questions(split, context.notes)
        groups = by_database(questions)
        unused = self._check_databases(groups) if groups else set()
        if unused and split != "train":  # The pattern may be for a database that only training has.
            with contextlib.suppress(UserError):
                unused &= self._check_databases(by_database(self._splits.questions("train", Counter())))
        if unused:
            raise UserError(_UNUSED.format(min(unused)))

        def each() -> Iterator[ExampleBatch]:
            maker = self._maker
            for database, places in groups.items():
                stored = self.source_snapshot.get(maker.snapshot_key(database))
                kept = Snapshot.from_json(stored) if stored else None
                for first in range(0, len(places), _QUESTIONS_AT_ONCE):
                    part = list(places[first : first + _QUESTIONS_AT_ONCE])
                    yield ExampleBatch(
                        part, functools.partial(maker.examples, list(questions.select(part)), kept)
                    )

        return ExampleBatches(len(questions), each(), are_in_order=False)

    def _mixed(self, split: str) -> MixedSplits:
        if split == "test":  # It is never generated, so nothing need be written for it.
            return MixedSplits(self._splits, self.exclude_columns, {})
        # Outside a command, nothing has had the questions written yet.
        self.written_examples = self.written_examples or self.write_examples(Beginning())
        return MixedSplits(self._splits, self.exclude_columns, self.written_examples)

    @property
    def _maker(self) -> ExampleMaker:
        return ExampleMaker(
            **{each.name: getattr(self, each.name) for each in dataclasses.fields(ExampleMaker)}
        )

    @functools.cached_property
    def _checked(self) -> set[Address]:
        return set()

    def _check_databases(self, databases: Iterable[Address]) -> set[str]:
        """Warns of each server's role, once. Returns the patterns of `exclude_columns` that match in none."""
        unused = set(self.exclude_columns)
        for database in databases:
            if not isinstance(database, Path) and database not in self._checked:
                self._checked.add(database)
                if warning := open_engine(database).warning():
                    _warn(warning)
            if unused:
                unused &= hiding.exclusion(database, self.exclude_columns).unused
        return unused

    def ask(self, database: Address | str, question: str, evidence: str, context: Context) -> Example:
        """A question about any database, with the prompt that training would give it and no answer."""
        database = addresses.locate(database)
        if not question.strip():
            raise UserError(f"The question is empty. Ask something about {database}.")
        for pattern in sorted(self._check_databases([database])):
            if hiding.exclusion(database, self.exclude_columns).is_mistyped(pattern):
                raise UserError(_UNUSED.format(pattern))
            _warn(_UNUSED.format(pattern))  # It may be for another database.
        asked = Question(0, database.stem, database, question.strip(), evidence.strip())
        snapshot = self._maker.snapshot(database, [asked], None)
        example = next(self._maker.examples([asked], snapshot, context))
        if isinstance(database, addresses.Server):  # So that the constraint follows the prompt's schema.
            return dataclasses.replace(example, info={**example.info, "structure": snapshot.structure})
        return example

    def _scorer(self, example: Example) -> scoring.ByExecution | scoring.ByText:
        return scoring.scorer(_database_of(example), Limits(seconds=self.timeout), self.r_ves)

    def score(self, example: Example, prediction: str) -> Score:
        *asked, gold = example.messages
        sql = _query(example, prediction)
        score = self._scorer(example).score(gold["content"], sql)
        details = dict(score.details)
        if details["outcome"] != "correct":
            details["prompt"] = "\n\n".join(turn["content"] for turn in asked)
        why_withheld = functools.partial(hiding.why_withheld, self.exclude_columns, _database_of(example))
        if "gold_result" in details and why_withheld(gold["content"]):
            del details["gold_result"]
        last_run = gold["content"] if details["outcome"] == "gold_failed" else sql
        has_output = details["error"] or "predicted_result" in details
        if has_output and (reason := why_withheld(last_run)):
            details.pop("predicted_result", None)
            details["error"] = reason
        return Score(score.values, details)

    def reward(self, example: Example, prediction: str) -> float:
        """1 for the right rows, 0.1 for any other query that runs, and otherwise 0."""
        return self._scorer(example).reward(example.messages[-1]["content"], _query(example, prediction))

    def decoding_rules(self, example: Example) -> Rules | None:
        if not self.constrain:
            return None
        return SqlRules(_database_of(example), self.exclude_columns, example.info.get("structure", ""))

    def vote(self, example: Example, answers: Sequence[str]) -> str:
        """The first answer whose result has the most votes. A failure has none, and an empty result less."""
        return answers[self._scorer(example).vote([_query(example, answer) for answer in answers])]

    def run(self, example: Example, prediction: str, most_rows: int) -> QueryResult:
        """Executes the SQL in a generated answer, under the guards of scoring."""
        sql = _query(example, prediction)
        if reason := hiding.why_withheld(self.exclude_columns, _database_of(example), sql):
            return QueryResult(sql, [], [], 0, reason)
        return self._scorer(example).run(sql, most_rows)

    def summarize(self, examples: Sequence[Example], scores: Sequence[Score]) -> dict[str, float]:
        if warning := metrics.empty_gold_warning(scores):
            _warn(warning)
        figures = metrics.means(scores) | {"constrained": int(bool(self.constrain))}
        aimed_at = {*self.written_examples.get("aimed_at", ())}
        flattering = {
            caveats.GENERATED: sum("generated" in example.info for example in examples),
            caveats.AIMED_AT: sum(example.info.get("question") in aimed_at for example in examples),
        }
        figures |= {name: count for name, count in flattering.items() if count}
        groups = metrics.by_difficulty([example.info["difficulty"] for example in examples], scores)
        for name in self.metrics:
            figures |= {f"{name}/{label}": metrics.means(group)[name] for label, group in groups.items()}
        failures = metrics.count_failures(
            scores, metrics.COMMON_FAILURES[: 2 if "compiles" in figures else None]
        )
        return figures | {f"failures/{kind}": count for kind, count in failures.items()}

    def write_predictions(self, stem: Path, examples: Sequence[Example], predictions: Sequence[str]) -> None:
        pairs = sorted(zip(examples, predictions, strict=True), key=lambda pair: pair[0].info["index"])
        entries = (
            question_files.Prediction(
                str(example.info["index"]), _query(example, text), example.info["db_id"]
            )
            for example, text in pairs
        )
        question_files.write_predictions(Path(f"{stem}.bird.json"), entries)
