"""The text-to-SQL task's options: their checks, the files that they name, and which an export carries."""

import dataclasses
import math
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar, Literal

from jaxft.errors import UserError
from jaxft.readers.encodings import check_encoding
from jaxft.sql.engines import addresses, kind_of, require_present
from jaxft.sql.engines.addresses import Address
from jaxft.sql.engines.schema import SCANNED_ROWS
from jaxft.tasks.base import Json, Task
from jaxft.tasks.bird import layout, metrics, prompt, scoring
from jaxft.tasks.bird.layout import sample_folder
from jaxft.tasks.bird.splits import QuestionSplits

_EXPORTED = (
    "prompt",
    "template",
    "evidence",
    "descriptions",
    "example_values",
    "matched_values",
    "matched_names",
    "narrow_values",
    "exclude_columns",
    "constrain",
    "timeout",
    "encoding",
)
_NO_DATABASE = (
    "Name the database to write questions about: --config.tasks.bird.database=shop.sqlite. "
    "It may be a SQLite or DuckDB file, or a PostgreSQL URL."
)
_WRITTEN_NOTICE = (
    "Training includes generated questions, which jaxft writes from your database's rows.\n"
    "Cell values go into them and into the prompts, and so can end up in the weights.\n"
    "To leave some out, set exclude_columns."
)
_VALUES_NOTICE = (
    "Cell values from your database go into the prompts, and so can end up in the weights.\n"
    "To leave some out, set exclude_columns; for all, example_values=0 and matched_values=0."
)


def optional_path(name: str) -> Path | None:
    return Path(name).expanduser() if name else None


@dataclasses.dataclass(kw_only=True)
class BirdOptions(Task):
    """The keys of `BirdTask`."""

    test_path: str = ""
    """The questions of the test split, which need no gold SQL."""
    database: str = ""
    """What a table of questions is about: a SQLite or DuckDB file, `postgresql://...`, or a `.sql` dump."""
    written: int | Literal["auto"] = 0
    """How many generated questions join the train split. `auto` follows the schema and your own questions."""
    queries: str = ""
    """A log or a file of your saved queries, which generated questions vary and put into words."""
    exclude_columns: tuple[str, ...] = ()
    """Columns whose values are never shown or stored, such as `customer.email` or `audit.*`."""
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
    matched_names: int = 0
    """The most columns to list that the question mentions, with the joins between them; 0 lists none."""
    narrow_values: bool = True
    """Where a question or its evidence says `column = 'value'`, match that value in no other column."""
    table_names: bool = False
    """Train on queries that write a table's name in place of an alias such as T1."""
    one_spelling: bool = False
    """Train on queries that are all spelled alike, with names as the prompt shows them."""
    constrain: bool | None = None
    """Generate only SQL that compiles against the database. Unset: on wherever the model allows it."""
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
    unconstrained_metric = "unconstrained_accuracy"

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        for name in ("path", "validation_path", "test_path"):
            if addresses.is_server(getattr(self, name)):
                raise UserError(f"{name} is for the questions. Give the server's URL as database.")
        if isinstance(server := self._database, addresses.Server):
            self.database = server.url  # So no password is in anything that is made from the config.
        if self.written != "auto" and self.written < 0:
            raise UserError(f"written is {self.written}. Use auto, 0 (none) or more.")
        if self.database and not (self.path or self.written):
            raise UserError(
                f"database needs a table of questions about it. Give that as path. {layout.NO_QUESTIONS}"
            )
        if self.queries and not self.written:
            raise UserError("queries is for generated questions, and written is 0. Set it to auto.")
        if self.holdout_databases and self.written and not self.path:
            raise UserError("Generated questions are about one database. Set holdout_databases to 0.")
        if self.template:
            if self.prompt == "compact":
                raise UserError("template replaces the compact prompt. Leave one of them out.")
            self.template = prompt.read_template(self.template)
        if not 0 <= self.example_values <= SCANNED_ROWS:
            raise UserError(f"example_values is {self.example_values}. Use 0 (none) to {SCANNED_ROWS}.")
        for name in ("matched_values", "matched_names", "holdout_databases"):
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
        if self._database and not kind_of(self._database).has_rows:
            if self.r_ves:
                raise UserError(f"r_ves times queries, and {self.database} has no rows. Set it to False.")
            self.metrics = scoring.TEXT_METRICS  # type: ignore[misc]
            self.unconstrained_metric = "unconstrained_exact_match"  # type: ignore[misc]

    def check_files(self) -> None:
        if self.written and not (self.path or self.database):
            raise UserError(_NO_DATABASE)
        if self.database and (root := optional_path(self.path)) and not root.exists():
            raise UserError(f"{root} does not exist. Give your questions as path. {layout.NO_QUESTIONS}")
        for path in filter(None, map(optional_path, (self.path, self.validation_path))):
            if not path.is_file():
                layout.require_folder(path)
        if self._database:
            require_present(self._database)

    def notice(self) -> str:
        if self.metrics == scoring.TEXT_METRICS:
            return "A dump has no rows, so answers are scored by their text, which misses some right ones."
        if self.written and (not self.written_examples or self.written_examples["train"]):
            return _WRITTEN_NOTICE
        if self.path:
            is_own = self.database or layout.is_own(Path(self.path).expanduser())
            return _VALUES_NOTICE if is_own and (self.example_values or self.matched_values) else ""
        return (
            "This is a small model-written sample in BIRD's layout; its scores say nothing about BIRD.\n"
            "For the real thing, run `jaxft download-bird data/bird`, then\n"
            "train with `--config bird:full`, or add `--config.tasks.bird.path=DIR`."
        )

    def options_to_export(self, recorded: Iterable[Json]) -> Json:
        """The options of the run's first text-to-SQL task, with the columns that any such task excludes."""
        tasks = [task for task in recorded if {"example_values", "holdout_databases"} <= task.keys()]
        if not tasks:
            return {}
        excluded = dict.fromkeys(pattern for task in tasks for pattern in task.get("exclude_columns", ()))
        options = {name: tasks[0][name] for name in _EXPORTED if name in tasks[0]}
        return options | {"exclude_columns": list(excluded)}

    def accepts_exported(self, options: Json) -> bool:
        """An export's template must be its text, and not the name of a file to read."""
        return options.keys() <= set(_EXPORTED) and "{{" in str(options.get("template") or "{{")

    @property
    def _database(self) -> Address | None:
        return addresses.locate(self.database) if self.database else None

    @property
    def _splits(self) -> QuestionSplits:
        return QuestionSplits(
            root=optional_path(self.path) or (None if self.written else sample_folder()),
            validation=optional_path(self.validation_path),
            test=optional_path(self.test_path),
            holdout=self.holdout,
            holdout_databases=self.holdout_databases,
            train_fraction=self.train_fraction,
            database=self._database,
            encoding=self.encoding,
            writes=bool(self.written),
        )
