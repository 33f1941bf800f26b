"""The text-to-SQL task: its options, its examples, and their scores."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from jaxft.errors import UserError
from jaxft.readers.encodings import check_encoding
from jaxft.sql import addresses, hiding
from jaxft.sql.addresses import Address
from jaxft.sql.engine import Limits
from jaxft.sql.engines import dialect_of, kind_of, open_engine
from jaxft.sql.execution import QueryResult
from jaxft.sql.schema import SCANNED_ROWS
from jaxft.system import cache
from jaxft.tasks.base import Context, Example, ReportLayout, Rules, Score, Task
from jaxft.tasks.batches import Batch, Batches, RunAll, run_here
from jaxft.tasks.bird import layout, metrics, prompt, question_files, scoring
from jaxft.tasks.bird.answers import SqlRules, in_form, query_in
from jaxft.tasks.bird.layout import sample_folder
from jaxft.tasks.bird.metrics import DIFFICULTIES
from jaxft.tasks.bird.prompting import Prompting
from jaxft.tasks.bird.splits import Splits, by_database

_QUESTIONS_AT_ONCE = 2048
_VALUES_NOTICE = (
    "Cell values from your database go into the prompts, and so can end up in the weights.\n"
    "To leave some out, set exclude_columns; for all, example_values=0 and matched_values=0."
)


def _warn(message: str) -> None:
    from jaxft.system import terminal  # Here, since `jaxft score` needs only the standard library.

    terminal.warn(message)


def _path(name: str) -> Path | None:
    return Path(name).expanduser() if name else None


def _database_of(example: Example) -> Address:
    return addresses.locate(example.info["database"])


def _query(example: Example, answer: str) -> str:
    return query_in(answer, dialect_of(_database_of(example)))


@dataclasses.dataclass(kw_only=True)
class BirdTask(Task):
    """Text-to-SQL. `path` holds BIRD, Spider or a table of questions; empty, it means the embedded sample."""

    test_path: str = ""
    """The questions of the test split, which need no gold SQL."""
    database: str = ""
    """What a table of questions is about: a SQLite or DuckDB file, `postgresql://...`, or a `.sql` dump."""
    exclude_columns: tuple[str, ...] = ()
    """Columns to keep out of the prompt with their values, such as `customer.email` or `audit.*`."""
    template: str = ""
    """A Jinja file with your own prompt and system turn. The config holds its text."""
    prompt: Literal["create_table", "compact"] = "create_table"
    """How the schema is written. "compact" is the BIRD paper's input for T5."""
    evidence: bool = True
    """Put each question's evidence in the prompt."""
    descriptions: bool = False
    """Put BIRD's column descriptions in the prompt. A database's own comments are always there."""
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
    encoding: str = ""
    """Of files that are not Unicode, such as `cp1251`. Empty: guessed, and shown."""

    metrics: ClassVar[tuple[str, ...]] = metrics.METRICS
    report_layout = ReportLayout(
        first_groups=DIFFICULTIES, reference_title="Gold SQL", answer_field="sql", hidden_fields=("database",)
    )

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        for name in ("path", "validation_path", "test_path"):
            if getattr(self, name).startswith("postgres") and addresses.is_remote(getattr(self, name)):
                raise UserError(f"{name} is for the questions. Give the server's URL as database.")
        if isinstance(server := self._database, addresses.Server):
            self.database = server.url  # So no password is in anything that is made from the config.
        if self.database and not self.path:
            raise UserError("database needs a table of questions about it. Give that as path.")
        if self.template:
            if self.prompt == "compact":
                raise UserError("template replaces the compact prompt. Leave one of them out.")
            from jaxft.tasks.bird.templated import read_template  # Here, since it needs Jinja.

            self.template = read_template(self.template)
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
        if self._database and kind_of(self._database) == "dump":
            if self.r_ves:
                raise UserError(f"r_ves times queries, and {self.database} has no rows. Set it to False.")
            self.metrics = scoring.TEXT_METRICS  # type: ignore[misc]

    def notice(self) -> str:
        if self.metrics == scoring.TEXT_METRICS:
            return "A dump has no rows, so answers are scored by their text, which misses some right ones."
        if self.path:
            is_own = self.database or layout.is_own(Path(self.path).expanduser())
            return _VALUES_NOTICE if is_own and (self.example_values or self.matched_values) else ""
        return (
            "This is a small model-written sample in BIRD's layout; its scores say nothing about BIRD.\n"
            "For the real thing, run `jaxft download-bird data/bird`, then\n"
            "train with `--config bird:full`, or add `--config.tasks.bird.path=DIR`."
        )

    def starts_at(self) -> str:
        # Without the punctuation, which tokenizers join to what follows it.
        dialect = dialect_of(self._database) if self._database else "SQLite"
        return prompt.instruction(dialect) if self.prompt == "create_table" and not self.template else ""

    def fingerprint(self, split: str) -> Any:
        """Only for a benchmark's train split. A subclass may depend on more than the files."""
        root = _path(self.path)
        is_benchmark = root and not self.database and not layout.is_own(root)
        return self.batches_key(split) if split == "train" and is_benchmark else None

    def batches_key(self, split: str) -> Any:
        """None for a server, since nothing says when its contents change."""
        if type(self) is not BirdTask or not self.path or not isinstance(self._database, Path | None):
            return None
        if self._database:
            open_engine(self._database)  # Says so if it is missing.
        return cache.digest([cache.file_stamp(path) for path in self._splits.files(split)])

    def examples(self, split: str, context: Context) -> Iterator[Example]:
        yield from self.batches(split, context, run_here).examples(context)

    def batches(self, split: str, context: Context, run: RunAll) -> Batches:
        questions = self._splits.questions(split, context.notes)
        groups = by_database(questions)
        if groups and (split == "train" or self.database) and (problem := self._check_databases([*groups])):
            raise UserError(problem)
        parts = (
            list(places[first : first + _QUESTIONS_AT_ONCE])
            for places in groups.values()
            for first in range(0, len(places), _QUESTIONS_AT_ONCE)
        )
        each = (
            Batch(part, functools.partial(self._examples, list(questions.select(part)))) for part in parts
        )
        return Batches(len(questions), each, are_in_order=False)

    @property
    def _splits(self) -> Splits:
        return Splits(
            root=_path(self.path) or sample_folder(),
            validation=_path(self.validation_path),
            test=_path(self.test_path),
            holdout=self.holdout,
            holdout_databases=self.holdout_databases,
            train_fraction=self.train_fraction,
            database=self._database,
            encoding=self.encoding,
        )

    @functools.cached_property
    def _checked(self) -> set[Address]:
        return set()

    def _check_databases(self, databases: Sequence[Address]) -> str:
        """Warns of each one's role, once. Returns what is wrong with `exclude_columns`."""
        unused = {*self.exclude_columns}
        for database, engine in zip(databases, map(open_engine, databases), strict=True):
            if database not in self._checked and (warning := engine.warning()):
                _warn(warning)
            if not isinstance(database, Path):
                self._checked.add(database)
            unused &= hiding.unused([*unused], engine.quote, engine.schema(0)) if unused else set()
        return (
            f"exclude_columns has {min(unused)}, which matches no column. Write TABLE.COLUMN."
            if unused
            else ""
        )

    def ask(self, database: Address | str, question: str, evidence: str, context: Context) -> Example:
        """A question about any database, with the prompt that training would give it and no answer."""
        database = addresses.locate(database)
        if not question.strip():
            raise UserError(f"The question is empty. Ask something about {database}.")
        if problem := self._check_databases([database]):  # The patterns may be for another database.
            _warn(problem)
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
        prompting = Prompting(
            **{each.name: getattr(self, each.name) for each in dataclasses.fields(Prompting)}
        )
        for question, turns in zip(questions, prompting.prompts(questions, context), strict=True):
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
            yield Example([*turns, *answer], info)

    @property
    def _database(self) -> Address | None:
        return addresses.locate(self.database) if self.database else None

    def _scorer(self, example: Example) -> scoring.ByExecution | scoring.ByText:
        return scoring.scorer(_database_of(example), Limits(seconds=self.timeout), self.r_ves)

    def score(self, example: Example, prediction: str) -> Score:
        *asked, gold = example.messages
        score = self._scorer(example).score(gold["content"], _query(example, prediction))
        if score.details["outcome"] == "correct":
            return score
        return Score(
            score.values, {**score.details, "prompt": "\n\n".join(turn["content"] for turn in asked)}
        )

    def reward(self, example: Example, prediction: str) -> float:
        """1 for the right rows, 0.1 for any other query that runs, and otherwise 0."""
        return self._scorer(example).reward(example.messages[-1]["content"], _query(example, prediction))

    def decoding_rules(self, example: Example) -> Rules | None:
        return SqlRules(_database_of(example), self.exclude_columns) if self.constrain else None

    def vote(self, example: Example, answers: Sequence[str]) -> str:
        """The first answer with the result that most share. Those that fail have no vote."""
        return answers[self._scorer(example).vote([_query(example, answer) for answer in answers])]

    def run(self, example: Example, prediction: str, most_rows: int) -> QueryResult:
        """Executes the SQL in a generated answer, under the guards of scoring."""
        return self._scorer(example).run(_query(example, prediction), most_rows)

    def summarize(self, examples: Sequence[Example], scores: Sequence[Score]) -> dict[str, float]:
        if warning := metrics.empty_gold_warning(scores):
            from jaxft.system import terminal  # Here, since `jaxft score` needs only the standard library.

            terminal.warn(warning)
        figures = metrics.means(scores) | {"constrained": int(self.constrain)}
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
