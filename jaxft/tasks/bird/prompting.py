"""From a database and the task's options to its questions' prompts."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from jaxft.sql import hiding
from jaxft.sql.engines import dialect_of, kind_of, open_engine
from jaxft.sql.values import Match, match_values
from jaxft.tasks.base import Context
from jaxft.tasks.bird.descriptions import describe
from jaxft.tasks.bird.fitting import Prompter, SchemaFitter
from jaxft.tasks.bird.prompt import Compact, CreateTable, Detail, Style, Turns
from jaxft.tasks.bird.question_files import Question


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prompting:
    """Its fields are those of `BirdTask`."""

    prompt: str
    template: str
    evidence: bool
    descriptions: bool
    example_values: int
    matched_values: int
    exclude_columns: Sequence[str]
    encoding: str

    def prompts(self, questions: Sequence[Question], context: Context) -> list[Turns]:
        """For questions that are all about one database."""
        engine = open_engine(database := questions[0].database)
        style: Style = CreateTable(dialect_of(database), engine.quote)
        detail = Detail(descriptions=True, values=self.example_values)
        if self.template:
            from jaxft.tasks.bird.templated import Templated  # Here, since it needs Jinja.

            style = Templated(dialect_of(database), engine.quote, template=self.template)
        elif self.prompt == "compact":
            style, detail = Compact(questions[0].db_id, self.evidence, engine.quote), Detail()
        tables = engine.schema(detail.values)
        if self.descriptions and isinstance(database, Path) and kind_of(database) == "sqlite":
            tables = describe(tables, database, context.notes, self.encoding)
        tables = hiding.without(self.exclude_columns, engine.quote, tables)
        matches: list[list[Match]] = [[] for _ in questions]
        if self.matched_values:
            texts = [f"{question.question}\n{question.evidence}" for question in questions]
            matches = match_values(database, tables, texts, self.matched_values)
        fitter = SchemaFitter(tables, style, detail, context.count_tokens)
        return Prompter(fitter, context).prompts(questions, matches)
