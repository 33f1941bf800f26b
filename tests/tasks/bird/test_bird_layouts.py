import json

import pyarrow
import pyarrow.parquet
import pytest
from bird_folders import load, make_database, make_split, make_table, prompt_of, questions, record

from jaxft.errors import UserError
from jaxft.tasks.bird import BirdTask

ROWS = [(f"Who is number {n}?", f"SELECT name FROM customer WHERE id = {n}") for n in range(20)]


@pytest.fixture
def shop(tmp_path):
    make_database(tmp_path / "shop/shop.db")
    return make_table(tmp_path / "shop/questions.csv", ROWS).parent


def test_spider_has_two_train_files_and_its_own_names(tmp_path):
    for name in ("train_spider", "train_others", "dev", "test"):
        entry = {"db_id": "shop", "question": name, "query": "SELECT 1", "sql": {"select": []}}
        (tmp_path / f"{name}.json").write_text(json.dumps([entry]))
    make_database(tmp_path / "database/shop/shop.sqlite")
    make_database(tmp_path / "test_database/shop/shop.sqlite", "CREATE TABLE secret (x)")
    splits = [questions(tmp_path, split) for split in ("train", "validation", "test")]
    assert splits == [["train_spider", "train_others"], ["dev"], ["test"]]
    for options in ({}, {"test_path": str(tmp_path / "test.json")}):
        (example,), _ = load(tmp_path, "test", **options)
        assert "secret" in prompt_of(example) and example.messages[1]["content"] == "SELECT 1"


def test_real_spider_evaluates_and_trains_unchanged(shared_data):
    folder = shared_data / "spider"
    examples, notes = load(folder, "validation")
    gold = [line.split("\t")[0] for line in (folder / "dev_gold.sql").read_text().splitlines()]
    outcomes = [BirdTask().score(*pair).details["outcome"] for pair in zip(examples, gold, strict=True)]
    assert outcomes == ["correct"] * 30 and not notes
    assert [len(questions(folder / "dev.json", split)) for split in ("train", "validation")] == [24, 6]


def test_mini_dev_serves_as_dev_unless_dev_is_there(tmp_path):
    mini = make_split(tmp_path / "minidev/MINIDEV", "dev", [record(question="mini")])
    (mini / "dev.json").rename(mini / "mini_dev_sqlite.json")
    assert questions(tmp_path, "validation") == ["mini"]
    make_split(tmp_path / "dev", "dev", [record(question="dev")])
    assert questions(tmp_path, "validation") == ["dev"]
    assert questions(tmp_path, "validation", validation_path=str(mini)) == ["mini"]


def test_a_stray_database_does_not_hide_a_benchmark(tmp_path):
    make_split(tmp_path, "train", [record(question=text) for text in "abcde"])
    make_database(tmp_path / "scratch.db")
    assert questions(tmp_path, "train") == list("abcde")


def test_a_table_gives_the_examples_of_birds_layout_in_every_format(tmp_path):
    records = [
        record(sql, question=text, evidence="NA") for text, sql in [*ROWS, ("Zoë, “who”?", "SELECT 1")]
    ]
    expected = [
        example.messages for example in load(make_split(tmp_path / "bird", "train", records), "train")[0]
    ]
    make_database(tmp_path / "shop.sqlite")
    plain = [{"Question": each["question"], "Hint": "NA", "Query": each["SQL"]} for each in records]
    make_table(tmp_path / "a.csv", [each.values() for each in plain], plain[0])
    lines = ["Our questions", "", "\t".join(plain[0]), *("\t".join(each.values()) + " " for each in plain)]
    (tmp_path / "a.tsv").write_text("\r\n".join(lines), encoding="utf-16")
    (tmp_path / "a.json").write_text(json.dumps(records))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, plain)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(plain), tmp_path / "a.parquet")
    for suffix in ("csv", "tsv", "json", "jsonl", "parquet"):
        assert [each.messages for each in load(tmp_path / f"a.{suffix}", "train", holdout=0)[0]] == expected


def test_numbers_are_read_as_text_and_nan_as_nothing(shop):
    rows = [{"question": 2024, "sql": "SELECT 1", "evidence": float("nan"), "difficulty": 3}]
    (shop / "numbers.json").write_text(json.dumps(rows))
    (example,), _ = load(shop / "numbers.json", "train", holdout=0)
    assert prompt_of(example).endswith("query.\nQuestion: 2024") and example.info["difficulty"] == "3"


def test_a_fifth_of_a_table_is_held_out_whatever_its_order(shop):
    train, held = questions(shop, "train"), questions(shop, "validation")
    assert len(held) == 4 and sorted(train + held) == sorted(text for text, _ in ROWS)
    assert questions(shop, "test") == []
    make_table(shop / "questions.csv", ROWS[::-1])
    assert questions(shop / "questions.csv", "validation") == held[::-1]
    assert [len(questions(shop, "validation", holdout=share)) for share in (0, 0.01, 0.5, 0.99)] == [
        0,
        1,
        10,
        19,
    ]


def test_copies_of_a_question_stay_on_one_side(shop):
    make_table(
        shop / "questions.csv", [*ROWS, *((text.upper().replace("?", " ."), sql) for text, sql in ROWS)]
    )
    train, held = (
        {each.messages[1]["content"] for each in load(shop, split)[0]} for split in ("train", "validation")
    )
    assert (len(train), len(held), train & held) == (16, 4, set())
    make_table(shop / "questions.csv", [ROWS[0]] * 9)
    with pytest.raises(UserError, match="only one distinct question"):
        load(shop, "train")


