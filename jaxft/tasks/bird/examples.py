"""From questions to examples, by way of a snapshot of what their prompts show of the database."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxft.sql import hiding
from jaxft.sql.engines import dialect_of, open_engine
from jaxft.sql.engines.addresses import Address
from jaxft.sql.engines.schema import Column, ForeignKey, Table
from jaxft.sql.mentions import MentionFinder
from jaxft.sql.values import Match, match_values
from jaxft.system import cache
from jaxft.tasks.base import Context, Example
from jaxft.tasks.bird.answers import in_form
from jaxft.tasks.bird.descriptions import describe
from jaxft.tasks.bird.fitting import PromptFitter
from jaxft.tasks.bird.prompt import Compact, CreateTable, Detail, Hints, Style, Templated
from jaxft.tasks.bird.question_files import Question


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """All that some questions' prompts take from one database. It holds nothing that is excluded."""

    tables: list[Table]
    matches: dict[str, list[Match]]
    """The values that each question mentions, by the digest of its text."""
    notes: dict[str, int]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Snapshot":
        tables = []
        for table in stored["tables"]:
            columns = [Column(**column) for column in table["columns"]]
            keys = [ForeignKey(**key) for key in table["foreign_keys"]]
            tables.append(Table(**table | {"columns": columns, "foreign_keys": keys}))
        matches = {text: [Match(**match) for match in found] for text, found in stored["matches"].items()}
        return cls(tables, matches, stored["notes"])

    @property
    def structure(self) -> str:
        """A digest of the tables without their values."""
        tables = [dataclasses.asdict(table) for table in self.tables]
        for table in tables:
            for column in table["columns"]:
                del column["values"]
        return cache.digest(tables)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExampleMaker:
    """Its fields are those of `BirdTask` that shape an example."""

    prompt: str
    template: str
    evidence: bool
    descriptions: bool
    example_values: int
    matched_values: int
    matched_names: int
    narrow_values: bool
    exclude_columns: Sequence[str]
    encoding: str
    table_names: bool
    one_spelling: bool

    def snapshot_key(self, database: Address) -> str:
        """Names the database and the options that its snapshot depends on."""
        options = [self._value_count, self.matched_values, self.descriptions, sorted(self.exclude_columns)]
        return cache.digest([str(database.absolute()), options, self.narrow_values])

    def snapshot(self, database: Address, questions: Sequence[Question], kept: Snapshot | None) -> Snapshot:
        """A snapshot for these questions. Only what `kept` lacks is read from the database."""
        kept = kept or self._read_tables(database)
        texts = map(self._mentions, questions if self.matched_values else ())
        lacking = {key: text for text in texts if (key := cache.digest(text)) not in kept.matches}
        if not lacking:
            return kept
        found = match_values(
            database, kept.tables, list(lacking.values()), self.matched_values, narrows=self.narrow_values
        )
        return dataclasses.replace(kept, matches=kept.matches | dict(zip(lacking, found, strict=True)))

    def examples(
        self, questions: Sequence[Question], kept: Snapshot | None, context: Context
    ) -> Iterator[Example]:
        """The examples for questions that are all about one database."""
        database = questions[0].database
        snapshot = self.snapshot(database, questions, kept)
        context.notes.update(snapshot.notes)
        questions = [self._as_trained(question) for question in questions]
        hints = list(self._hints(questions, snapshot))
        detail = Detail(descriptions=self.prompt != "compact", values=self._value_count)
        fitter = PromptFitter(snapshot.tables, self._style(questions[0]), detail, context)
        for question, turns in zip(questions, fitter.prompts(questions, hints), strict=True):
            thought = {"reasoning_content": question.reasoning} if question.reasoning else {}
            answer = [{"role": "assistant", "content": question.sql, **thought}] if question.sql else []
            info = {
                "index": question.index,
                "db_id": question.db_id,
                "question": question.question,
                "evidence": question.evidence,
                "difficulty": question.difficulty,
                "database": str(database.absolute()),
            }
            yield Example([*turns, *answer], info | ({"generated": True} if question.is_generated else {}))

    def _hints(self, questions: Sequence[Question], snapshot: Snapshot) -> Iterator[Hints]:
        dialect = dialect_of(questions[0].database)
        finder = MentionFinder(snapshot.tables, dialect) if self.matched_names else None
        for question in questions:
            matches = tuple(snapshot.matches.get(cache.digest(self._mentions(question)), ()))
            if finder:
                yield Hints(
                    matches, finder.find(question.question, question.evidence, matches, self.matched_names)
                )
            else:
                yield Hints(matches)

    @property
    def _value_count(self) -> int:
        return 0 if self.prompt == "compact" else self.example_values

    def _mentions(self, question: Question) -> str:
        """The text in which values are looked for."""
        return f"{question.question}\n{question.evidence if self.evidence else ''}"

    def _read_tables(self, database: Address) -> Snapshot:
        tables = open_engine(database).schema(self._value_count)
        notes: Counter[str] = Counter()
        if self.descriptions:
            tables = describe(tables, database, notes, self.encoding)
        return Snapshot(hiding.without(self.exclude_columns, database, tables), {}, dict(notes))

    def _as_trained(self, question: Question) -> Question:
        sql = question.sql and in_form(
            question.sql, question.database, table_names=self.table_names, one_spelling=self.one_spelling
        )
        return dataclasses.replace(question, sql=sql, evidence=question.evidence if self.evidence else "")

    def _style(self, question: Question) -> Style:
        dialect = dialect_of(question.database)
        if self.template:
            return Templated(dialect, template=self.template)
        if self.prompt == "compact":
            return Compact(question.db_id, self.evidence, dialect)
        return CreateTable(dialect)
