"""What an answer is worth: by executing it, or on a schema without rows by comparing its text."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from jaxft.sql import execution
from jaxft.sql.addresses import Address
from jaxft.sql.engine import Failure, Limits
from jaxft.sql.engines import kind_of, open_engine
from jaxft.sql.execution import QueryResult
from jaxft.tasks.base import Score
from jaxft.tasks.bird import metrics
from jaxft.tasks.bird.answers import repairer_of

TEXT_METRICS = ("exact_match", "compiles")
_REWARDS = {"correct": 1.0, "wrong_rows": 0.1, "other_query": 0.1}


@dataclasses.dataclass(frozen=True)
class ByExecution:
    database: Address
    limits: Limits
    r_ves: bool

    def score(self, gold_sql: str, sql: str) -> Score:
        return metrics.score(self.database, gold_sql, sql, self.limits, r_ves=self.r_ves)

    def reward(self, gold_sql: str, sql: str) -> float:
        if not sql or repairer_of(self.database).error(sql):
            return 0.0  # BIRD's scoring lets an empty text, or a comment, pass as a query without rows.
        return _REWARDS.get(execution.judge(self.database, gold_sql, sql, self.limits).kind, 0.0)

    def vote(self, queries: Sequence[str]) -> int:
        with metrics.timing if self.r_ves else contextlib.nullcontext():
            return execution.vote(self.database, queries, self.limits)

    def run(self, sql: str, most_rows: int) -> QueryResult:
        return execution.preview(self.database, sql, most_rows, self.limits)


class ByText:
    def __init__(self, database: Address) -> None:
        self._dump: Any = open_engine(database)

    def score(self, gold_sql: str, sql: str) -> Score:
        outcome, error, gold = "correct", "", None
        try:
            gold = self._dump.canonical(gold_sql)
            outcome = "correct" if self._dump.canonical(sql) == gold else "other_query"
        except Failure as failure:
            outcome, error = failure.args if gold else ("gold_failed", failure.args[1])
        values = 100.0 * (outcome == "correct"), 100.0 * (not error)
        return Score(
            dict(zip(TEXT_METRICS, values, strict=True)), {"sql": sql, "outcome": outcome, "error": error}
        )

    def reward(self, gold_sql: str, sql: str) -> float:
        return _REWARDS.get(self.score(gold_sql, sql).details["outcome"], 0.0)

    def vote(self, queries: Sequence[str]) -> int:
        broken = self._dump.broken_queries(queries)
        texts = [None if sql in broken else self._dump.canonical(sql) for sql in queries]
        votes = Counter(filter(None, texts))
        return texts.index(votes.most_common(1)[0][0]) if votes else 0

    def run(self, sql: str, most_rows: int) -> QueryResult:
        return QueryResult(sql, [], [], 0, self._dump.broken_queries([sql]).get(sql, ""))


def scorer(database: Address, limits: Limits, r_ves: bool) -> ByExecution | ByText:
    return ByText(database) if kind_of(database) == "dump" else ByExecution(database, limits, r_ves)
