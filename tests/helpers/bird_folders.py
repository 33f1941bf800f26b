"""Small folders in BIRD's layout, for the tests beside this file."""

import contextlib
import csv
import json
import re
import sqlite3

from jaxft.tasks.base import Context
from jaxft.tasks.bird import BirdTask

SHOP = """
CREATE TABLE customer (id INTEGER PRIMARY KEY, name TEXT, city TEXT);
CREATE TABLE "order" (id INTEGER PRIMARY KEY, customer_id INTEGER REFERENCES customer(id), "Unit Price" REAL);
INSERT INTO customer VALUES (1, 'Ann', 'Oslo'), (2, 'O''Hara', 'Oslo'), (3, 'Cy', 'Lima');
INSERT INTO "order" VALUES (1, 1, 2.5), (2, 3, 4.0);
"""


def make_database(path, script=SHOP):
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA synchronous = OFF;" + script)
    return path


def record(sql="SELECT name FROM customer", **fields):
    return {"db_id": "shop", "question": "Who buys?", "evidence": "", "SQL": sql} | fields


def make_split(folder, name, records=None, script=SHOP):
    records = records or [record()]
    for db_id in {each["db_id"] for each in records}:
        make_database(folder / f"{name}_databases" / db_id / f"{db_id}.sqlite", script)
    (folder / f"{name}.json").write_text(json.dumps(records))
    return folder


def make_table(path, rows, header=("question", "SQL")):
    """A user's CSV file. It has no database until `make_database` puts one beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def count_tokens(texts):
    return [len(re.findall(r"\w+|\W", text)) for text in texts]


def make_context(room=10_000, answer_room=0, count=count_tokens):
    def tokenize(texts):
        return [range(size) for size in count(texts)]

    return Context(max_length=room, room=room, answer_room=answer_room, tokenize=tokenize)


def load(path, split, *, room=10_000, answer_room=0, count=count_tokens, **options):
    context = make_context(room, answer_room, count)
    return list(BirdTask(path=str(path), **options).examples(split, context)), context.notes


def questions(path, split, **options):
    return [example.info["question"] for example in load(path, split, **options)[0]]


def prompt_of(example):
    return example.messages[0]["content"]