def test_a_validation_table_replaces_the_holdout_and_borrows_the_database(shop, tmp_path):
    for table in (tmp_path / "elsewhere/held.csv", shop / "held.csv"):
        options = {"validation_path": str(make_table(table, [("New?", "SELECT 1"), ROWS[0]]))}
        train, notes = load(shop, "train", **options)
        assert len(train) == 20
        assert notes == {"train questions are also in validation_path, which flatters its scores": 1}
        assert questions(shop, "validation", **options) == ["New?", ROWS[0][0]]


def test_a_share_of_a_benchmark_can_be_held_out(tmp_path):
    make_split(tmp_path, "train", [record(sql, question=text) for text, sql in ROWS])
    make_split(make_split(tmp_path, "dev", [record(question="dev")]), "test")
    assert len(questions(tmp_path, "validation", holdout=0.25)) == 5
    assert questions(tmp_path, "test", holdout=0.25) == ["dev"]
    with pytest.raises(UserError, match="Set one of them to 0"):
        BirdTask(holdout=0.25, holdout_databases=1)


def test_a_smaller_train_fraction_is_part_of_a_larger_and_leaves_validation_alone(shop):
    quarter, half, whole = (set(questions(shop, "train", train_fraction=share)) for share in (0.25, 0.5, 1))
    assert (len(quarter), len(half)) == (4, 8) and quarter < half < whole
    assert questions(shop, "validation", train_fraction=0.25) == questions(shop, "validation")


def test_several_databases_need_a_db_id(shop):
    make_database(shop / "zoo.sqlite", "CREATE TABLE animal (name)")
    with pytest.raises(UserError, match=r"line 2: .*any of shop\.db, zoo\.sqlite"):
        load(shop, "train")
    rows = [("zoo", "Who?", "SELECT name FROM animal"), ("shop.db", *ROWS[0])]
    make_table(shop / "questions.csv", rows, ("DB Id", "question", "sql"))
    assert [each.info["db_id"] for each in load(shop, "train", holdout=0)[0]] == ["zoo", "shop"]
    (shop / "zoo.sqlite").unlink()
    with pytest.raises(UserError, match="line 2: db_id 'zoo' names no database"):
        load(shop, "train")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda shop: make_table(shop / "more.csv", ROWS), r"several tables: more\.csv, questions\.csv"),
        (lambda shop: (shop / "questions.csv").unlink(), "holds no questions for the database"),
        (lambda shop: make_table(shop / "questions.csv", []), r"questions\.csv"),
        (
            lambda shop: make_table(shop / "questions.csv", [ROWS[0], ("Why?", " ")]),
            'line 3: "SQL" is missing',
        ),
        (
            lambda shop: make_table(shop / "questions.csv", ROWS, ("question", "answer")),
            "has question, answer",
        ),
    ],
)
def test_a_mistake_in_a_folder_or_table_is_named(shop, change, message):
    change(shop)
    with pytest.raises(UserError, match=message):
        load(shop, "train")


def test_a_table_and_its_database_need_each_other(shop):
    with pytest.raises(UserError, match="is a database"):
        load(shop / "shop.db", "train")
    (shop / "shop.db").unlink()
    with pytest.raises(UserError, match="no database beside it"):
        load(shop / "questions.csv", "train")


def test_broken_sql_in_a_table_is_dropped_with_its_line(shop):
    make_table(shop / "questions.csv", [ROWS[0], *[("How old?", "SELECT age FROM customer")] * 7])
    examples, notes = load(shop, "train", holdout=0)
    assert (len(examples), notes.total(), len(notes)) == (1, 7, 6)
    assert "questions.csv, line 3: no such column: age" in next(iter(notes))


def test_sql_from_a_word_processor_stays_in_a_validation_table_and_is_named(shop):
    table = make_table(shop / "held.csv", [ROWS[0], ("Who?", "SELECT \u2018Ann\u2019")])
    examples, notes = load(shop, "validation", validation_path=str(table))
    (note,) = notes
    assert len(examples) == 2 and "bound to score 0" in note and "held.csv, line 3: no such column" in note


def test_questions_without_sql_are_predicted_in_birds_submission_format(tmp_path):
    make_split(tmp_path, "test", [record(""), {"db_id": "shop", "question": "Where?"}, record(" ")])
    examples, _ = load(tmp_path, "test")
    assert [len(example.messages) for example in examples] == [1, 1, 1]
    assert questions(tmp_path, "validation") == []
    assert prompt_of(examples[0]) == prompt_of(load(make_split(tmp_path, "train"), "train")[0][0])
    BirdTask().write_predictions(tmp_path / "out", examples, ["```sql\nSELECT 1\n```", "SELECT 2", ""])
    assert list(json.loads((tmp_path / "out.bird.json").read_text()).items()) == [
        (str(index), f"{sql}\t----- bird -----\tshop")
        for index, sql in enumerate(["SELECT 1", "SELECT 2", ""])
    ]


def test_a_test_table_needs_only_questions(shop):
    table = make_table(shop / "new.csv", [("Who, and where?",), ("Why?",)], ("Question",))
    examples, _ = load(shop, "test", test_path=str(table))
    assert [(each.info["question"], each.is_answered) for each in examples] == [
        ("Who, and where?", False),
        ("Why?", False),
    ]
    assert len(questions(shop, "train", test_path=str(table))) == 16
