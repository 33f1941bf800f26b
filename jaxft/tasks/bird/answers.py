"""The query in an answer: the form that is trained, finding it again, and holding it to the database."""

import functools
import re
from collections import Counter
from collections.abc import Sequence

from jaxft.sql import hiding
from jaxft.sql.addresses import Address
from jaxft.sql.engines import dialect_of, open_engine
from jaxft.sql.extraction import extract_sql
from jaxft.sql.repairs import Repair, Repairer
from jaxft.sql.scopes import Outline
from jaxft.system import cache
from jaxft.tasks import reasoning

# In prose, the two words open a query only in capitals, at the start of a line.
_OPENING = re.compile(
    r"(?:(?:\A|```(?i:\w*sql\w*|postgres|duckdb)?)\s*(?=(?:select|with)\b)"
    r"|(?:^|```(?i:\w*sql\w*|postgres|duckdb)?)[ \t]*(?=(?:SELECT|WITH)\b))(\w+\s*)\Z",
    re.M,
)


def query_in(answer: str, dialect: str = "SQLite") -> str:
    """The SQL after any reasoning. Reasoning that never ends holds only drafts, and is left to fail."""
    return answer.strip() if reasoning.is_cut_short(answer) else extract_sql(reasoning.reply(answer), dialect)


def repairer_of(database: Address, hidden: Sequence[str] = ()) -> Repairer:
    return _repairer(database, cache.digest(open_engine(database).stamp()), tuple(hidden))


@functools.lru_cache(128)
def _repairer(database: Address, stamp: str, hidden: tuple[str, ...]) -> Repairer:
    return Repairer(database, functools.partial(hiding.without, hidden, open_engine(database).quote))


class SqlRules:
    """The `Rules` for an answer that must end in a query that compiles."""

    def __init__(self, database: Address, hidden: Sequence[str] = ()) -> None:
        self._repairer = repairer_of(database, hidden)
        self.grammar, self._dialect = self._repairer.grammar, dialect_of(database)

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
        return not self._repairer.error(query_in(answer, self._dialect))


def in_form(sql: str, database: Address, *, table_names: bool, tables_first: bool) -> str:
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
            and alias.start >= table.end
            and uses[table.text] == uses[alias.text] == 1
        ):
            qualifiers = [each.qualifier for scope in outline.scopes for each in scope.references]
            name = sql[table.start : table.end]
            edits += [(each.start, each.end, name) for each in qualifiers if each and each.text == alias.text]
            edits.append((table.end, alias.end, ""))
    for start, end, text in sorted(edits, reverse=True):
        sql = sql[:start] + text + sql[end:]
    return sql
