"""Writes records as files, and reads them back through the SFT task."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet

from jaxft.tasks import Context
from jaxft.tasks.sft import SftTask


def table_text(records, delimiter=",", nested=json.dumps, **options):
    text = io.StringIO()
    names = list(dict.fromkeys(name for record in records for name in record))
    writer = csv.DictWriter(text, names, delimiter=delimiter, **{"lineterminator": "\n"} | options)
    writer.writeheader()
    for record in records:
        writer.writerow({k: nested(v) if isinstance(v, list | dict) else v for k, v in record.items()})
    return text.getvalue()


def save(path, records):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), path)
        return path
    text = {
        ".json": lambda: json.dumps(records, indent=1),
        ".jsonl": lambda: "".join(json.dumps(record) + "\n" for record in records),
        ".csv": lambda: table_text(records),
        ".tsv": lambda: table_text(records, "\t"),
    }[path.suffix]()
    path.write_bytes(text.encode())
    return path


def read(path, split="train", **options):
    """The examples, and the notes."""
    context = Context(max_length=99, room=99, answer_room=0, tokenize=None)
    return SftTask(path=str(path), **{"holdout": 0.0} | options).examples(split, context), context.notes


def turns(path, **options):
    return [[(m["role"], m["content"]) for m in example.messages] for example in read(path, **options)[0]]


def chat(*pairs):
    return [{"role": role, "content": text} for role, text in pairs]
