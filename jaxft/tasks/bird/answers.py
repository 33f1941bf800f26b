"""The query in an answer: the form that is trained, finding it again, and holding it to the database."""

import functools
from collections.abc import Sequence

from jaxft.sql import execution, hiding
from jaxft.sql.constraint.extraction import extract_sql, opening_word
from jaxft.sql.constraint.repairs import Repairer
from jaxft.sql.engines import dialect_of, open_engine
from jaxft.sql.engines.addresses import Address
from jaxft.sql.engines.base import Failure, Limits
from jaxft.system import cache
from jaxft.tasks import reasoning
from jaxft.tasks.base import Repair
from jaxft.tasks.bird import spelling


def query_in(answer: str, database: Address) -> str:
    """The SQL after any reasoning. Reasoning that never ends holds only drafts, and is left to fail."""
    if reasoning.is_cut_short(answer):
        return answer.strip()
    reply = reasoning.reply(answer)
    try:
        return execution.in_worker(Limits(), extract_sql, reply, dialect_of(database))
    except Failure:  # The search for a query passed the worker's limits.
        return reply.strip()


def _repairer_of(database: Address, hidden: Sequence[str] = (), structure: str = "") -> Repairer:
    return _repairer(database, cache.digest(open_engine(database).stamp() or structure), tuple(hidden))


@functools.lru_cache(128)
def _repairer(database: Address, stamp: str, hidden: tuple[str, ...]) -> Repairer:
    engine = open_engine(database)
    return Repairer(hiding.without(hidden, database, engine.schema(0)), engine.dialect)


class SqlRules:
    """The `Rules` for an answer that must end in a query that compiles. No repair offers a hidden column."""

    def __init__(self, database: Address, hidden: Sequence[str] = (), structure: str = "") -> None:
        """A server does not say when it changes, so its schema is read again only for another `structure`."""
        self._database = database
        self._repairer = _repairer_of(database, hidden, structure)
        self.grammar = self._repairer.dialect.grammar()
        engine = open_engine(database)
        files = engine.stamp()
        self.stamp: object = files and [files, list(hidden), engine.system_version]

    def opening(self, answer: str) -> str:
        if reasoning.is_cut_short(answer):
            return ""
        return opening_word(reasoning.reply(answer), self._repairer.dialect)

    def demand(self, answer: str) -> str:
        closing = f"\n{reasoning.CLOSE}" if reasoning.is_cut_short(answer) else ""
        return f"{closing}\n```sql\nSELECT" if answer.strip() else "SELECT"

    def tidy(self, part: str) -> str:
        return self._repairer.respelled(part)

    def check(self, part: str) -> Repair | None:
        mistake = self._repairer.check(part)
        return Repair(*mistake) if mistake else None

    def finish(self, part: str) -> Repair | None:
        sql = part.rstrip().removesuffix("```")
        error = execution.compile_error(self._database, sql, Limits())
        return Repair(*self._repairer.explain(sql, error)) if error else None

    def accepts(self, answer: str) -> bool:
        return not execution.compile_error(self._database, query_in(answer, self._database), Limits())


def in_form(sql: str, database: Address, *, table_names: bool = False, one_spelling: bool = False) -> str:
    """The same query as `BirdTask`'s options of these names write it. A rewrite that fails is left out."""
    if not (table_names or one_spelling):
        return sql
    repairer = _repairer_of(database)
    plain = spelling.without_aliases(repairer.outline(sql)) if table_names else sql
    if one_spelling:
        plain = spelling.respelled(repairer.outline(plain), repairer.table_names, repairer.dialect)
    return sql if plain == sql or execution.compile_error(database, plain, Limits()) else plain
