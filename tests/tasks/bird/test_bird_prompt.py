import contextlib
import sqlite3

import pytest
from bird_folders import count_tokens, load, make_database, make_split, prompt_of, record

from jaxft.sql.engines import sqlite
from jaxft.tasks.bird.prompt import CreateTable, Detail

SHOP_TEXT = """\
CREATE TABLE customer (
id integer PRIMARY KEY,
name text, -- 'Ann', 'O''Hara'
city text -- 'Oslo', 'Lima'
);
CREATE TABLE `order` (
id integer PRIMARY KEY,
customer_id integer REFERENCES customer(id),
`Unit Price` real -- 2.5, 4.0
);
Answer with one SQLite query.
"""


def describe(folder, name, data):
    path = folder / "dev_databases/shop/database_description" / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)


def test_the_schema_comes_first_and_is_the_same_for_every_question(tmp_path):
    make_split(tmp_path, "dev", [record(), record(question="How dear?", evidence="dear means price")])
    assert [prompt_of(example) for example in load(tmp_path, "validation")[0]] == [
        SHOP_TEXT + "Question: Who buys?",
        SHOP_TEXT + "Evidence: dear means price\nQuestion: How dear?",
    ]
    assert "--" not in prompt_of(load(tmp_path, "validation", example_values=0)[0][0])


def test_matched_names_follow_the_question_and_leave_out_what_is_excluded(tmp_path):
    make_split(tmp_path, "dev", [record(question="Which city pays which unit price?")])

    def ending(**options):
        return prompt_of(load(tmp_path, "validation", matched_names=8, **options)[0][0]).partition("?")[2]

    assert ending() == (
        "\nColumns: customer.city, `order`.`Unit Price`"
        "\nTables: `order` JOIN customer ON `order`.customer_id = customer.id"
    )
    assert ending(exclude_columns=("customer.city",)) == "\nColumns: `order`.`Unit Price`\nTables: `order`"
    assert ending(template="{{ question }} {{ names }}") == ending().replace("\n", " ", 1)


def test_a_question_that_mentions_no_name_has_lost_none(tmp_path):
    make_split(tmp_path, "dev", [record(question="Why?")])
    assert not any("lost" in note for note in load(tmp_path, "validation", matched_names=8)[1])


def test_the_schema_text_rebuilds_awkward_names_and_composite_keys(tmp_path):
    script = """
    CREATE TABLE "transaction" ("a`b" int, "current_date" text, "2 %" real, PRIMARY KEY ("2 %", "a`b"));
    CREATE TABLE "Sales Orders" (x int, "group" real, z REFERENCES "Sales Orders",
        FOREIGN KEY ("group", x) REFERENCES "transaction" ("2 %", "a`b"));
    INSERT INTO "transaction" VALUES (1, 'two' || char(10) || 'lines', 0.5);
    """
    tables = sqlite.Sqlite(make_database(tmp_path / "a.sqlite", script)).schema(2)
    text = CreateTable(sqlite.Sqlite.dialect).schema(tables, Detail(values=2)).rpartition(";")[0]
    assert "`current_date` text, -- 'two lines'" in text
    assert "PRIMARY KEY (`2 %`, `a``b`)" in text
    assert "FOREIGN KEY (`group`, x) REFERENCES `transaction`(`2 %`, `a``b`)" in text
    rebuilt = sqlite.Sqlite(make_database(tmp_path / "b.sqlite", text)).schema(0)
    assert CreateTable(sqlite.Sqlite.dialect).schema(rebuilt, Detail()) == CreateTable(
        sqlite.Sqlite.dialect
    ).schema(tables, Detail())


def test_scans_read_few_rows_and_small_values(tmp_path):
    script = f"""
    CREATE TABLE t (late, long, huge, raw, latin);
    INSERT INTO t
    VALUES (NULL, printf('%.99c', 'x'), printf('%.2000000c', 'x'), x'00', CAST(x'e974e9' AS TEXT));
    WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT {sqlite.SCANNED_ROWS})
    INSERT INTO t (late) SELECT CASE i WHEN {sqlite.SCANNED_ROWS} THEN 'unseen' ELSE 'seen' END FROM n;
    CREATE VIEW endless AS WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT MAX(i) AS top FROM n;
    CREATE VIEW broken AS SELECT * FROM gone;
    """
    table, view = sqlite.Sqlite(make_database(tmp_path / "a.sqlite", script)).schema(2)
    assert [column.values for column in table.columns] == [
        ["seen"],
        ["x" * 40 + "..."],
        [],
        [],
        ["\ufffdt\ufffd"],
    ]
    assert [column.name for column in view.columns] == ["top"]


