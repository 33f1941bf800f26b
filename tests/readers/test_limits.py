"""Oversized records are refused before they are read whole. scripts/benchmark_scale.py times that."""

import json
import tracemalloc

import pytest
import tiny
from saved_files import chat, read

from jaxft.errors import UserError
from jaxft.readers import delimited, files, json_records


@pytest.mark.parametrize(
    ("name", "start", "piece", "cause"),
    [
        ("a.csv", "prompt,completion\na,b\nc,", "x", "line 3 starts a record that is longer than"),
        ("a.csv", 'prompt,completion\na,b\nc,"', "x\n", "line 3 starts a record that is longer than"),
        ("a.csv", "prompt,completion\na,b\nc,", ",", "line 3 has more than 16,384 cells"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "', "x", "line 2 starts a record that is longer than"),
        ("a.json", '[{"prompt": "', "x", "line 1 starts a record that is longer than"),
        ("a.json", '[{"prompt": [', "[],", "line 1 starts a record with too many values"),
    ],
)
def test_no_more_than_the_limit_is_read(tmp_path, monkeypatch, name, start, piece, cause):
    monkeypatch.setattr(files, "BLOCK", 2**12)
    monkeypatch.setattr(delimited, "_LONGEST_ROW", 2**16)
    monkeypatch.setattr(json_records, "_LONGEST_RECORD", 2**16)
    monkeypatch.setattr(json_records, "_MOST_BYTES", 2**19)
    (tmp_path / name).write_text(start + piece * 2**23)
    tracemalloc.start()
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("indent", [None, 1])
def test_records_are_the_same_wherever_a_block_ends(tmp_path, monkeypatch, wrapped, indent):
    records = [
        {"prompt": f'Is {n} \\ "é" \U0001f600?' * (n % 7 + 1), "completion": 1.5 * n} for n in range(200)
    ]
    value = {"version": 1, "data": records, "notes": ["end"]} if wrapped else records
    (tmp_path / "a.json").write_text(json.dumps(value, indent=indent))
    for block in (600, 601, 777, 2**20):
        monkeypatch.setattr(files, "BLOCK", block)
        found = [[turn["content"] for turn in each.messages] for each in read(tmp_path / "a.json")[0]]
        assert found == [[each["prompt"], str(each["completion"])] for each in records]


def test_a_record_that_opens_with_a_list_of_turns_is_no_wrapper(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK", 600)
    record = {"earlier": [{"prompt": "a"}], "prompt": "b", "completion": "c"}
    (tmp_path / "a.json").write_text(json.dumps(record, indent=1) * 50)
    assert len(read(tmp_path / "a.json")[0]) == 50


def test_a_huge_text_is_found_too_long_from_its_start(llama):
    chats = tiny.make_job(llama).encoder.chat
    (((ids, _),),) = chats.encode([chat(("user", "word " * 10**6), ("assistant", "Yes."))])
    assert 128 < len(ids) < 2**19
