"""PostgreSQL, DuckDB and a dump: what they tell of a schema, how values compare, and what may run."""

import threading
import time
from pathlib import Path

import duckdb
import pytest
import servers

from jaxft.errors import UserError
from jaxft.sql import addresses, engine, execution
from jaxft.sql.engine import Limits
from jaxft.sql.engines import open_engine
from jaxft.sql.schema import ForeignKey

SMALL = "CREATE TABLE pet (id integer PRIMARY KEY, name text); INSERT INTO pet VALUES (1, 'Rex'), (2, 'Tom');"
NAMES = "SELECT name FROM pet"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1::bigint UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"


def judge(database, gold, sql, **limits):
    return execution.judge(addresses.locate(database), gold, sql, Limits(**limits))


def schema(database, values=2):
    return {table.name: table for table in open_engine(addresses.locate(database)).schema(values)}


@pytest.fixture(scope="module")
def pets(server, tmp_path_factory):
    path = tmp_path_factory.mktemp("pets") / "pets.duckdb"
    with duckdb.connect(path) as connection:
        connection.execute(SMALL + "CREATE SEQUENCE counter;")
    more = """CREATE SEQUENCE counter; CREATE EXTENSION dblink;
        CREATE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'DELETE FROM pet RETURNING 1';
        CREATE FUNCTION name(int) RETURNS int LANGUAGE sql AS 'SELECT 1';
        CREATE FUNCTION hidden_wipe() RETURNS int STABLE LANGUAGE sql AS 'SELECT wipe()';
        CREATE FUNCTION hidden_nap() RETURNS int STABLE LANGUAGE sql AS 'SELECT 1 FROM pg_sleep(60)';"""
    return {"postgres": server.create("pets", SMALL + more), "duck": str(path)}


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
        ("'1'::text", "1", False),
    ],
)
def test_values_compare_by_meaning(pets, kind, gold, sql, is_same):
    gold, sql = f"SELECT {gold}", f"SELECT {sql}"
    assert judge(pets[kind], gold, sql).kind == ("correct" if is_same else "wrong_rows")
    assert execution.vote(addresses.locate(pets[kind]), ["SELECT 77", gold, sql], Limits()) == is_same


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


def test_as_its_owner_nothing_changes_a_postgres_database_or_outlasts_the_limit(server, pets):
    secret, written = server.folder / "password", server.folder / "written"
    refused = [
        "DELETE FROM pet",
        "DROP TABLE pet",
        "TRUNCATE pet",
        "SELECT 1; DELETE FROM pet",
        "COMMIT; DELETE FROM pet",
        "SET TRANSACTION READ WRITE; DELETE FROM pet",
        "WITH gone AS (DELETE FROM pet RETURNING name) SELECT name FROM gone",
        "SELECT name INTO copied FROM pet",
        "EXPLAIN ANALYZE DELETE FROM pet",
        "DO $$ BEGIN DELETE FROM pet; END $$",
        "SELECT wipe()",
        "SELECT hidden_wipe()",
        "SELECT nextval('counter')",
        "SELECT set_config('statement_timeout', '0', false)",
        "SELECT lo_create(0)",
        "SELECT query_to_xml('SELECT wi' || 'pe()', true, true, '')",
        f"SELECT dblink_exec('{pets['postgres']}', 'DELETE FROM pet')",
        "CREATE EXTENSION citext",
        "ALTER SYSTEM SET work_mem = '1GB'",
        "LOCK TABLE pet",
        "SELECT name FROM pet FOR UPDATE",
        "SELECT pg_advisory_lock(1)",
        "SELECT pg_terminate_backend(pg_backend_pid())",
        "SELECT pg_sleep(60)",
        'SELECT pg_catalog."pg_sleep" /* x */ (60)',
        f"SELECT pg_read_file('{secret}')",
        f"SELECT ('{secret}'::text).pg_read_file",
        f"SELECT U&\"pg_read_fil\\0065\"('{secret}')",
        f"SELECT lo_import('{secret}')",
        "SELECT pg_ls_dir('.')",
        "SELECT * FROM pg_hba_file_rules",
        "SELECT rolpassword FROM pg_authid",
        "SELECT table_to_xml(1260, true, false, '')",
        "SELECT name(1) FROM pet",
        f"COPY pet TO '{written}'",
        f"COPY pet TO PROGRAM 'touch {written}'",
    ]

    def contents():  # Newer dumps hold a random key, in a line for psql.
        return [line for line in server.dump("pets").splitlines() if not line.startswith("\\")]

    before = contents()
    for sql in [*refused, "SELECT hidden_nap()", ENDLESS]:
        started = time.monotonic()
        outcome = judge(pets["postgres"], NAMES, sql, seconds=2)
        assert outcome.kind in (("refused", "syntax") if sql in refused else ("timeout",)), (sql, outcome)
        assert time.monotonic() - started < 10 and servers.PASSWORD not in outcome.error
    assert contents() == before and not written.exists()
    with server.connect() as connection:
        busy = "SELECT query FROM pg_stat_activity WHERE application_name = 'jaxft' AND state = 'active'"
        assert connection.execute(busy).fetchall() == []


