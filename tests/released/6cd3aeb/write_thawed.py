"""Wrote `runs/thawed` and `thawed.json`, in the way of write.py. The run's third step is after its thaw."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import runs

from jaxft import api

HERE = Path(__file__).resolve().parent
KEYS = {
    "adapter.starts_at": "more:",
    "adapter.thaw": 0.3,
    "train.steps": 3,
    "evaluation.every": 1,
    "checkpoint.keep_latest": 3,
    "output_dir": "runs/thawed",
}

with tempfile.TemporaryDirectory() as scratch:
    os.chdir(shutil.copytree(HERE.parent, Path(scratch).resolve() / "released") / HERE.name)
    run = api.train("recipes.py:thawed", KEYS).folder
    stored = shutil.copytree(run, HERE / run, ignore=shutil.ignore_patterns(".lock", "report.html"))
    for path in stored.rglob("*"):
        if path.suffix in (".json", ".jsonl", ".md", ".txt"):
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    api.train("recipes.py:thawed", KEYS | {"train.steps": 5})
    (HERE / "thawed.json").write_text(json.dumps({"log_of_5_steps": runs.log(run)}, indent=1) + "\n")
