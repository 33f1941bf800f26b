"""PostgreSQL, DuckDB and a dump: what they tell of a schema, and how their values compare."""

import functools
from decimal import Decimal

import duckdb
import pytest
from bird_folders import make_database
from pet_queries import NAMES, judge, schema

from jaxft.sql import execution
from jaxft.sql.engines import addresses, base, open_engine
from jaxft.sql.engines.base import MEBIBYTE, Limits
from jaxft.sql.engines.schema import ForeignKey
from jaxft.tasks.bird import scoring


@pytest.mark.parametrize("kind", ["postgres", "duck", "dump"])
def test_a_schema_has_its_keys_comments_views_and_values(clubs, kind):
    tables = schema(clubs[kind])
    assert len(tables) == 9 and [column.name for column in tables["officer"].columns] == [
        "first_name",
        "surname",
    ]
    expense = tables["finance.expense"]
    assert (expense.description, expense.primary_key) == ("What members paid", ["expense_id"])
    assert expense.foreign_keys == [ForeignKey(["link_to_budget"], "finance.budget", ["budget_id"])]
    assert tables["attendance"].primary_key == ["link_to_event", "link_to_member"]
    date, cost = expense.columns[2:4]
    assert (cost.name, cost.description, date.type.lower()) == ("cost", "in dollars", "date")
    assert (date.values[:1], cost.values[:1]) == (([], []) if kind == "dump" else (["2019-08-20"], [122.06]))


def test_a_dump_with_all_that_a_real_database_holds_gives_the_servers_schema(server, tmp_path):
    url = server.create(
        "rich",
        """CREATE EXTENSION citext; CREATE SCHEMA "Sales"; CREATE TYPE mood AS ENUM ('sad', 'ok');
        CREATE DOMAIN code AS varchar(8) CHECK (VALUE <> '');
        CREATE TABLE "Sales"."Order" (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            "Unit Price" numeric(6, 2) NOT NULL CHECK ("Unit Price" > 0),
            tags text[] DEFAULT '{}', mood mood DEFAULT 'ok', code code,
            "user" citext COLLATE "C", twice numeric GENERATED ALWAYS AS ("Unit Price" * 2) STORED,
            facts jsonb,
            made timestamptz DEFAULT now(), span tstzrange, EXCLUDE USING gist (span WITH &&))
            WITH (fillfactor = 70);
        CREATE TABLE log (id serial, day date,
            "order" bigint REFERENCES "Sales"."Order" ON DELETE SET NULL ("order") DEFERRABLE,
            note text DEFAULT 'a; b', PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
        CREATE TABLE log_2020 PARTITION OF log FOR VALUES FROM ('2020-01-01') TO ('2021-01-01');
        CREATE UNLOGGED TABLE scratch (größe real, exclude boolean,
             took interval day to second, bits bit varying(4));
        CREATE TABLE more_scratch (extra int) INHERITS (scratch);
        CREATE INDEX ON log (lower(note)) WHERE id > 0;
        CREATE MATERIALIZED VIEW daily AS SELECT day, count(*) FROM log GROUP BY 1;
        CREATE VIEW recent WITH (security_barrier) AS WITH t AS (SELECT * FROM log)
            SELECT id, note::json ->> 'a' AS a
            FROM t WHERE id = ANY (ARRAY[1, 2]) UNION SELECT 1, 'x';
        CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN CREATE TABLE no (x int); RETURN NEW; END $$;
        CREATE TRIGGER touching BEFORE UPDATE ON scratch FOR EACH ROW EXECUTE FUNCTION touch();
        CREATE POLICY own ON scratch USING (true); GRANT SELECT ON scratch TO PUBLIC;
        COMMENT ON COLUMN "Sales"."Order"."Unit Price" IS 'it''s
            net; of tax'; COMMENT ON MATERIALIZED VIEW daily IS 'by day';
        INSERT INTO log (day, note) VALUES ('2020-02-02', 'it''s; CREATE TABLE no (x int);');""",
    )

    def outline(database):
        return {
            name: (t.description, t.primary_key, t.foreign_keys, [(c.name, c.description) for c in t.columns])
            for name, t in schema(database, 0).items()
        }

    for options, encoding, newline in (
        (["--schema-only"], "utf-8", "\n"),
        (["--clean"], "utf-8-sig", "\r\n"),
    ):
        path = tmp_path / f"{encoding}.sql"
        path.write_text(server.dump("rich", *options), encoding, newline=newline)
        assert outline(path) == outline(url)
    assert [*outline(url)] == ['"Sales"."Order"', "daily", "log", "more_scratch", "recent", "scratch"]