def test_a_scan_is_cached_until_the_file_changes(tmp_path, monkeypatch):
    path = make_database(tmp_path / "a.sqlite")
    first = sqlite.Sqlite(path).schema(2)
    with monkeypatch.context() as patch:
        patch.setattr(sqlite, "_scan", None)
        assert sqlite.Sqlite(path).schema(2) == first
    make_database(path, "CREATE TABLE added (x);")
    assert sqlite.Sqlite(path).schema(2)[-1].name == "added"


@pytest.mark.parametrize(
    "data",
    [
        'original_column_name,column_name,column_description\nname,Name,"Café\nname"\n'.encode(),
        b"\xef\xbb\xbforiginal_column_name,column_description\r\nNAME ,Caf\xc3\xa9 name\r\n",
        b"original_column_name,column_description\r\nNAME ,Caf\xe9 name\r\ngone,x\r\ncity\r\n",
        "Customers\n\nOriginal Column Name;Column Description\n;\nname;Café name\n".encode("utf-16"),
    ],
)
def test_dirty_description_files_give_the_same_prompt(tmp_path, data):
    describe(make_split(tmp_path, "dev"), "Customer.csv", data)
    describe(tmp_path, "order.csv", b"\x00\x01 not a table")
    (example,), notes = load(tmp_path, "validation", descriptions=True)
    assert prompt_of(example).startswith(SHOP_TEXT.replace("Hara'", "Hara' | Café name"))
    assert any("file ignored" in note and "order.csv" in note for note in notes)
    assert prompt_of(load(tmp_path, "validation")[0][0]).startswith(SHOP_TEXT)


def test_a_schema_shrinks_by_levels_and_always_fits(tmp_path):
    make_split(tmp_path, "dev", [record(question="Highest unit prices?")])
    describe(tmp_path, "customer.csv", b"original_column_name,column_description\nname,given name")
    losses = []
    for room in range(160, 5, -1):
        (example,), notes = load(tmp_path, "validation", room=room, answer_room=12, descriptions=True)
        assert prompt_of(example).endswith("Question: Highest unit prices?")
        assert example.messages[1]["content"] == "SELECT name FROM customer"
        if "CREATE" in prompt_of(example):
            assert count_tokens([prompt_of(example)])[0] + 12 <= room
        losses += [note.partition(": ")[2] for note in notes if "shrunk" in note]
    assert list(dict.fromkeys(losses)) == [
        "no descriptions",
        "one example value a column",
        "no example values",
        "no example values or types",
        "only the columns nearest to the question",
    ]


def test_pruning_follows_the_question_and_keeps_the_joins(tmp_path):
    script = "".join(f"CREATE TABLE filler{number} (a, b, c, d, e);" for number in range(30))
    script += f"""
    CREATE TABLE heroes (id PRIMARY KEY, {", ".join(f"x{number}" for number in range(60))}, eyeColour);
    CREATE TABLE link (x REFERENCES heroes(id), y REFERENCES ability(id));
    CREATE TABLE ability (id PRIMARY KEY, label);
    """
    asked = {"question": "Which abilities go with blue?", "evidence": "blue is an eye colour"}
    records = [record("SELECT a FROM filler1", **asked), record("SELECT b FROM filler2", **asked)]
    first, second = load(make_split(tmp_path, "dev", records, script), "validation", room=130)[0]
    assert prompt_of(first) == prompt_of(second)
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(prompt_of(first).rpartition(";")[0])
        connection.execute("SELECT eyeColour FROM heroes h JOIN link ON h.id = x JOIN ability a ON a.id = y")
    assert "filler" not in prompt_of(first)


def test_schemas_are_counted_once_and_questions_in_a_batch(tmp_path):
    calls = []

    def count(texts):
        calls.append(texts)
        return count_tokens(texts)

    make_split(tmp_path, "dev", [record(question=f"Who is {number}?") for number in range(200)])
    assert load(tmp_path, "validation", room=50, count=count)[1].total() == 200
    assert len(calls) < 12
