"""Which run a folder holds, so that one never passes for another.

A *job* is what is trained on what: the seed, model, adapter and data. Runs of one job may still differ in
their *settings*: the optimizer, the precision and the length.
"""

import dataclasses
from typing import Any

from jaxft.config import Config, EvaluationConfig, loading
from jaxft.data.encode import Splits
from jaxft.devices import hosts
from jaxft.errors import UserError
from jaxft.runs import checkpoints
from jaxft.runs.folder import RunFolder
from jaxft.system import cache, storage
from jaxft.system.storage import Place

_TREE_SIZE = "max_examples_per_tree"

Record = dict[str, Any]
"""A run's `config.json`: the config as JSON, and under "run" what it was trained from."""


def choose_folder(first: RunFolder, asked: Record, steps: int | None) -> RunFolder:
    """The run that `asked` goes on with, or else a free folder. `first` is that of the job's first run."""
    settings, length = _settings(asked), [asked["train"]["steps"], asked["train"]["epochs"]]
    names = (f"{first.path}-{cache.digest(key)[:8]}" for key in (settings, [settings, length]))
    folders = [first, *(RunFolder(storage.locate(name)) for name in names)]
    taken, choice = [folder for folder in folders if folder.record()], asked["checkpoint"]["resume_from"]
    if asked["data"][_TREE_SIZE] == "auto":  # It shares these folders with the default size.
        taken.sort(
            key=lambda each: each.existing_record()["data"][_TREE_SIZE] != Config().data.max_examples_per_tree
        )
    for folder in reversed(taken):
        if not other_settings(folder, asked, steps):
            return folder
    if asked["overwrite"]:
        return first
    if choice in ("best", "latest") or choice.isdecimal():
        siblings = (RunFolder(path) for path in first.path.parent.glob(f"{first.path.name}-*"))
        if others := [str(folder.path) for folder in siblings if folder.record()]:
            raise UserError(
                f"checkpoint.resume_from={choice} could mean any of {first.path}, "
                f"{', '.join(sorted(others))}. Name one as output_dir."
            )
        return first
    return next((folder for folder in folders if folder not in taken), folders[-1])


def other_settings(folder: RunFolder, asked: Record, steps: int | None) -> list[str]:
    """Lists the settings that differ between the folder's run and `asked`, a run of `steps` steps.

    Asking for a longer run is no difference, since the folder's run can be continued.
    """
    record, saved = folder.existing_record(), checkpoints.saved_steps(folder.checkpoints)
    trained = storage.read_json(folder.results).get("steps") if folder.results.exists() else None
    is_finished, before, now = [trained] == saved[-1:], _settings(record), _settings(asked)
    if not is_finished:  # It may go on in another precision, as on other hardware.
        del now["model.dtype"]
    changed = [key for key in now if before.get(key, now[key]) != now[key]]
    changes = [f"{key}: {before[key]!r} -> {now[key]!r}" for key in changed]
    if (size := asked["data"][_TREE_SIZE]) not in ("auto", record["data"][_TREE_SIZE]):
        changes.append(f"data.{_TREE_SIZE}: {record['data'][_TREE_SIZE]} -> {size}")
    if is_finished:
        # Early stopping ends a run before the length that its schedule was made for.
        old, new = record["train"], asked["train"]
        planned, wanted = old["steps"] or saved[-1], steps or new["steps"]
        if wanted and wanted < planned:
            changes.append(f"the steps: {planned} -> {wanted}")
        elif not (old["steps"] or new["steps"]) and new["epochs"] < old["epochs"]:
            changes.append(f"train.epochs: {old['epochs']} -> {new['epochs']}")
    return changes


def _settings(record: Record) -> dict[str, Any]:
    flat = loading.flatten(record)
    return {name: flat[name] for name in flat if name.startswith("optimizer.") or name == "model.dtype"}


def scoring_digest(config: EvaluationConfig, validation: Splits) -> str:
    """A digest of the validation data and settings. Scores rank against each other only under one digest."""
    ignored = ("every", "positions", "limit")  # A limit shows in the data.
    fields = [field for field in dataclasses.fields(config) if field.name not in ignored]
    changed = {f.name: value for f in fields if (value := getattr(config, f.name)) != f.default}
    data = {name: split.digest for name, (_, split) in validation.items()}
    held = [
        name
        for name, (task, split) in validation.items()
        if any(map(task.decoding_rules, split.conversations[:1]))
    ]
    return cache.digest([data, changed | ({"constrained": held} if held else {})])


def check_hosts_agree(record: Record, scoring: str) -> None:
    """Refuses hosts that differ in config, model or data. They may keep those in different places."""
    local = ("run.", "tasks.", "model.name", "model.chat_template", "output_dir", "adapter.load_from")
    shared = {name: value for name, value in loading.flatten(record).items() if not name.startswith(local)}
    hosts.require_same("The config", cache.digest(shared))
    hosts.require_same("The base model", record["run"]["base_fingerprint"])
    hosts.require_same("The data", [record["run"]["data_digests"], scoring])


def check_same_job(earlier: Record, record: Record, place: Place, fix: str) -> list[str]:
    """Raises if `record` is of another job than `earlier`, and otherwise lists the keys that changed.

    The model, the data and its template are compared by content, so they may move.
    """
    # A key that came after the earlier run was at its default then.
    before = loading.flatten(loading.to_json(Config())) | loading.flatten(earlier)
    now = loading.flatten(record)
    changes = {
        name: f"{name}: {before[name]!r} -> {now[name]!r}"
        for name in sorted(before.keys() & now.keys())
        if before[name] != now[name]
        and not name.startswith("run.")
        and name not in ("overwrite", "output_dir")
    }
    fixed = {*loading.job_keys(record), "optimizer.name"} - {
        "model.name",
        "model.revision",
        "model.chat_template",
    }
    old_data, new_data = (list(each["run"]["data_digests"].items()) for each in (earlier, record))
    is_other_data = old_data != new_data
    conflicts = ["the training data"] if is_other_data else []
    conflicts += [
        text
        for name, text in changes.items()
        if name in fixed
        and (is_other_data or not name.startswith("tasks.") or name.endswith((".weight", ".prefix")))
    ]
    if earlier["run"]["base_fingerprint"] != record["run"]["base_fingerprint"]:
        conflicts.append(f"the base weights, which are different ones from {earlier['run']['base_model']}'s")
    if conflicts:
        raise UserError(f"{place} holds a different job. What changed: {'; '.join(conflicts)}. {fix}")
    return list(changes.values())
