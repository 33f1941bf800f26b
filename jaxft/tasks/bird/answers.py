"""The query in an answer: the form that is trained, finding it again, and holding it to the database."""

import functools
import re
from collections import Counter
from pathlib import Path

from jaxft.sql import repairs
from jaxft.sql.extraction import extract_sql
from jaxft.sql.repairs import Repair, Repairer
from jaxft.sql.scopes import Outline
from jaxft.system import cache
from jaxft.tasks import reasoning

# In prose, the two words open a query only in capitals, at the start of a line.
_OPENING = re.compile(
    r"(?:(?:\A|```(?i:sql\w*)?)\s*(?=(?:select|with)\b)"
    r"|(?:^|```(?i:sql\w*)?)[ \t]*(?=(?:SELECT|WITH)\b))(\w+\s*)\Z",
    re.M,
)


def query_in(answer: str) -> str:
    """The SQL after any reasoning. Reasoning that never ends holds only drafts, and is left to fail."""
    return answer.strip() if reasoning.is_cut_short(answer) else extract_sql(reasoning.reply(answer))


def repairer_of(database: Path) -> Repairer:
    return _repairer(database, cache.digest(cache.file_stamp(database)))


@functools.lru_cache(128)
def _repairer(database: Path, stamp: str) -> Repairer:
    return Repairer(database)


class SqlRules:
    """The `Rules` for an answer that must end in a query that compiles."""

    def __init__(self, database: Path) -> None:
        self._repairer, self.grammar = repairer_of(database), repairs.grammar()

    def opening(self, answer: str) -> str:
        found = None if reasoning.is_cut_short(answer) else _OPENING.search(reasoning.reply(answer))
        return found[1] if found else ""

    def demand(self, answer: str) -> str:
        closing = f"\n{reasoning.CLOSE}" if reasoning.is_cut_short(answer) else ""
        return f"{closing}\n```sql\nSELECT" if answer.strip() else "SELECT"

    def check(self, part: str) -> Repair | None:
        return self._repairer.check(part)

    def finish(self, part: str) -> Repair | None:
        return self._repairer.finish(part.rstrip().removesuffix("```"))

    def accepts(self, answer: str) -> bool:
        return not self._repairer.error(query_in(answer))


def in_form(sql: str, database: Path, *, table_names: bool, tables_first: bool) -> str:
    """The same query with its tables' names for their aliases, or after a comment that lists those tables."""
    if not (table_names or tables_first):
        return sql
    repairer = repairer_of(database)
    outline = repairer.outline(sql)
    tables = [
        each.table for scope in outline.scopes for each in scope.sources if each.is_stored and each.table
    ]
    listed = ", ".join(dict.fromkeys(sql[name.start : name.end] for name in tables))
    if table_names and not repairer.error(plain := _without_aliases(outline)):
        sql = plain
    return f"-- {' '.join(listed.splitlines())}\n{sql}" if tables_first and listed else sql


def _without_aliases(outline: Outline) -> str:
    """Changes only aliases for which the table's name is sure to mean the same."""
    sql, edits = outline.sql, []
    sources = [each for scope in outline.scopes for each in scope.sources]
    uses = Counter(name.text for each in sources for name in {each.table, each.alias} if name)
    for source in sources:
        table, alias = source.table, source.alias
        if (
            source.is_stored
            and table
            and alias
            and table != alias
            and uses[table.text] == uses[alias.text] == 1
        ):
            qualifiers = [each.qualifier for scope in outline.scopes for each in scope.references]
            name = sql[table.start : table.end]
            edits += [(each.start, each.end, name) for each in qualifiers if each and each.text == alias.text]
            edits.append((table.end, alias.end, ""))
    for start, end, text in sorted(edits, reverse=True):
        sql = sql[:start] + text + sql[end:]
    return sql
