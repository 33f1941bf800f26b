"""The forms in which gold queries are trained."""

import contextlib
import json
import sqlite3

import duckdb
import pytest
from bird_folders import make_database

from jaxft.tasks.bird.answers import in_form

SCHOOL = """
CREATE TABLE Pupil (id INTEGER PRIMARY KEY, Name TEXT, "Home Town" TEXT, "Left" TEXT, É TEXT, é TEXT);
CREATE TABLE takes (pupil_id REFERENCES Pupil, mark);
"""
JOINED = "FROM Pupil AS a JOIN takes AS b ON a.id = b.pupil_id"


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return make_database(tmp_path_factory.mktemp("school") / "school.sqlite", SCHOOL)


def test_tables_take_their_aliases_place(database):
    assert in_form(f"SELECT a.Name, 'a.b' {JOINED}", database, table_names=True) == (
        "SELECT Pupil.Name, 'a.b' FROM Pupil JOIN takes ON Pupil.id = takes.pupil_id"
    )
    twice = "SELECT a.Name FROM Pupil a WHERE id > (SELECT MIN(id) FROM Pupil WHERE Name = a.Name)"
    assert in_form(twice, database, table_names=True) == twice


@pytest.mark.parametrize(
    ("sql", "spelled"),
    [
        (
            'select NAME ,  count( * )\nfrom pupil where "home town"  <>  "O\'Hare" group  by name;',
            "SELECT Name, COUNT(*) FROM Pupil WHERE `Home Town` != 'O''Hare' GROUP BY Name",
        ),
        (
            "SELECT t1.name FROM pupil AS T1 INNER JOIN takes t2 ON t1.ID = T2.pupil_id",
            "SELECT T1.Name FROM Pupil AS T1 JOIN takes t2 ON T1.id = t2.pupil_id",
        ),
        (
            "select cast (mark as real) - -1, 'a  ,  from', x'0a', [left] from takes, pupil",
            "SELECT CAST(mark AS real) - -1, 'a  ,  from', x'0a', Left FROM takes, Pupil",
        ),
        ('SELECT mark AS m FROM takes ORDER BY "m", "rowid"', None),
        ('SELECT "mark" FROM (SELECT * FROM takes)', None),
        ("SELECT É, é FROM Pupil", "SELECT É, `é` FROM Pupil"),
        ("select  mark -- the best\nfrom takes", None),
        ("select  missing from takes", None),
        ("select 'open", None),
    ],
)
def test_one_spelling_changes_only_what_is_sure_to_mean_the_same(database, sql, spelled):
    assert in_form(sql, database, one_spelling=True) == (spelled or sql)


def test_double_quotes_stay_names_in_another_dialect(tmp_path):
    with duckdb.connect(tmp_path / "school.duckdb") as connection:
        connection.execute('CREATE TABLE Pupil (Name TEXT, "Home Town" TEXT)')
    sql = 'select  name::text as "Who", "Home Town" from pupil where name  <>  $$a  b$$'
    assert in_form(sql, tmp_path / "school.duckdb", one_spelling=True) == (
        'SELECT Name::text AS "Who", "Home Town" FROM Pupil WHERE Name != $$a  b$$'
    )


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("file", "databases", "key"),
    [("bird/dev/dev.json", "dev_databases", "SQL"), ("spider_large/dev.json", "database", "query")],
)
def test_real_gold_queries_give_the_same_rows_in_every_form(shared_data, file, databases, key):
    changed = 0
    for each in json.loads((shared_data / file).read_text()):
        path = (shared_data / file).with_name(databases) / each["db_id"] / f"{each['db_id']}.sqlite"
        other = in_form(each[key], path, table_names=True, one_spelling=True)
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as connection:
            assert connection.execute(other).fetchall() == connection.execute(each[key]).fetchall()
        changed += "T1" in each[key] and "T1" not in other
    assert changed > 150
