"""A run's `config.json`: the record of its config and of what it was trained from.

Whatever a run of an earlier release needs is in `upgrade`. All other code sees a record of this release.
"""

import dataclasses
import pkgutil
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxft.config import checks, chosen, loading
from jaxft.config.keys import USUAL_ROWS, Config, field_defaults
from jaxft.errors import UserError
from jaxft.system import storage

FORMAT_VERSION = 1
UNKNOWN_JOB = "unknown"
_FIXED_RATE = 2e-4

Json = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Origin:
    """What a run found in its model and its data when it began. It is stored under "run"."""

    base_model: str
    base_revision: str | None
    base_fingerprint: str
    start_digest: str | None
    """A digest of the adapters that training started from. None if that is not known."""
    rope_factor: float
    data_digests: dict[str, str]
    """A digest of each task's training tokens, by the task's name."""
    notices: dict[str, str]
    prefixes: list[str]
    """The tasks that have a tuned prefix of their own."""
    terminator: int | None
    """The token that ends a trained answer. None if the data has no chats."""
    call_terminator: int | None
    """The token that ends a trained tool call."""
    chat_template: str | None
    """The template's text, if it is not the base model's own."""
    tokenizer: str
    """The folder of a loaded adapter whose tokenizer replaces the base model's."""
    vocabulary: int
    """The size to which a loaded adapter changed the vocabulary, or 0."""
    marker: list[int]
    """The tokens of `adapter.starts_at`."""
    thaws: bool
    """Whether the marker holds only up to `History.thaws_after`. Only a run of an earlier release does."""
    trained_rows: list[int]
    """The base model's tokens whose rows train beside the adapter."""
    data_rules: int
    """The version of the rules that turned the data into tokens and rows. A run keeps them to its end."""
    slurm_job: str | None
    chosen: list[str]
    """The keys that were unset, so that their values come from `training/defaults.py`."""


@dataclasses.dataclass(frozen=True)
class RunRecord:
    config: Config
    """Its `tasks` is empty, since building a task imports the code that defines it."""
    tasks: dict[str, Json]
    """Each task's options, with the name of its class under "task"."""
    run: Origin

    @classmethod
    def of(cls, config: Config, run: Origin) -> "RunRecord":
        return cls(dataclasses.replace(config, tasks={}), loading.to_json(config)["tasks"], run)

    @classmethod
    def from_json(cls, stored: object, path: storage.Place) -> "RunRecord | None":
        """Reads the contents of the file at `path`. None if it is another program's `config.json`."""
        if not isinstance(stored, dict) or "format_version" not in stored:
            return None
        values = upgrade(stored, path)
        if "run" not in values:
            return None
        keys = loading.flatten(_config_values(values) | {"tasks": {}})
        try:
            config = checks.build(Config, keys, "")
        except UserError as error:
            raise UserError(f"{path} is damaged, or of a later jaxft: {error}") from error
        fields = {field.name for field in dataclasses.fields(Origin)}
        if unknown := [*keys, *(f"run.{name}" for name in values["run"].keys() - fields)]:
            raise UserError(f"{path} has {unknown[0]}, which this jaxft does not know. Upgrade jaxft.")
        if missing := fields - values["run"].keys():
            raise UserError(f"{path} lacks run.{min(missing)}. Restore that file.")
        return cls(config, values["tasks"], Origin(**values["run"]))

    def still_chosen(self, config: Config) -> list[str]:
        """The chosen keys that have the same values in `config`, with which the run goes on."""
        before = chosen.values(self.config)
        return [
            name
            for name, now in chosen.values(config).items()
            if name in self.run.chosen and now == before[name]
        ]

    def to_json(self) -> Json:
        return {"format_version": FORMAT_VERSION, **self.config_json(), "run": dataclasses.asdict(self.run)}

    def config_json(self) -> Json:
        """The config with its tasks, as `loading.resolve` takes it."""
        return dataclasses.asdict(self.config) | {"tasks": self.tasks}


