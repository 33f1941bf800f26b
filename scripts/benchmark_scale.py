"""Time and peak memory of `jaxft plan` on many records, cold and warm, and on oversized ones.

python scripts/benchmark_scale.py chats 200000 2000000
python scripts/benchmark_scale.py questions 200000 2000000
python scripts/benchmark_scale.py oversized
"""

import argparse
import contextlib
import json
import os
import random
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

DATABASES = 10_000
CAP = 2 * 10**9
SMALL = '{"prompt": "Which?", "completion": "This."}\n' * 9
# A file's name, start, repeated piece with its count, and end.
OVERSIZED = {
    "nothing oversized": ("a.jsonl", SMALL, "", 0, ""),
    "a CSV cell of 400 MB": ("a.csv", "prompt,completion\na,", "x", 400 * 10**6, "\n"),
    "a JSON record of 81 MB": ("a.json", '[{"prompt": [', "[],", 27 * 10**6, "[]]}]"),
    "a JSON line of 81 MB": ("a.jsonl", SMALL + '{"prompt": [', "[],", 27 * 10**6, "[]]}\n"),
    "a row of 21 million cells": ("a.csv", "prompt,completion\n", "a,", 21 * 10**6, "\n"),
    "a legal record of 16 million characters": (
        "a.jsonl",
        SMALL + '{"completion": "Yes.", "prompt": "',
        "the tide ",
        16 * 10**6 // 9,
        '"}\n',
    ),
}


def plan(label: str, recipe: str, data: Path, model: str, cap: int | None = None) -> None:
    """Memory is the largest sum of the resident sets of all its processes, looked at 10 times a second."""
    command = [sys.executable, "-m", "jaxft.plan", "--config", recipe, f"--config.model.name={model}"]
    command += [f"--config.tasks.{recipe}.path={data}"]
    before, started, peak = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        if cap:
            process.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(True))))
            time.sleep(0.1)
        output.seek(0)
        lines = output.read().splitlines()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(f"{label}: {time.monotonic() - started:.1f} s, {cpu:.1f} CPU s, {peak / 1e6:,.0f} MB", flush=True)
    for line in lines[-1:] if process.returncode else [each for each in lines if "dropped" in each]:
        print(f"    exit {process.returncode}: {line.strip()[:200]}", flush=True)


def chats(count: int) -> Iterator[dict[str, str]]:
    generator = random.Random(0)
    for number in range(count):
        other = generator.randrange(10**6)
        yield {
            "prompt": f"What is the sum of {number} and {other}?",
            "completion": f"It is {number + other}.",
        }


def questions(count: int) -> Iterator[dict[str, str]]:
    generator = random.Random(0)
    for number in range(count):
        shop = generator.randrange(DATABASES)
        sql = f"SELECT name FROM item_{shop} WHERE price > {number}"
        yield {"db_id": f"shop_{shop}", "question": f"Which items cost more than {number}?", "sql": sql}


def write_databases(folder: Path) -> None:
    """In the layout of SynSQL-2.5M."""
    for shop in range(DATABASES):
        (home := folder / f"databases/shop_{shop}").mkdir(parents=True)
        with contextlib.closing(sqlite3.connect(home / f"shop_{shop}.sqlite")) as connection:
            connection.executescript(
                f"PRAGMA synchronous = OFF; CREATE TABLE item_{shop} (name TEXT, price REAL);"
                f"INSERT INTO item_{shop} VALUES ('pen', 2), ('ink', 7);"
            )


def write(path: Path, parts: Iterable[str]) -> Path:
    with path.open("w") as file:
        file.writelines(parts)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=("chats", "questions", "oversized"))
    parser.add_argument("counts", type=int, nargs="*")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, kind = Path(scratch), options.kind
        os.environ["JAXFT_CACHE"] = str(folder / "cache")
        for label, (name, start, piece, count, end) in OVERSIZED.items() if kind == "oversized" else ():
            plan(label, "sft", write(folder / name, (start, piece * count, end)), options.model, CAP)
        if kind == "questions":
            write_databases(folder)
        for count in options.counts:
            os.environ["JAXFT_CACHE"] = str(folder / f"cache-{count}")
            recipe, records = ("sft", chats(count)) if kind == "chats" else ("bird", questions(count))
            data = write(folder / "data.jsonl", (json.dumps(record) + "\n" for record in records))
            for state in ("cold", "warm"):
                plan(f"{count:,} {kind}, {state}", recipe, data, options.model)


if __name__ == "__main__":
    main()
