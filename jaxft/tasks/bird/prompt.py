"""The text that the model reads: a schema and a question, in one of two styles or in the user's template."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jaxft.errors import UserError, first_line
from jaxft.readers import files
from jaxft.sql.engines.dialect import Dialect
from jaxft.sql.engines.schema import Column, ForeignKey, Table, shorten
from jaxft.sql.mentions import Mentions
from jaxft.sql.values import Match

if TYPE_CHECKING:
    import jinja2

Turns = list[dict[str, str]]
Quote = Callable[[str], str]

_VARIABLES = ("schema", "question", "evidence", "values", "names", "dialect")


def instruction(dialect: str) -> str:
    return f"Answer with one {dialect} query"


@dataclasses.dataclass(frozen=True)
class Detail:
    """How much the schema's text says about each column."""

    descriptions: bool = False
    values: int = 0
    types: bool = True


class Hints(NamedTuple):
    """What a question mentions of the database."""

    matches: Sequence[Match] = ()
    mentions: Mentions = Mentions()

    def names(self) -> str:
        """Lines to follow the question."""
        lines = {"Columns": ", ".join(self.mentions.columns), "Tables": self.mentions.tables}
        return "".join(f"\n{label}: {text}" for label, text in lines.items() if text)


def _names(names: Iterable[str], quote: Quote) -> str:
    return "(" + ", ".join(map(quote, names)) + ")"


def _reference(key: ForeignKey, quote: Quote) -> str:
    return f"REFERENCES {quote(key.table)}{_names(key.targets, quote) if key.targets else ''}"


def literal(value: str | int | float) -> str:
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else repr(value)


def _definition(table: Table, column: Column, detail: Detail, quote: Quote) -> str:
    words = [quote(column.name)]
    if detail.types and column.type:
        # Lower case takes fewer tokens, but a quoted name or label must stay as it is.
        kind = re.sub(r"""('[^']*'|"[^"]*")|\w+""", lambda part: part[1] or part[0].lower(), column.type)
        words.append(shorten(kind, len(kind)))
    if table.primary_key == [column.name]:
        words.append("PRIMARY KEY")
    words += [_reference(key, quote) for key in table.foreign_keys if key.columns == [column.name]]
    return " ".join(words)


def _comment(table: Table, column: Column, detail: Detail) -> str:
    values = column.values[: detail.values]
    if column.name in table.key_columns and all(isinstance(value, int) for value in values):
        values = []  # Row numbers tell the model nothing.
    listed = ", ".join(map(literal, values))
    if column.labels and detail.types:
        listed = "one of " + ", ".join(literal(shorten(label, len(label))) for label in column.labels)
    parts = [listed, column.description if detail.descriptions else ""]
    return " -- " + " | ".join(filter(None, parts)) if any(parts) else ""


def conditions(matches: Sequence[Match], quote: Quote) -> str:
    return ", ".join(
        f"{quote(match.table)}.{quote(match.column)} = {literal(match.value)}" for match in matches
    )


@dataclasses.dataclass(frozen=True)
class CreateTable:
    """The schema comes first, so that the questions on a database share it."""

    dialect: Dialect

    def schema(self, tables: Sequence[Table], detail: Detail) -> str:
        return "".join(self.table(table, detail) for table in tables) + instruction(self.dialect.name) + ".\n"

    def table(self, table: Table, detail: Detail) -> str:
        quote = self.dialect.quote
        lines = [
            (_definition(table, each, detail, quote), _comment(table, each, detail)) for each in table.columns
        ]
        if len(table.primary_key) > 1:
            lines.append((f"PRIMARY KEY {_names(table.primary_key, quote)}", ""))
        for key in table.foreign_keys:
            if len(key.columns) > 1:
                lines.append((f"FOREIGN KEY {_names(key.columns, quote)} {_reference(key, quote)}", ""))
        body = "".join(
            f"{definition}{',' if place < len(lines) else ''}{comment}\n"
            for place, (definition, comment) in enumerate(lines, 1)
        )
        about = f" -- {table.description}" if detail.descriptions and table.description else ""
        return f"CREATE TABLE {quote(table.name)} ({about}\n{body});\n"

    def column(self, table: Table, column: Column, detail: Detail) -> str:
        return _definition(table, column, detail, self.dialect.quote) + ",\n"

    def turns(self, schema: str, question: str, evidence: str, hints: Hints) -> Turns:
        values = f"Values: {conditions(hints.matches, self.dialect.quote)}\n" if hints.matches else ""
        hint = f"Evidence: {evidence}\n" if evidence else ""
        return [{"role": "user", "content": f"{schema}{values}{hint}Question: {question}{hints.names()}"}]


@dataclasses.dataclass(frozen=True)
class Compact:
    """The BIRD paper's input for T5. It has names only, at any level of detail."""

    db_id: str
    has_evidence: bool
    dialect: Dialect

    def schema(self, tables: Sequence[Table], detail: Detail) -> str:
        return f"| {self.db_id.lower()}" + "".join(self.table(table, detail) for table in tables)

    def table(self, table: Table, detail: Detail) -> str:
        return f" | {table.name} : {' , '.join(column.name for column in table.columns)}".lower()

    def column(self, table: Table, column: Column, detail: Detail) -> str:
        return f" , {column.name.lower()}"

    def turns(self, schema: str, question: str, evidence: str, hints: Hints) -> Turns:
        hint = f" evidence: {evidence};" if self.has_evidence else ""
        # Matched values keep their case: they are then the only place that shows how a literal is spelled.
        values = f" ; values: {conditions(hints.matches, self.dialect.quote)}" if hints.matches else ""
        return [{"role": "user", "content": f"{question} ;{hint} schema: ".lower() + schema + values}]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Templated(CreateTable):
    template: str

    def schema(self, tables: Sequence[Table], detail: Detail) -> str:
        return "".join(self.table(table, detail) for table in tables).rstrip("\n")

    def turns(self, schema: str, question: str, evidence: str, hints: Hints) -> Turns:
        matched = conditions(hints.matches, self.dialect.quote)
        values = schema, question, evidence, matched, hints.names().strip(), self.dialect.name
        try:
            written = _compiled(self.template).make_module(dict(zip(_VARIABLES, values, strict=True)))
        except Exception as error:  # A template can raise anything.
            raise UserError(
                f"The template fails on the question {question!r:.80}: {first_line(error)}"
            ) from error
        system = str(getattr(written, "system", "")).strip()
        first = [{"role": "system", "content": system}] if system else []
        return [*first, {"role": "user", "content": str(written).strip()}]


Style = CreateTable | Compact
"""Each gives a schema's text, what one table or column adds to that, and the whole prompt's turns."""


def read_template(given: str) -> str:
    """The checked text of a template, which is `given` as a file or as that text."""
    import jinja2.meta

    is_text = "{{" in given
    text = given if is_text else files.read_text(Path(given).expanduser())
    name = "template" if is_text else given
    try:
        used = jinja2.meta.find_undeclared_variables(_compiled(text).environment.parse(text))
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{name}, line {error.lineno}: {error.message}") from error
    if unknown := sorted(used - {*_VARIABLES, "system"}):
        raise UserError(f"{name} uses {unknown[0]}. A template has: {', '.join(_VARIABLES)}.")
    if "question" not in used or "{{" not in text:
        raise UserError(f"{name} never shows the question. Add {{{{ question }}}}.")
    return text


@functools.cache
def _compiled(text: str) -> "jinja2.Template":
    """It runs in a sandbox, since an export brings its template with it."""
    import jinja2.sandbox  # Here, so that `jaxft score` starts quickly.

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return sandbox.from_string(text)
