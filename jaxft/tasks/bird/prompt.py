"""The text that the model reads: a schema and a question, in one of two styles."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Protocol

from jaxft.sql import sqlite
from jaxft.sql.hiding import Quote
from jaxft.sql.schema import Column, ForeignKey, Table
from jaxft.sql.values import Match

Turns = list[dict[str, str]]


def instruction(dialect: str) -> str:
    return f"Answer with one {dialect} query"


@dataclasses.dataclass(frozen=True)
class Detail:
    """How much the schema's text says about each column."""

    descriptions: bool = False
    values: int = 0
    types: bool = True


def _names(names: Iterable[str], quote: Quote) -> str:
    return "(" + ", ".join(map(quote, names)) + ")"


def _reference(key: ForeignKey, quote: Quote) -> str:
    return f"REFERENCES {quote(key.table)}{_names(key.targets, quote) if key.targets else ''}"


def literal(value: str | int | float) -> str:
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else repr(value)


def _definition(table: Table, column: Column, detail: Detail, quote: Quote) -> str:
    words = [quote(column.name)]
    if detail.types and column.type:
        words.append(column.type.lower())  # Lower case takes fewer tokens.
    if table.primary_key == [column.name]:
        words.append("PRIMARY KEY")
    words += [_reference(key, quote) for key in table.foreign_keys if key.columns == [column.name]]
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

    def turns(self, schema: str, question: str, evidence: str, matches: Sequence[Match]) -> Turns:
        """The whole prompt, around what `schema` gave."""


def conditions(matches: Sequence[Match], quote: Quote) -> str:
    return ", ".join(
        f"{quote(match.table)}.{quote(match.column)} = {literal(match.value)}" for match in matches
    )


@dataclasses.dataclass(frozen=True)
class CreateTable:
    """The schema comes first, so that the questions on a database share it."""

    dialect: str = "SQLite"
    quote: Quote = sqlite.quote

    def schema(self, tables: Sequence[Table], detail: Detail) -> str:
        return "".join(self.table(table, detail) for table in tables) + instruction(self.dialect) + ".\n"

    def table(self, table: Table, detail: Detail) -> str:
        lines = [
            (_definition(table, each, detail, self.quote), _comment(table, each, detail))
            for each in table.columns
        ]
        if len(table.primary_key) > 1:
            lines.append((f"PRIMARY KEY {_names(table.primary_key, self.quote)}", ""))
        for key in table.foreign_keys:
            if len(key.columns) > 1:
                lines.append(
                    (f"FOREIGN KEY {_names(key.columns, self.quote)} {_reference(key, self.quote)}", "")
                )
        body = "".join(
            f"{definition}{',' if place < len(lines) else ''}{comment}\n"
            for place, (definition, comment) in enumerate(lines, 1)
        )
        about = f" -- {table.description}" if detail.descriptions and table.description else ""
        return f"CREATE TABLE {self.quote(table.name)} ({about}\n{body});\n"

    def column(self, table: Table, column: Column, detail: Detail) -> str:
        return _definition(table, column, detail, self.quote) + ",\n"

    def turns(self, schema: str, question: str, evidence: str, matches: Sequence[Match]) -> Turns:
        values = f"Values: {conditions(matches, self.quote)}\n" if matches else ""
        hint = f"Evidence: {evidence}\n" if evidence else ""
        return [{"role": "user", "content": f"{schema}{values}{hint}Question: {question}"}]


@dataclasses.dataclass(frozen=True)
class Compact:
    """The BIRD paper's input for T5. It has names only, at any level of detail."""

    db_id: str
    has_evidence: bool
    quote: Quote = sqlite.quote

    def schema(self, tables: Sequence[Table], detail: Detail) -> str:
        return f"| {self.db_id.lower()}" + "".join(self.table(table, detail) for table in tables)

    def table(self, table: Table, detail: Detail) -> str:
        return f" | {table.name} : {' , '.join(column.name for column in table.columns)}".lower()

    def column(self, table: Table, column: Column, detail: Detail) -> str:
        return f" , {column.name.lower()}"

    def turns(self, schema: str, question: str, evidence: str, matches: Sequence[Match]) -> Turns:
        hint = f" evidence: {evidence};" if self.has_evidence else ""
        # Matched values keep their case: they are then the only place that shows how a literal is spelled.
        values = f" ; values: {conditions(matches, self.quote)}" if matches else ""
        return [{"role": "user", "content": f"{question} ;{hint} schema: ".lower() + schema + values}]