@pytest.mark.parametrize("kind", ["postgres", "duck"])
@pytest.mark.parametrize(
    ("gold", "sql", "is_same"),
    [
        ("2.50::numeric(4, 2)", "2.5::float8", True),
        ("0.1::numeric(4, 2)", "0.1::float8", True),
        ("11::numeric / 9", "11::float8 / 9", True),
        ("INTERVAL '1 day'", "INTERVAL '24 hours'", True),
        ("'ab'::char(5)", "'ab'::text", True),
        ("3::bigint", "3.0::numeric", True),
        ("9007199254740993::numeric(20, 0)", "9007199254740992::numeric(20, 0)", False),
        ("2.51::numeric(4, 2)", "2.5::float8", False),
        ("'NaN'::float8", "'nan'::float8", True),
        ("DATE '2020-03-01'", "date_trunc('month', TIMESTAMP '2020-03-10 12:00')", True),
        ("DATE '2020-03-01'", "TIMESTAMP '2020-03-01 00:00:01'", False),
        ("ARRAY[1, 2]", "ARRAY[1.0, 2.0]", True),
        ("ARRAY[1, 2]", "ARRAY[2, 1]", False),
        ("NULL::int", "0", False),
        ("12345678901.21", "12345678901.24", False),
        ("12345678901.21", "12345678901.210", True),
        ("0.10000000000000000001", "0.10000000000000000002", False),
        ("123456789012345::float8", "123456789012345.02::float8", True),
        ("123456789012345.5::float8", "123456789012300.5::float8", False),
        ("ARRAY[12345678901.21]", "ARRAY[12345678901.24]", False),
        ("12345678901.21, 0.5::float8", "12345678901.24, 0.5::float8", False),
        ("1.5, 0.3::float8", "1.5, 0.1::float8 + 0.2::float8", True),
        ("""'{"a": 1, "b": {"c": [2], "d": 3}}'::json""", """'{"b":{"d":3,"c":[2.0]},"a":1}'::json""", True),
        ("""ARRAY['{"a": 1, "b": 2}'::json]""", """ARRAY['{"b": 2, "a": 1}'::json]""", True),
        ("""'{"a": 1, "b": 2}'::json""", """'{"a": 2, "b": 1}'::json""", False),
        ("""'{"a": 1}'::json""", """'[["a", 1]]'::json""", False),
        ("'[12345678901.21]'::json", "'[12345678901.24]'::json", False),
        ("'1'::text", "1", False),
    ],
)
def test_values_compare_by_meaning(pets, kind, gold, sql, is_same):
    gold, sql = f"SELECT {gold}", f"SELECT {sql}"
    assert judge(pets[kind], gold, sql).kind == ("correct" if is_same else "wrong_rows")
    assert execution.vote(addresses.locate(pets[kind]), ["SELECT 77", gold, sql], Limits()) == is_same


@pytest.mark.parametrize("kind", ["postgres", "duck"])
def test_zeros_of_every_type_are_an_empty_result_in_a_vote(pets, kind):
    empty = "SELECT 0::bigint, 0::numeric(4, 2), 0::float8, NULL::date, ''::text"
    assert execution.vote(addresses.locate(pets[kind]), [empty, empty, "SELECT 77"], Limits()) == 2


@pytest.mark.parametrize("kind", ["postgres", "duck"])
def test_failures_are_told_apart(pets, kind):
    for sql, failure in {
        "SELECT age FROM pet": "unknown_column",
        "SELECT name FROM cat": "unknown_table",
        "SELECT nothing_such(name) FROM pet": "unknown_function",
        "SELECT name FROM pet, pet AS other": "ambiguous_column",
        "SELECT name FROM": "syntax",
        "": "syntax",
        "SELECT * FROM generate_series(1, 100000)": "too_large",
        "SELECT pet.name FROM pet WHERE name LIKE '%' ORDER BY random(); -- all": "correct",
    }.items():
        assert judge(pets[kind], NAMES, sql, rows=1000).kind == failure, sql


@pytest.mark.parametrize("kind", ["postgres", "duck"])
def test_rows_are_returned_and_stored_as_the_database_gave_them(pets, kind):
    sql = """SELECT 1234567890123.45, 0.00000001, 0.1::float8 + 0.2::float8, ARRAY[1234567890123.45],
        INTERVAL '1 year', 'infinity'::date, TIMESTAMP '2020-03-01' AS "é;"; -- ;"""
    exact = Decimal("1234567890123.45")
    assert execution.preview(addresses.locate(pets[kind]), sql, 1, Limits()).rows == [
        (exact, Decimal("1e-8"), 0.1 + 0.2, (exact,), "1 year", "infinity", "2020-03-01 00:00:00")
    ]
    stored = judge(pets[kind], NAMES, sql).head["rows"][0]
    assert stored[:4] == ["1234567890123.45", "0.00000001", "0.30000000000000004", "[1234567890123.45]"]