def upgrade(stored: Json, path: storage.Place) -> Json:
    """Returns a run's `config.json`, or an `evaluation.json`, as this release would have written it.

    A key that the file lacks gets its default. So a new key's default must do what jaxft did before it, or
    else the key needs a line here, as does every new field of `Origin`.
    """
    if (version := stored.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this jaxft reads {FORMAT_VERSION}. Upgrade jaxft."
        )
    defaults = dataclasses.asdict(Config())
    sections = [name for name, value in defaults.items() if isinstance(value, dict)]
    if broken := [name for name in (*sections, "run") if not isinstance(stored.get(name, {}), dict)]:
        raise UserError(f"{path} is damaged: {broken[0]} must be an object. Restore that file.")
    values = defaults | stored | {name: defaults[name] | stored.get(name, {}) for name in sections}
    values["tasks"] = {name: _upgrade_task(task) for name, task in values["tasks"].items()}
    thaws = bool(values["adapter"].pop("thaw", 0))
    # "group" was the default, and was recorded for every objective.
    if values["train"]["objective"] != "grpo" and values["grpo"]["scale_rewards"] == "group":
        values["grpo"]["scale_rewards"] = "auto"
    if {"format_version", "run"} <= stored.keys():  # An evaluation's has only the notices and targets.
        values["run"] = {
            "call_terminator": None,
            "tokenizer": "",
            "vocabulary": 0,
            "marker": [],
            "thaws": thaws,
            "trained_rows": [],
            "data_rules": 1,
            "slurm_job": UNKNOWN_JOB if values["overwrite"] else None,
            "start_digest": None,
            "chosen": _left_unset(values),
        } | stored["run"]
    return values


def _left_unset(values: Json) -> list[str]:
    """For a run from when these keys had fixed defaults. Its warm-up may have been its recipe's."""
    names = [chosen.WARMUP]
    if values["optimizer"]["learning_rate"] == _FIXED_RATE:
        names.append(chosen.RATE)
    if values["train"]["rows_per_step"] == USUAL_ROWS:
        names.append(chosen.ROWS)
    return names


def _upgrade_task(task: Json) -> Json:
    if _is_text_to_sql(task):
        task = {"constrain": False, "narrow_values": not task.get("matched_values")} | task
        task.pop("tables_first", None)  # It changed only the queries that were trained, and no prompt.
    return _task_defaults(task) | task


def _is_text_to_sql(task: Json) -> bool:
    return {"example_values", "holdout_databases"} <= task.keys()  # So is a user's subclass.


def _task_defaults(task: Json) -> Json:
    """The default options of a shipped task. A user's own is not imported, which would run its code."""
    try:
        if re.fullmatch(r"jaxft\.tasks\.\w+:\w+", str(task.get("task"))):
            return {"task": task["task"]} | field_defaults(pkgutil.resolve_name(task["task"]))
    except (ImportError, AttributeError):  # It is named when the task is needed.
        pass
    return {}


def load_config(source: object, overrides: Mapping[str, Any]) -> tuple[str, Config]:
    """Returns a recipe's name and config, as `loading.load_config` does, or those of a `config.json`."""
    path = Path(source) if isinstance(source, str | Path) else Path()
    if path.suffix != ".json" or not path.is_file():
        return loading.load_config(source, overrides)
    stored = storage.read_json(path)
    if not (isinstance(stored, dict) and {"model", "tasks"} <= stored.keys()):
        raise UserError(
            f"--config: {path} is not a run's config.json. For a model's, set model.name to its folder."
        )
    values = upgrade(stored, path)
    if any(_is_text_to_sql(task) and task.get("tables_first") for task in stored["tasks"].values()):
        raise UserError(
            f"{path} sets tables_first, which jaxft no longer has. To score or export that run, use --run. "
            "To train on from it, name it as adapter.load_from of a recipe."
        )
    # The `overwrite` of the command that began the run must not wipe it again.
    config = loading.resolve(_config_values(values) | {"overwrite": False}, overrides)
    if values.get("run", {}).get("thaws") and config.adapter.starts_at and not _goes_on(config):
        raise UserError(
            f"{path} began with adapter.thaw, which a new run cannot have. If that run has a checkpoint, "
            "name its folder as output_dir to go on. For a new run with a merged export, set "
            "adapter.starts_at to ''."
        )
    return "-".join(config.tasks), config


def _goes_on(config: Config) -> bool:
    """Whether training would start from a checkpoint."""
    if config.checkpoint.resume_from:
        return True
    if config.overwrite or not config.output_dir:
        return False
    from jaxft.runs import checkpoints  # Here, so that a config is checked before JAX is imported.

    with storage.reaching(folder := storage.locate(config.output_dir)):
        return bool(checkpoints.saved_steps(folder / "checkpoints"))


def _config_values(values: Json) -> Json:
    return {name: value for name, value in values.items() if name not in ("format_version", "run")}
