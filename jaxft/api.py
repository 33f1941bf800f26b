"""The commands as functions, for scripts and notebooks. docs/python.md says what else is public.

`config` is a recipe's name, `FILE[:variant]`, or what `default_config()` returned. `keys` changes it, as
in `{"train.steps": 10}`. A mistake raises `UserError`.
"""

import dataclasses
import os
import time
from collections.abc import Mapping
from typing import Any, Literal

from ml_collections import ConfigDict

from jaxft import hosts, schema, settings, storage, terminal
from jaxft.config import default_config, task_config
from jaxft.errors import UserError
from jaxft.hf.merged import export_merged
from jaxft.hf.peft import export_adapter
from jaxft.job import Job
from jaxft.loaded import LoadedModel
from jaxft.scorer import run_evaluation
from jaxft.tasks import Example, Score, Task
from jaxft.trainer import run_training
from jaxft.training.run_folder import RunFolder

__all__ = [
    "Example",
    "LoadedModel",
    "Results",
    "Score",
    "Task",
    "UserError",
    "default_config",
    "evaluate",
    "export",
    "load",
    "task_config",
    "train",
]

_Path = str | os.PathLike[str]
_Keys = Mapping[str, Any]

terminal.quiet_libraries()


@dataclasses.dataclass(frozen=True)
class Results:
    folder: storage.Place
    """A `Path`, or for a bucket an `etils.epath.Path`."""
    scores: dict[str, Any]
    """The folder's `results.json`."""


def train(config: _Path | ConfigDict, keys: _Keys | None = None) -> Results:
    """Trains, evaluates, keeps the best checkpoint and exports it. Call it again to resume."""
    started = time.monotonic()
    recipe, checked = settings.load_config(config, settings.flatten(keys or {}))
    folder = run_training(recipe, checked, started)
    return Results(folder.path, hosts.on_first(lambda: storage.read_json(folder.results)))


def evaluate(
    config: _Path | ConfigDict | None = None,
    keys: _Keys | None = None,
    *,
    run: _Path | None = None,
    checkpoint: str | int = "best",
    split: Literal["validation", "test"] = "validation",
) -> Results:
    """Scores the untrained model of `config`, or a checkpoint of `run`, and writes its predictions."""
    _require_one(config=config, run=run)
    schema.require_choice("split", split, "validation", "test")
    out = run_evaluation(
        config, str(run) if run else None, str(checkpoint), split, settings.flatten(keys or {})
    )
    return Results(out.path, hosts.on_first(lambda: storage.read_json(out.results)))


def export(
    run: _Path,
    out: _Path,
    *,
    checkpoint: str | int = "best",
    format: Literal["merged", "peft"] = "merged",
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    base: _Path | None = None,
) -> None:
    """Writes a checkpoint to the new folder `out`. `base` is where a local base model has moved to."""
    schema.require_choice("format", format, "merged", "peft")
    schema.require_choice("dtype", dtype, None, "float32", "bfloat16", "float16")
    target, folder = storage.new_folder(storage.locate(str(out))), RunFolder(storage.locate(str(run)))
    job = Job.from_run(folder, {"model.name": str(base)} if base else {}, with_tasks=False)
    step, tuned = job.read_checkpoint(folder, str(checkpoint))
    hosts.gather()  # Every host has seen the folder empty.
    if format == "peft":
        export_adapter(tuned, target, dtype)
        terminal.say(f"Wrote the adapter of step {step} to {out}")
    else:
        drift = export_merged(tuned, target, dtype)
        terminal.say(f"Wrote step {step} to {out} (read back and checked; {drift})")
    hosts.gather()


def load(
    model: _Path | None = None,
    keys: _Keys | None = None,
    *,
    run: _Path | None = None,
    checkpoint: str | int = "best",
    task: str | None = None,
) -> LoadedModel:
    """A Hub id, an export or an adapter; or a checkpoint of `run`, with its `task`'s prefix and prompt."""
    _require_one(model=model, run=run)
    return LoadedModel(
        str(model) if model else None,
        str(run) if run else None,
        str(checkpoint),
        task,
        settings.flatten(keys or {}),
    )


def _require_one(**arguments: object) -> None:
    if sum(value not in (None, "") for value in arguments.values()) != 1:
        raise UserError(f"Give either {' or '.join(arguments)}.")