@pytest.mark.parametrize("kind", ["postgres", "duck"])
def test_one_value_has_a_limit(pets, kind):
    limits = Limits(value_bytes=MEBIBYTE)
    database = addresses.locate(pets[kind])
    for value in ("repeat('x', {})", "ARRAY[repeat('x', {0} - 600000), repeat('y', 600000)]"):
        assert execution.judge(database, NAMES, f"SELECT {value}".format(10**6), limits).kind == "wrong_rows"
        too_large = f"SELECT {value}".format(11 * 10**5)
        assert execution.judge(database, NAMES, too_large, limits).kind == "too_large"
        assert "stopped at a value" in execution.preview(database, too_large, 1, limits).error


def test_postgres_keeps_a_value_that_is_too_large_and_the_rest_is_as_the_query_gives_it(pets):
    with open_engine(addresses.locate(pets["postgres"])).session(Limits(value_bytes=1000)) as run:
        columns, rows = run(
            "SELECT id AS a, 'é;' AS a, NULL AS b FROM pet ORDER BY id DESC LIMIT 2 /*;*/; -- ;"
        )
        assert (columns, [*rows]) == (["a", "a", "b"], [(2, "é;", None), (1, "é;", None)])
        assert [*run("SELECT ';--'")[1]] == [(";--",)]
        with pytest.raises(base.Failure, match="too_large"):
            [*run("SELECT repeat('x', 1001)")[1]]


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "duck", "dump"])
def test_an_answer_without_a_query_earns_nothing_where_the_gold_result_is_empty(clubs, kind, tmp_path):
    database = make_database(tmp_path / "a.sqlite") if kind == "sqlite" else addresses.locate(clubs[kind])
    reward = functools.partial(scoring.scorer(database, Limits(), False).reward, "SELECT 1 WHERE false")
    assert reward("SELECT 1 WHERE false") == 1
    for answer in ("", " \n", ";", "-- none", "/* none */;", "SELECT", "SELECT WHERE false", "REINDEX"):
        assert reward(answer) == 0, answer


def test_a_dump_accepts_the_queries_that_the_server_accepts(clubs):
    good = [
        "SELECT type, count(*) FROM event GROUP BY type ORDER BY count DESC",
        "SELECT s.count FROM (SELECT count(*) FROM event) s",
        "SELECT word FROM event, unnest(string_to_array(notes, ' ')) word",
        "SELECT n FROM generate_series(1, 3) n",
        "SELECT json_agg(e) FROM event e",
        "WITH e AS (SELECT *, rank() OVER (ORDER BY event_date) FROM event) SELECT rank FROM e",
        "SELECT type AS kind FROM event UNION SELECT city FROM zip_code ORDER BY kind",
        "SELECT max(amount) FROM finance.income WHERE amount > (SELECT max(cost) FROM finance.expense)",
    ]
    bad = ["SELECT max(max) FROM event", "SELECT e.cost FROM event e", "SELECT 1 FROM expense", "SELECT FROM"]
    for kind in ("postgres", "dump"):
        assert [*open_engine(addresses.locate(clubs[kind])).broken_queries(good + bad)] == bad, kind


def test_a_large_tables_example_values_do_not_depend_on_the_last_scan(server):
    url = server.create(
        "large", "CREATE TABLE t AS SELECT n, repeat('x', 200) FROM generate_series(1, 200000) n"
    )
    with server.connect("large") as connection:
        connection.execute("SET max_parallel_workers_per_gather = 0; SELECT FROM t WHERE n = 90000 LIMIT 1")
    assert schema(url)["t"].columns[0].values == [1, 2]


@pytest.mark.parametrize("nested", ["{{'x': [{}]}}", "MAP {{1: {}}}", "array_value({})", "({}, 1)"])
def test_duckdb_compares_json_within_other_types_by_meaning(pets, nested):
    gold, same, other = (
        "SELECT " + nested.format(f"'{text}'::json")
        for text in ('{"a": 1, "b": 2}', '{"b":2,"a":1}', '{"a": 2, "b": 1}')
    )
    assert [judge(pets["duck"], gold, sql).kind for sql in (same, other)] == ["correct", "wrong_rows"]


def test_a_duckdb_schema_may_have_its_files_name(tmp_path):
    with duckdb.connect(path := tmp_path / "sales.duckdb") as connection:
        connection.execute("CREATE SCHEMA sales; CREATE TABLE sales.sales.deal AS SELECT 7 AS price")
    assert schema(path)["sales.sales.deal"].columns[0].values == [7]
