"""A user's own prompt and system turn, from a Jinja template."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
import jinja2.sandbox

from jaxft.errors import UserError, first_line
from jaxft.readers import files
from jaxft.sql.schema import Table
from jaxft.sql.values import Match
from jaxft.tasks.bird.prompt import CreateTable, Detail, Turns, conditions

_VARIABLES = ("schema", "question", "evidence", "values", "dialect")
# A sandbox, since an export brings its template with it.
_JINJA = jinja2.sandbox.ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
)


def read_template(given: str) -> str:
    """The checked text of a template, which is `given` as a file or as that text."""
    is_text = "{{" in given
    text, name = (given, "template") if is_text else (files.read_whole(Path(given).expanduser()), given)
    try:
        used = jinja2.meta.find_undeclared_variables(_JINJA.parse(text))
        _compiled(text)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{name}, line {error.lineno}: {error.message}") from error
    if unknown := sorted(used - {*_VARIABLES, "system"}):
        raise UserError(f"{name} uses {unknown[0]}. A template has: {', '.join(_VARIABLES)}.")
    if "question" not in used or "{{" not in text:
        raise UserError(f"{name} never shows the question. Add {{{{ question }}}}.")
    return text


@functools.cache
def _compiled(text: str) -> jinja2.Template:
    return _JINJA.from_string(text)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Templated(CreateTable):
    template: str

    def schema(self, tables: Sequence[Table], detail: Detail) -> str:
        return "".join(self.table(table, detail) for table in tables).rstrip("\n")

    def turns(self, schema: str, question: str, evidence: str, matches: Sequence[Match]) -> Turns:
        values = schema, question, evidence, conditions(matches, self.quote), self.dialect
        try:
            written: Any = _compiled(self.template).make_module(dict(zip(_VARIABLES, values, strict=True)))
        except Exception as error:  # A template can raise anything.
            raise UserError(
                f"The template fails on the question {question!r:.80}: {first_line(error)}"
            ) from error
        system = str(getattr(written, "system", "")).strip()
        first = [{"role": "system", "content": system}] if system else []
        return [*first, {"role": "user", "content": str(written).strip()}]
