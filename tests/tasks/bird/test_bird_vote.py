import dataclasses
import functools

import pytest
from bird_folders import make_context, make_database

from jaxft.sql import execution, worker
from jaxft.sql.execution import QueryResult
from jaxft.tasks.bird import BirdTask

CITIES = "SELECT city FROM customer"
NAMES = "SELECT name FROM customer"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT MAX(i) FROM n"


@pytest.fixture
def database(tmp_path):
    return make_database(tmp_path / "shop.sqlite")


@pytest.fixture
def example(database):
    return BirdTask().ask(database, "Where?", "", make_context())


@pytest.mark.parametrize(
    ("answers", "winner"),
    [
        ([NAMES, NAMES, f"```sql\n{CITIES}\n```", CITIES + " GROUP BY city", CITIES + " ORDER BY 1 DESC"], 2),
        (["SELECT town FROM customer"] * 3 + ["No idea"] * 3 + [NAMES, CITIES, CITIES], 7),
        (["", "", "-- nothing", "DELETE FROM customer", "DELETE FROM customer", NAMES], 5),
        ([NAMES, CITIES, CITIES + ";", NAMES + ";"], 0),
        (["SELEC 1", CITIES, NAMES], 1),
        (["SELEC 1", "SELEC 2", "SELEC 2"], 0),
        (["SELECT '1'", "SELECT x'31'", "SELECT 1.5", "SELECT 1.0", "SELECT 1"], 3),
        (["SELECT 2, 1", "SELECT 1, 2", "SELECT 1 AS a, 2 AS b"], 1),
    ],
)
def test_the_result_that_most_samples_share_wins_and_failures_have_no_vote(
    example, database, answers, winner
):
    before = database.read_bytes()
    assert BirdTask().vote(example, answers) == answers[winner]
    assert database.read_bytes() == before


@pytest.mark.parametrize("columns", ["name", "COUNT(*)", "MAX(id)", "COUNT(*), AVG(id), TOTAL(id)"])
def test_a_result_of_no_rows_wins_only_by_a_wide_margin(example, columns):
    empty = f"SELECT {columns} FROM customer WHERE city = 'Atlantis'"
    vote = functools.partial(BirdTask().vote, example)
    assert vote([empty, empty, NAMES]) == NAMES
    assert vote([empty] * 4 + [NAMES] * 2) == NAMES
    assert vote([NAMES, empty, empty, empty]) == empty
    assert vote(["SELEC 1", "SELEC 1", empty]) == empty


def test_a_result_with_any_value_has_a_whole_vote(example):
    partly = "SELECT 0, NULL UNION ALL SELECT 0, 1"
    assert BirdTask().vote(example, [NAMES, partly, partly]) == partly


def test_the_gold_sql_has_no_say(example):
    answered = dataclasses.replace(
        example, messages=[*example.messages, {"role": "assistant", "content": CITIES}]
    )
    assert BirdTask().vote(answered, [NAMES, CITIES]) == NAMES


def test_a_slow_sample_has_no_vote_and_each_query_runs_once(example, monkeypatch):
    sent, send = [], execution._Worker.send
    monkeypatch.setattr(execution._Worker, "send", lambda *request: (sent.append(request), send(*request)))
    assert BirdTask(timeout=1).vote(example, [ENDLESS, f"```\n{ENDLESS}\n```", ENDLESS, NAMES]) == NAMES
    assert [request[-1] for request in sent if request[1] is worker.digest] == [ENDLESS, NAMES]


def test_running_an_answer_gives_its_first_rows_and_counts_all(example):
    result = BirdTask().run(example, f"Here:\n```sql\n{CITIES}\n```", 2)
    assert result == QueryResult(CITIES, ["city"], [("Oslo",), ("Oslo",)], 3, "")
    odd = "SELECT NULL, 1.0, 1e999, x'00ff', CAST(x'e9' AS TEXT)"
    assert BirdTask().run(example, odd, 5).rows == [(None, 1.0, float("inf"), b"\0\xff", "\ufffd")]
    assert BirdTask().run(example, NAMES + " WHERE 0", 5) == QueryResult(
        NAMES + " WHERE 0", ["name"], [], 0, ""
    )


@pytest.mark.parametrize(
    ("sql", "error"),
    [
        ("SELECT town FROM customer", "no such column: town"),
        ("DROP TABLE customer", "not authorized"),
        ("", "the answer holds no query"),
        ("SELECT zeroblob(900000000)", "string or blob too big"),
        (ENDLESS, "still running after 1 s"),
    ],
)
def test_running_a_bad_answer_gives_its_error(example, sql, error):
    assert BirdTask(timeout=1).run(example, sql, 5) == QueryResult(sql, [], [], 0, error)
