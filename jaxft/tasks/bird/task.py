"""The text-to-SQL task: its options, its examples, and their scores."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from jaxft.errors import UserError
from jaxft.sql import execution
from jaxft.sql.execution import QueryResult
from jaxft.sql.sqlite import SCANNED_ROWS, read_schema
from jaxft.sql.values import Match, match_values
from jaxft.sql.worker import Limits
from jaxft.system import cache
from jaxft.tasks.base import Context, Example, ReportLayout, Rules, Score, Task
from jaxft.tasks.bird import layout, metrics, prompt, question_files
from jaxft.tasks.bird.answers import SqlRules, in_form, query_in, repairer_of
from jaxft.tasks.bird.descriptions import describe
from jaxft.tasks.bird.fitting import Prompter, SchemaFitter
from jaxft.tasks.bird.layout import sample_folder
from jaxft.tasks.bird.metrics import DIFFICULTIES
from jaxft.tasks.bird.prompt import INSTRUCTION, Detail
from jaxft.tasks.bird.splits import Splits

_REWARDS = {"correct": 1.0, "wrong_rows": 0.1}


def _path(name: str) -> Path | None:
    return Path(name).expanduser() if name else None


@dataclasses.dataclass(kw_only=True)
class BirdTask(Task):
    """Text-to-SQL. `path` holds BIRD, Spider or a table of questions; empty, it means the embedded sample."""

    test_path: str = ""
    """The questions of the test split, which need no gold SQL."""
    prompt: Literal["create_table", "compact"] = "create_table"
    """How the schema is written. "compact" is the BIRD paper's input for T5."""
    evidence: bool = True
    """Put each question's evidence in the prompt."""
    descriptions: bool = False
    """Put the columns' descriptions in the prompt."""
    example_values: int = 2
    """Values shown for each column; 0 shows none."""
    matched_values: int = 0
    """The most cell values to show that the question mentions; 0 shows none."""
    table_names: bool = False
    """Train on queries that write a table's name in place of an alias such as T1."""
    tables_first: bool = False
    """Train on queries that follow a comment with their tables' names."""
    constrain: bool = False
    """Generate only SQL that compiles against the database."""
    holdout: float | None = None
    """The share of the train questions to validate on. Unset: 0.2 for a table without `validation_path`."""
    holdout_databases: int = 0
    """Train databases to validate on instead of dev, which then becomes the test split."""
    train_fraction: float = 1.0
    """The share of the train split to use."""
    r_ves: bool = False
    """Also score the speed of correct queries, by running each 100 times."""
    timeout: float = 30.0
    """Seconds that the gold query and the prediction may take together."""

    metrics: ClassVar[tuple[str, ...]] = metrics.METRICS
    report_layout = ReportLayout(
        first_groups=DIFFICULTIES, reference_title="Gold SQL", answer_field="sql", hidden_fields=("database",)
    )

    def __post_init__(self) -> None:
        if not 0 <= self.example_values <= SCANNED_ROWS:
            raise UserError(f"example_values is {self.example_values}. Use 0 (none) to {SCANNED_ROWS}.")
        for name in ("matched_values", "holdout_databases"):
            if getattr(self, name) < 0:
                raise UserError(f"{name} is {getattr(self, name)}. Use 0 (none) or more.")
        if self.holdout is not None and not 0 <= self.holdout < 1:
            raise UserError(f"holdout is {self.holdout}. Use a share from 0 (none) to below 1, as in 0.2.")
        if self.holdout and self.holdout_databases:
            raise UserError(
                f"holdout is {self.holdout} and holdout_databases is {self.holdout_databases}. "
                "Set one of them to 0."
            )
        if not 0 < self.train_fraction <= 1:
            raise UserError(f"train_fraction is {self.train_fraction}. Use a share above 0, up to 1 (all).")
        if self.prompt not in ("create_table", "compact"):
            raise UserError(f"prompt is {self.prompt!r}. Use 'create_table' or 'compact'.")
        if self.prompt == "compact" and self.descriptions:
            raise UserError("The compact prompt has no descriptions. Set descriptions to False.")
        if not 0 < self.timeout < math.inf:
            raise UserError(f"timeout is {self.timeout}. Use a number of seconds above 0.")
        if self.r_ves:
            self.metrics = (*metrics.METRICS, "r_ves")  # type: ignore[misc]

    def notice(self) -> str:
        if self.path:
            return ""
        return (
            "This is a small model-written sample in BIRD's layout; its scores say nothing about BIRD.\n"
            "For the real thing, run `jaxft download-bird data/bird`, then\n"
            "train with `--config bird:full`, or add `--config.tasks.bird.path=DIR`."
        )

    def starts_at(self) -> str:
        # Without the punctuation, which tokenizers join to what follows it.
        return INSTRUCTION.rstrip(".\n") if self.prompt == "create_table" else ""

    def fingerprint(self, split: str) -> Any:
        """Only for a benchmark's train split, whose prompts take seconds to write."""
        root = _path(self.path)
        if split != "train" or not root or layout.is_own(root) or type(self) is not BirdTask:
            return None
        return [cache.file_stamp(path) for path in layout.require_split(root, split).contents()]

    def examples(self, split: str, context: Context) -> Iterator[Example]:
        splits = Splits(
            root=_path(self.path) or sample_folder(),
            validation=_path(self.validation_path),
            test=_path(self.test_path),
            holdout=self.holdout,
            holdout_databases=self.holdout_databases,
            train_fraction=self.train_fraction,
        )
        groups: dict[Path, list[question_files.Question]] = {}
        for question in splits.questions(split, context.notes):
            groups.setdefault(question.database, []).append(question)
        examples = [example for group in groups.values() for example in self._examples(group, context)]
        yield from sorted(examples, key=lambda example: example.info["index"])

    def ask(self, database: Path, question: str, evidence: str, context: Context) -> Example:
        """A question about any SQLite file, with the prompt that training would give it and no answer."""
        database = database.expanduser()
        if not os.path.isfile(database):
            raise UserError(f"The database {database} is not a file. Check the path.")
        if not question.strip():
            raise UserError(f"The question is empty. Ask something about {database}.")
        asked = question_files.Question(0, database.stem, database, question.strip(), evidence.strip())
        return next(self._examples([asked], context))

    def _examples(self, questions: Sequence[question_files.Question], context: Context) -> Iterator[Example]:
        """The examples for questions that are all about one database."""
        if not self.evidence:
            questions = [dataclasses.replace(question, evidence="") for question in questions]
        form = functools.partial(in_form, table_names=self.table_names, tables_first=self.tables_first)
        questions = [
            dataclasses.replace(each, sql=each.sql and form(each.sql, each.database)) for each in questions
        ]
        for question, text in zip(questions, self._prompts(questions, context), strict=True):
            thought = {"reasoning_content": question.reasoning} if question.reasoning else {}
            answer = [{"role": "assistant", "content": question.sql, **thought}] if question.sql else []
            info = {
                "index": question.index,
                "db_id": question.db_id,
                "question": question.question,
                "evidence": question.evidence,
                "difficulty": question.difficulty,
                "database": str(question.database.absolute()),
            }
            yield Example([{"role": "user", "content": text}, *answer], info)

    def _prompts(self, questions: Sequence[question_files.Question], context: Context) -> list[str]:
        path = questions[0].database
        style: prompt.Style = prompt.CreateTable()
        detail = Detail(descriptions=self.descriptions, values=self.example_values)
        if self.prompt == "compact":
            style, detail = prompt.Compact(questions[0].db_id, self.evidence), Detail()
        tables = read_schema(path, detail.values)
        if self.descriptions:
            tables = describe(tables, path, context.notes)
        matches: list[list[Match]] = [[] for _ in questions]
        if self.matched_values:
            texts = [f"{question.question}\n{question.evidence}" for question in questions]
            matches = match_values(path, tables, texts, self.matched_values)
        fitter = SchemaFitter(tables, style, detail, context.count_tokens)
        return Prompter(fitter, context).prompts(questions, matches)

    @property
    def _limits(self) -> Limits:
        return Limits(seconds=self.timeout)

    def score(self, example: Example, prediction: str) -> Score:
        database, gold_sql = Path(example.info["database"]), example.messages[-1]["content"]
        return metrics.score(database, gold_sql, query_in(prediction), self._limits, r_ves=self.r_ves)

    def reward(self, example: Example, prediction: str) -> float:
        """1 for the right rows, 0.1 for any other query that runs, and otherwise 0."""
        database, gold_sql = Path(example.info["database"]), example.messages[-1]["content"]
        if not (sql := query_in(prediction)) or repairer_of(database).error(sql):
            return 0.0  # BIRD's scoring lets an empty text, or a comment, pass as a query without rows.
        return _REWARDS.get(execution.judge(database, gold_sql, sql, self._limits).kind, 0.0)

    def decoding_rules(self, example: Example) -> Rules | None:
        return SqlRules(Path(example.info["database"])) if self.constrain else None

    def vote(self, example: Example, answers: Sequence[str]) -> str:
        """The first answer with the result that most share. Those that fail have no vote."""
        queries = [query_in(answer) for answer in answers]
        with metrics.timing if self.r_ves else contextlib.nullcontext():
            return answers[execution.vote(Path(example.info["database"]), queries, self._limits)]

    def run(self, example: Example, prediction: str, most_rows: int) -> QueryResult:
        """Executes the SQL in a generated answer, under the guards of scoring."""
        database = Path(example.info["database"])
        return execution.preview(database, query_in(prediction), most_rows, self._limits)

    def query_database(
        self,
        database: Path,
        question: str,
        evidence: str,
        context: Context,
        sample: Callable[..., Any],
        rows: int,
    ) -> QueryResult:
        example = self.ask(database, question, evidence, context)
        (answers,) = sample([example.messages], [self.decoding_rules(example)])
        return self.run(example, self.vote(example, answers), rows)

    def summarize(self, examples: Sequence[Example], scores: Sequence[Score]) -> dict[str, float]:
        if warning := metrics.empty_gold_warning(scores):
            from jaxft.system import terminal  # Here, since `jaxft score` needs only the standard library.

            terminal.warn(warning)
        figures = metrics.means(scores) | {"constrained": int(self.constrain)}
        groups = metrics.by_difficulty([example.info["difficulty"] for example in examples], scores)
        for name in self.metrics:
            figures |= {f"{name}/{label}": metrics.means(group)[name] for label, group in groups.items()}
        return figures | {f"failures/{kind}": count for kind, count in metrics.count_failures(scores).items()}

    def write_predictions(self, stem: Path, examples: Sequence[Example], predictions: Sequence[str]) -> None:
        pairs = sorted(zip(examples, predictions, strict=True), key=lambda pair: pair[0].info["index"])
        entries = (
            question_files.Prediction(str(example.info["index"]), query_in(text), example.info["db_id"])
            for example, text in pairs
        )
        question_files.write_predictions(Path(f"{stem}.bird.json"), entries)
