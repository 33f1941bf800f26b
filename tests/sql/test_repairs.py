"""What is wrong in a query that is being written, and what is offered in its place."""

import itertools

import pytest
from bird_folders import make_database

from jaxft.sql.constraint.repairs import Repairer
from jaxft.sql.engines.postgres_dialect import PostgresDialect
from jaxft.sql.engines.schema import Column, Table
from jaxft.tasks.base import Repair
from jaxft.tasks.bird.answers import SqlRules

SCHOOL = """
CREATE TABLE pupil (id INTEGER PRIMARY KEY, name TEXT, "Home Town" TEXT);
CREATE TABLE course (id INTEGER PRIMARY KEY, title TEXT);
CREATE TABLE takes (pupil_id REFERENCES pupil, course_id REFERENCES course(id), mark);
"""
JOINED = "FROM pupil AS a JOIN takes AS b ON a.id = b.pupil_id"
VALID = [
    f"SELECT a.name, b.mark m {JOINED} WHERE m > 1 ORDER BY `Home Town` DESC NULLS LAST",
    "SELECT (SELECT COUNT(*) FROM takes WHERE pupil_id = p.id) FROM pupil p",
    "SELECT t.n FROM (SELECT COUNT(*) AS n FROM takes GROUP BY mark) t WHERE t.n IS NOT DISTINCT FROM 1",
    "WITH c(x) AS (SELECT id FROM course), d AS (SELECT * FROM c) SELECT x FROM d",
    "WITH a AS (SELECT x FROM later), later AS (SELECT id AS x FROM course) SELECT x FROM a",
    "SELECT id FROM pupil JOIN course USING (id)",
    "SELECT name FROM pupil UNION SELECT title FROM course ORDER BY name",
    "SELECT CAST(mark AS UNSIGNED BIG INT), "
    "RANK() OVER (PARTITION BY mark ORDER BY rowid ROWS 1 PRECEDING) FROM takes",
    "SELECT CASE WHEN name LIKE 'no.such''s' THEN \"text\" ELSE NULL END kind "
    "FROM pupil -- nor this\nLIMIT 1",
    "select value from pupil, json_each(name) where [Home Town] not in ('a') and name collate nocase = 'x'",
    "SELECT a.name FROM pupil a JOIN takes b ON b.course_id = c.id JOIN course c",
]


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return make_database(tmp_path_factory.mktemp("school") / "school.sqlite", SCHOOL)


@pytest.mark.parametrize("sql", VALID)
def test_no_start_of_a_valid_query_is_refused(database, sql):
    rules = SqlRules(database)
    assert rules.finish(sql) is None
    assert rules.check(f"{sql}\n;") is None
    assert [sql[:end] for end in range(len(sql) + 1) if rules.check(sql[:end])] == []


def first_offers(database, sql):
    """At the first character where the query is refused, with what had been written by then."""
    rules = SqlRules(database)
    found = ((sql[:end], rules.check(sql[:end])) for end in range(len(sql) + 1))
    written, repair = next((each for each in found if each[1]), (sql, rules.finish(sql)))
    return written, {"".join(texts) for texts in itertools.product(*repair.pieces)}


@pytest.mark.parametrize(
    ("sql", "noticed", "offered"),
    [
        (f"SELECT b.name {JOINED} WHERE 1", "WHERE ", f"SELECT a.name {JOINED}"),
        (f"SELECT 1 {JOINED} WHERE a.mark > 3", "a.mark >", f"SELECT 1 {JOINED} WHERE b.mark"),
        ("SELECT id FROM pupil, course", "course", "SELECT course.id FROM pupil, course"),
        ("SELECT town FROM pupil", "pupil", "SELECT `Home Town` FROM pupil"),
        ("SELECT name FROM pupils WHERE 1", "pupils W", "SELECT name FROM pupil"),
        ("SELECT YEAR(name) FROM pupil", "YEAR(", "SELECT STRFTIME("),
        ("SELECT title", "title", "SELECT course.title FROM course"),
        (
            "SELECT title FROM pupil WHERE 1",
            "WHERE ",
            "SELECT course.title FROM pupil INNER JOIN takes ON pupil.id = takes.pupil_id "
            "INNER JOIN course ON takes.course_id = course.id",
        ),
        (
            "SELECT takes.mark FROM pupil LIMIT 1",
            "LIMIT ",
            "SELECT takes.mark FROM pupil INNER JOIN takes ON pupil.id = takes.pupil_id",
        ),
        (
            "SELECT name FROM pupil p WHERE p.title = 1",
            "p.title =",
            "SELECT name FROM pupil p INNER JOIN takes AS T2 ON p.id = T2.pupil_id "
            "INNER JOIN course AS T1 ON T2.course_id = T1.id WHERE T1.title",
        ),
        (
            "SELECT 1 FROM pupil a JOIN course b ON a.course_id = b.id",
            "a.course_id =",
            "SELECT 1 FROM pupil a JOIN takes AS T1 ON a.id = T1.pupil_id "
            "INNER JOIN course AS b ON T1.course_id = b.id",
        ),
    ],
)
def test_a_wrong_name_is_found_once_it_is_sure_and_every_offer_compiles(database, sql, noticed, offered):
    written, offers = first_offers(database, sql)
    assert written.endswith(noticed)
    assert offered in offers
    whole = [each for each in offers if not each.endswith("(") and "pupils" not in sql]
    assert [each for each in whole if SqlRules(database).finish(each)] == []