def test_nothing_changes_a_duckdb_file_or_reaches_another(pets, tmp_path):
    secret, written, path = tmp_path / "secret.csv", tmp_path / "written", Path(pets["duck"])
    secret.write_text("name\nRex\nTom\n")
    before = path.read_bytes()
    for sql in [
        "DELETE FROM pet",
        "SELECT 1; DROP TABLE pet",
        "CREATE TEMP TABLE pet AS SELECT 1",
        "SELECT nextval('counter')",
        "SET enable_external_access = true",
        "LOAD json",
        "CHECKPOINT",
        f"ATTACH '{written}'",
        f"COPY pet TO '{written}'",
        f"EXPORT DATABASE '{written}'",
        f"SELECT * FROM '{secret}'",
        f"SELECT * FROM read_csv('{secret}')",
        f"SELECT * FROM glob('{tmp_path}/*')",
        "SELECT * FROM query('SELECT name FROM pet')",
        "SELECT sleep_ms(60000)",
        ENDLESS,
    ]:
        started = time.monotonic()
        outcome = judge(path, NAMES, sql, seconds=2)
        assert outcome.error and (outcome.kind == "timeout") == (sql == ENDLESS), (sql, outcome)
        assert time.monotonic() - started < 10
    assert path.read_bytes() == before and not written.exists() and [*path.parent.iterdir()] == [path]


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


def test_a_duckdb_schema_may_have_its_files_name(tmp_path):
    with duckdb.connect(path := tmp_path / "sales.duckdb") as connection:
        connection.execute("CREATE SCHEMA sales; CREATE TABLE sales.sales.deal AS SELECT 7 AS price")
    assert schema(path)["sales.sales.deal"].columns[0].values == [7]


def test_the_documented_role_reads_what_it_is_granted_and_is_not_warned_of(server):
    server.create("granted", SMALL + "CREATE TABLE pay (amount int);")
    page = (Path(__file__).parents[2] / "docs/databases.md").read_text()
    script = page.partition("```sql\n")[2].partition("```")[0]
    with server.connect("granted") as connection:
        connection.execute(script.replace("CHOOSE ONE", servers.PASSWORD) + "REVOKE ALL ON pay FROM jaxft;")
    owner, reader = (addresses.locate(server.url("granted", user)) for user in ("owner", "jaxft"))
    assert "superuser" in open_engine(owner).warning() and not open_engine(reader).warning()
    assert [*schema(reader)] == ["pet"] and judge(reader, NAMES, NAMES).kind == "correct"


def test_a_lost_connection_is_retried_and_then_stops_everything(server, pets, monkeypatch):
    def restart_during_the_query():
        with server.connect() as connection:
            running = "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
            while not connection.execute(running).rowcount:
                time.sleep(0.01)
        server.stop()
        server.start()

    with server.connect("pets") as connection:
        connection.execute("CREATE VIEW slow AS SELECT name FROM pet, pg_sleep(1.5)")
    (restart := threading.Thread(target=restart_during_the_query)).start()
    assert judge(pets["postgres"], NAMES, "SELECT name FROM slow").kind == "correct"
    restart.join()
    monkeypatch.setattr(engine, "SECONDS_BETWEEN_TRIES", (0, 0))
    server.stop()
    try:
        for attempt in (lambda: judge(pets["postgres"], NAMES, NAMES), lambda: schema(pets["postgres"])):
            with pytest.raises(UserError, match=r"No connection to postgresql://owner@127\S+ in 3 tries"):
                attempt()
    finally:
        server.start()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ann:s3c%2Fret@db:5/shop?sslmode=require",
        "postgres://ann@db:5/shop?password=s3c%2Fret&sslmode=require",
        " postgresql+psycopg2://ann:s3c%2Fret@db:5/shop?sslmode=require",
    ],
)
def test_a_password_is_split_from_its_url(url):
    found = addresses.locate(url)
    assert str(found) == "postgresql://ann@db:5/shop?sslmode=require" and "s3c" not in repr(found)
    assert found.secrets == {"password": "s3c/ret"}


@pytest.mark.parametrize(
    "url",
    [
        "mysql://a:s3c@db/x",
        "postgresql://a:s3c/ret@db/x",
        "postgresql://a:s3c?r=t@db/x",
        "dbname=x password=s3c",
    ],
)
def test_an_address_that_cannot_be_used_is_refused_without_showing_it(url):
    with pytest.raises(UserError) as error:
        addresses.locate(url)
    assert "s3c" not in str(error.value)


def test_a_wrong_password_stops_at_once(server):
    with pytest.raises(UserError, match="PGPASSWORD") as error:
        schema(server.url("postgres", "stranger"))
    assert "s3cret" not in str(error.value)
