import csv
import json

import pytest
from saved_files import save, table_text, turns

from jaxft.errors import UserError
from jaxft.readers import tables
from jaxft.readers.encodings import Decoding

RECORDS = [
    {"prompt": "Café, or thé; which?", "completion": 'He said "both" – twice.'},  # noqa: RUF001
    {"prompt": "North America?", "completion": "NA"},
    {"prompt": "Two\n\nlines\tand a tab", "completion": "    indented\nnull"},
    {"prompt": '"Quoted" first', "completion": "007"},
]
EXPECTED = [[("user", record["prompt"]), ("assistant", record["completion"])] for record in RECORDS]
CLEAN = table_text(RECORDS)
BODY = CLEAN.partition("\n")[2]
QUOTED = table_text(RECORDS, quoting=csv.QUOTE_ALL)
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
FORMS = {
    "semicolons.csv": table_text(RECORDS, ";"),
    "tabs.csv": table_text(RECORDS, "\t"),
    "pipes.CSV": table_text(RECORDS, "|"),
    "title.csv": 'Prompt\n"Ours, from 2024\n\n' + CLEAN,
    "padded title.csv": "Answer,\n,\n" + CLEAN,
    "excel hint.csv": "sep=;\n" + table_text(RECORDS, ";"),
    "blank rows.csv": "prompt,completion\n\n,\n  \n" + BODY + ",\n\n",
    "header case.csv": " PROMPT,Completion\n" + QUOTED.partition("\n")[2],
    "spaced.csv": QUOTED.replace('","', '" , "'),
    "trailing separator.csv": table_text(RECORDS, lineterminator=",\n"),
    "index.csv": table_text([{"": number} | record for number, record in enumerate(RECORDS)]),
    "joined.csv": table_text(RECORDS[:2]) + table_text(RECORDS[2:]),
    "no final newline.csv": CLEAN.rstrip("\n"),
    "lines.json": "\n".join(LINES),
    "blank lines.jsonl": "\n" + "\n \n".join(LINES),
    "list.jsonl": json.dumps(RECORDS, ensure_ascii=False),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "key case.json": json.dumps([{name.title(): text for name, text in each.items()} for each in RECORDS]),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_reads_alike_however_it_was_saved(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"):
        for newline in ("\n", "\r\n", "\r"):
            (tmp_path / name).write_bytes(FORMS[name].replace("\n", newline).encode(encoding))
            assert turns(tmp_path / name) == EXPECTED, (encoding, newline)


def test_numbers_are_read_as_they_are_written(tmp_path):
    written = ["0", "1.50", "1e3", "12345678901234567890", "false"]
    (tmp_path / "a.jsonl").write_text("".join(f'{{"prompt": 7, "answer": {each}}}\n' for each in written))
    assert turns(tmp_path / "a.jsonl") == [[("user", "7"), ("assistant", each)] for each in written]
    path = save(tmp_path / "a.parquet", [{"prompt": 2.5, "answer": 0}])
    assert turns(path) == [[("user", "2.5"), ("assistant", "0")]]


def test_records_carry_their_line_and_snake_case_keys(tmp_path):
    (tmp_path / "a.csv").write_text('Title\nQuestion,Gold SQL,dbId\n"a\nb",c,d\n\ne,f,g\n')
    assert list(tables.read_records(tmp_path / "a.csv", ["question"], Decoding())) == [
        (f"{tmp_path}/a.csv, line 3", {"question": "a\nb", "gold_sql": "c", "db_id": "d"}),
        (f"{tmp_path}/a.csv, line 6", {"question": "e", "gold_sql": "f", "db_id": "g"}),
    ]
    places = [
        place for place, _ in tables.read_records(save(tmp_path / "a.json", RECORDS), ["prompt"], Decoding())
    ]
    assert places == [f"{tmp_path}/a.json, line {line}" for line in (2, 6, 10, 14)]


def test_a_cell_may_be_longer_than_the_csv_modules_limit(tmp_path):
    text = 'a "b", ' * 40_000
    assert turns(save(tmp_path / "a.csv", [{"prompt": text, "answer": "c"}]))[0][0] == ("user", text)


BROKEN = [
    ("a.csv", "prompt,answer\na,b\nHello, you,hi\n", "line 3 has 3 cell.*header on line 1 has 2"),
    ("a.csv", "prompt,answer,\na,b,\nHello, you,hi\n", "line 3 has 3 cell"),
    ("a.csv", "prompt,answer\na,first\nsecond line\n", "line 3 has 1 cell"),
    ("a.csv", 'prompt,answer\na,"b\nc,d\n', "line 2 has a cell that opens with a quote"),
    ("a.tsv", 'prompt\tanswer\n"Hi" he said\tb\n', "line 2 has a cell that opens with a quote"),
    ("a.csv", "prompt,answer,answer\na,b,c\n", "line 1 has two columns called answer"),
    ("a.csv", "prompt,answer,Answer\na,b,c\n", "line 2 has two fields that both read as answer"),
    ("a.csv", "Hello,Hi\n", "has no header.*'Hello,Hi'"),
    ("a.csv", "prompt,answer\n", "has no record"),
    ("a.csv", "PK\3\4\0\0", "line 1 holds NUL bytes"),
    ("a.json", '[\n{"prompt": "a",\n "answer": b}\n]', "line 3, in the record from line 2, is not JSON"),
    ("a.json", '[\n{"prompt": "a", "answer": "b"},\n', "cut off after the record on line 2"),
    ("a.json", "// Ours\n[]", "line 1 is not JSON.*at '// Ours'"),
    ("a.json", '[{"prompt": "a", "answer": "b"}, 5]', "line 1, record 2 must be an object"),
    ("a.jsonl", '{"prompt": "a", "answer": "b", "answer": "c"}', "line 1.*answer appears twice"),
    ("a.jsonl", '{"prompt": ' + "[" * 70 + "]" * 70 + "}", "line 1 is nested more than 64"),
    ("a.jsonl", '{"prompt": ' + "[" * 99_999 + "]" * 99_999 + "}", "line 1.*nested"),
    ("a.jsonl", '{"prompt": "' + "a" * 2**24 + '"}', "line 1 holds more than 16,777,216 characters"),
    ("a.parquet", "prompt,answer\n", "not a readable Parquet file"),
    ("a.xlsx", "", "one kind: .csv"),
]


@pytest.mark.parametrize(("name", "text", "message"), BROKEN, ids=[message for *_, message in BROKEN])
def test_what_cannot_be_read_for_sure_is_named_by_file_line_and_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        turns(tmp_path / name)


def test_quotes_that_could_join_the_lines_of_an_unquoted_tsv_are_named(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\n"Go on\tWhere?\nIs it 5"\tIt is.\n')
    with pytest.raises(UserError, match=r"line 2 starts 2 lines .* 2 rows if the quotes are text"):
        turns(tmp_path / "a.tsv")


def test_a_header_that_is_repeated_in_another_order_holds_from_there_on(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\na,b\nCompletion,Prompt\nd,c\n")
    assert turns(tmp_path / "a.csv") == [[("user", x), ("assistant", y)] for x, y in ("ab", "cd")]
