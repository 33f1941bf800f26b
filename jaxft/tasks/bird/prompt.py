"""The text that the model reads: a schema and a question, in one of two styles."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Protocol

from jaxft.sql.schema import Column, ForeignKey, Table
from jaxft.sql.sqlite import quote
from jaxft.sql.values import Match

INSTRUCTION = "Answer with one SQLite query.\n"


@dataclasses.dataclass(frozen=True)
class Detail:
    """How much the schema's text says about each column."""

    descriptions: bool = False
    values: int = 0
    types: bool = True


def _names(names: Iterable[str]) -> str:
    return "(" + ", ".join(map(quote, names)) + ")"


def _reference(key: ForeignKey) -> str:
    return f"REFERENCES {quote(key.table)}{_names(key.targets) if key.targets else ''}"


def literal(value: str | int | float) -> str:
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else repr(value)


def column_definition(table: Table, column: Column, detail: Detail) -> str:
    words = [quote(column.name)]
    if detail.types and column.type:
        words.append(column.type.lower())  # Lower case takes fewer tokens.
    if table.primary_key == [column.name]:
        words.append("PRIMARY KEY")
    words += [_reference(key) for key in table.foreign_keys if key.columns == [column.name]]
    return " ".join(words)


def _comment(table: Table, column: Column, detail: Detail) -> str:
    values = column.values[: detail.values]
    if column.name in table.key_columns and all(isinstance(value, int) for value in values):
        values = []  # Row numbers tell the model nothing.
    parts = [", ".join(map(literal, values)), column.description if detail.descriptions else ""]
    return " -- " + " | ".join(filter(None, parts)) if any(parts) else ""


class Style(Protocol):
    def schema(self, tables: Sequence[Table], detail: Detail) -> str: ...

    def table(self, table: Table, detail: Detail) -> str:
        """What one table adds to `schema`."""

    def column(self, table: Table, column: Column, detail: Detail) -> str:
        """What one column adds to `table`."""

    def around(self, question: str, evidence: str, matches: Sequence[Match]) -> tuple[str, str]:
        """The text before the schema and the text after it."""


def _conditions(matches: Sequence[Match]) -> str:
    return ", ".join(
        f"{quote(match.table)}.{quote(match.column)} = {literal(match.value)}" for match in matches
    )


class CreateTable:
    """The schema comes first, so that the questions on a database share it."""

    def schema(self, tables: Sequence[Table], detail: Detail) -> str:
        return "".join(self.table(table, detail) for table in tables) + INSTRUCTION

    def table(self, table: Table, detail: Detail) -> str:
        lines = [
            (column_definition(table, each, detail), _comment(table, each, detail)) for each in table.columns
        ]
        if len(table.primary_key) > 1:
            lines.append((f"PRIMARY KEY {_names(table.primary_key)}", ""))
        for key in table.foreign_keys:
            if len(key.columns) > 1:
                lines.append((f"FOREIGN KEY {_names(key.columns)} {_reference(key)}", ""))
        body = "".join(
            f"{definition}{',' if place < len(lines) else ''}{comment}\n"
            for place, (definition, comment) in enumerate(lines, 1)
        )
        return f"CREATE TABLE {quote(table.name)} (\n{body});\n"

    def column(self, table: Table, column: Column, detail: Detail) -> str:
        return column_definition(table, column, detail) + ",\n"

    def around(self, question: str, evidence: str, matches: Sequence[Match]) -> tuple[str, str]:
        values = f"Values: {_conditions(matches)}\n" if matches else ""
        hint = f"Evidence: {evidence}\n" if evidence else ""
        return "", f"{values}{hint}Question: {question}"


@dataclasses.dataclass(frozen=True)
class Compact:
    """The BIRD paper's input for T5. It has names only, at any level of detail."""

    db_id: str
    has_evidence: bool

    def schema(self, tables: Sequence[Table], detail: Detail) -> str:
        return f"| {self.db_id.lower()}" + "".join(self.table(table, detail) for table in tables)

    def table(self, table: Table, detail: Detail) -> str:
        return f" | {table.name} : {' , '.join(column.name for column in table.columns)}".lower()

    def column(self, table: Table, column: Column, detail: Detail) -> str:
        return f" , {column.name.lower()}"

    def around(self, question: str, evidence: str, matches: Sequence[Match]) -> tuple[str, str]:
        hint = f" evidence: {evidence};" if self.has_evidence else ""
        # Matched values keep their case: they are then the only place that shows how a literal is spelled.
        values = f" ; values: {_conditions(matches)}" if matches else ""
        return f"{question} ;{hint} schema: ".lower(), values
