"""The embedded sample's databases and questions, checked with sqlite3 alone."""

import json
import re
import sqlite3
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
SAMPLE = ROOT / "jaxft/tasks/bird/sample_data"
TRAIN = json.loads((SAMPLE / "train.json").read_text(encoding="utf-8"))
DEV = json.loads((SAMPLE / "dev.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def databases():
    connections = {path.stem: sqlite3.connect(":memory:") for path in SAMPLE.glob("*.sql")}
    for name, db in connections.items():
        db.executescript((SAMPLE / f"{name}.sql").read_text(encoding="utf-8"))
    yield connections
    for db in connections.values():
        db.close()


def test_records_have_birds_fields(databases):
    fields = {"db_id", "question", "evidence", "SQL"}
    assert all(record.keys() == fields for record in TRAIN)
    assert all(record.keys() == fields | {"question_id", "difficulty"} for record in DEV)
    assert [record["question_id"] for record in DEV] == list(range(60))
    assert Counter(record["db_id"] for record in TRAIN) == dict.fromkeys(databases, 300)
    assert Counter(record["db_id"] for record in DEV) == dict.fromkeys(databases, 20)


def test_gold_queries_return_real_answers(databases):
    for record in TRAIN + DEV:
        rows = databases[record["db_id"]].execute(record["SQL"]).fetchall()
        assert rows, record
        assert all(cell not in (None, 0) for row in rows for cell in row), record


def test_no_tie_decides_a_limit(databases):
    for record in TRAIN + DEV:
        if match := re.fullmatch(r"SELECT .+? (FROM .+ ORDER BY (\S+) \w+) LIMIT 1", record["SQL"]):
            keys = databases[record["db_id"]].execute(f"SELECT {match[2]} {match[1]} LIMIT 2").fetchall()
            assert len(set(keys)) == len(keys), record
        else:
            assert "LIMIT" not in record["SQL"], record


def test_literals_appear_in_the_question():
    for record in TRAIN + DEV:
        for text, number in re.findall(r"'([^']*)'|(?:[<>]|BETWEEN|AND) (\d+)", record["SQL"]):
            assert (text or number) in record["question"], record


def test_foreign_keys_hold(databases):
    for db in databases.values():
        assert db.execute("SELECT 1 FROM sqlite_master, pragma_foreign_key_list(name)").fetchall()
        assert db.execute("PRAGMA foreign_key_check").fetchall() == []


@pytest.mark.parametrize("field", ["question", "SQL"])
def test_dev_is_not_in_train(field):
    assert not {record[field] for record in DEV} & {record[field] for record in TRAIN}


@pytest.mark.parametrize("clause", [" JOIN ", " GROUP BY ", " ORDER BY "])
def test_dev_goes_beyond_lookups(clause):
    assert sum(clause in record["SQL"] for record in DEV) >= 5


def test_committed_questions_are_what_the_script_writes(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/write_sample_questions.py", tmp_path], check=True)
    for name in ("train.json", "dev.json"):
        assert (tmp_path / name).read_text(encoding="utf-8") == (SAMPLE / name).read_text(encoding="utf-8")