def test_the_first_word_of_a_name_leaves_only_that_name(database):
    _, offers = first_offers(database, "SELECT 1 FROM pupil WHERE pupil.Home Town = 1")
    assert offers == {f"SELECT 1 FROM pupil WHERE {each}`Home Town`" for each in ("", "pupil.")}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    schema = """
    CREATE TABLE "order" (_ItemID, OrderDate, "Unit Price", "Valid From", "Tax (%)", "select", "group");
    CREATE TABLE "Store Items" (ItemID, Valid, "Unit", ship_to, ShipTo);
    """
    return SqlRules(make_database(tmp_path_factory.mktemp("shop") / "shop.sqlite", schema))


@pytest.mark.parametrize(
    ("draft", "tidied"),
    [
        (
            "SELECT order.Unit Price * Tax (%) FROM order",
            "SELECT `order`.`Unit Price` * `Tax (%)` FROM `order`",
        ),
        ("select * from order order by group", "select * from `order` order by `group`"),
        ("SELECT (select order.select) FROM order", "SELECT (select `order`.`select`) FROM `order`"),
        ("SELECT Valid FROM Store Items", "SELECT Valid FROM `Store Items`"),
        ("SELECT StoreItems.item_id FROM StoreItems", "SELECT `Store Items`.ItemID FROM `Store Items`"),
        ("SELECT o.ItemID, `Order Date` FROM order o", "SELECT o._ItemID, OrderDate FROM `order` o"),
        (
            "SELECT 'Unit Price', UnitPrice AS order_date FROM order ORDER BY order_date -- ,group",
            "SELECT 'Unit Price', `Unit Price` AS order_date FROM `order` ORDER BY order_date -- ,group",
        ),
    ],
)
def test_names_that_lack_only_quotes_spaces_or_underscores_are_put_right(shop, draft, tidied):
    assert shop.tidy(draft) == tidied
    assert shop.finish(draft).pieces == [[tidied]]
    assert shop.finish(tidied) is None
    prose = "\n```\nIt reads from order, and Unit Price."
    assert shop.tidy(draft + prose) == tidied + prose


@pytest.mark.parametrize("sql", [*VALID, "SELECT town FROM pupils"])
def test_tidying_leaves_right_names_and_guesses_none(database, shop, sql):
    assert SqlRules(database).tidy(sql) == sql
    assert shop.tidy(two_ways := "SELECT `ship to` FROM `Store Items`") == two_ways


def test_a_name_whose_case_counts_gets_its_quotes():
    tables = [Table('"Album"', [Column('"AlbumId"', "int", []), Column("title", "text", [])], [], [])]
    tidied = Repairer(tables, PostgresDialect()).respelled("SELECT Album.AlbumId, title FROM Album")
    assert tidied == 'SELECT "Album"."AlbumId", title FROM "Album"'


def test_a_number_or_a_star_is_not_taken_for_the_column_of_that_name():
    columns = [Column(f'"{name}"', "int", []) for name in ("2019", "1", "*", "2019 Sales")]
    sql = "SELECT *, {} FROM t WHERE year = 2019 AND x > 1.5"
    respelled = Repairer([Table("t", columns, [], [])], PostgresDialect()).respelled
    assert respelled(sql.format("2019 Sales")) == sql.format('"2019 Sales"')


def test_a_misspelt_table_stays_in_its_schema():
    tables = [Table(name, [], [], []) for name in ("order_items", "archive.order_items")]
    respelled = Repairer(tables, PostgresDialect()).respelled
    assert respelled("SELECT 1 FROM archive.OrderItems") == "SELECT 1 FROM archive.order_items"
    assert respelled("SELECT 1 FROM public.OrderItems") == "SELECT 1 FROM order_items"


def test_another_error_blames_the_word_that_sqlite_names(database):
    sql = "SELECT name FROM pupil WHERE COUNT(id) > 1"
    assert SqlRules(database).finish(sql) == Repair(sql.index("COUNT"))
