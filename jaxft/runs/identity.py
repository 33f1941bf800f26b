"""Which folder a run belongs in, so that one run's results are never taken for another's.

A *job* is what is trained on what: the seed, model, adapter and data. Runs of one job may still differ in
their *settings*: the optimizer, the precision and the length.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

from jaxft.config import chosen, loading
from jaxft.config.keys import OBJECTIVE_SECTIONS, USUAL_ROWS, Config, EvaluationConfig, field_defaults
from jaxft.data.encode import Splits
from jaxft.devices import hosts
from jaxft.errors import UserError, without_passwords
from jaxft.runs import checkpoints, lock
from jaxft.runs.folder import RunFolder
from jaxft.runs.record import Json, RunRecord
from jaxft.system import cache, storage, terminal

_JOB_KEYS = ("seed", "train.rows_per_step", "train.objective", "train.balance")
_JOB_SECTIONS = ("model", "adapter", "tasks", "data", *OBJECTIVE_SECTIONS)
_HARDWARE_KEYS = ("model.attention", "model.remat", "model.unroll", "model.dtype")


def job_folder(recipe: str, config: Config) -> str:
    """`output_dir`, or else where the first run of this job goes.

    The hash leaves out keys at their defaults, so that a new key moves no run.
    """
    defaults = loading.flatten(dataclasses.asdict(Config()))
    for name, task in config.tasks.items():
        defaults |= loading.flatten(field_defaults(type(task)), f"tasks.{name}.")
        if task.rules_key and getattr(task, task.rules_key) is False:  # Off and unset train the same.
            defaults[f"tasks.{name}.{task.rules_key}"] = False
    keys = loading.flatten(loading.to_json(config))
    if config.train.rows_per_step == USUAL_ROWS:  # It was the default. `other_settings` tells it from unset.
        del keys[chosen.ROWS]
    own = {name: value for name, value in keys.items() if _is_job_key(name) and value != defaults.get(name)}
    return config.output_dir or f"runs/{recipe}-{cache.digest(own)[:8]}"


def _is_job_key(name: str) -> bool:
    return (name in _JOB_KEYS or name.partition(".")[0] in _JOB_SECTIONS) and name not in _HARDWARE_KEYS


def choose_folder(recipe: str, config: Config, steps: int | None = None) -> RunFolder:
    """The run's folder: `output_dir`, or one named for the job, its settings and, if known, its `steps`."""
    return _on_this_host(config, hosts.on_first(lambda: str(_choose(recipe, config, steps).path)))


def _on_this_host(config: Config, on_first: str) -> RunFolder:
    """The folder that the first host has chosen. Each host may have mounted `output_dir` elsewhere."""
    return RunFolder(storage.locate(config.output_dir or on_first))


@contextlib.contextmanager
def claim_folder(recipe: str, config: Config, steps: int) -> Iterator[RunFolder]:
    """Chooses the run's folder and locks it. Every host enters, and the first holds the lock for all.

    New runs of one job that start together choose the same folder. Those that find it locked wait until it
    has a record, and then choose again.
    """
    with contextlib.ExitStack() as stack:

        def take() -> str:
            has_waited = False
            while True:
                folder = _choose(recipe, config, steps)
                try:
                    stack.enter_context(folder.locked())
                    return str(folder.path)
                except lock.Busy:
                    if config.output_dir or (folder.record() and _choose(recipe, config, steps) == folder):
                        raise
                if not has_waited:
                    terminal.say(f"Another run is starting in {folder.path}. Waiting to see its settings.")
                has_waited = True
                time.sleep(1)

        folder = _on_this_host(config, hosts.on_first(take))
        if (first := storage.locate(job_folder(recipe, config))) != folder.path:
            terminal.say(f"{first} holds this job with other settings, so this run is in {folder.path}.")
        folder.check_shared()
        yield folder


def _choose(recipe: str, config: Config, steps: int | None) -> RunFolder:
    """The folder of the run that `config` goes on with, or else a free one."""
    first = RunFolder(storage.locate(job_folder(recipe, config)))
    if config.output_dir:
        return first
    settings = _settings(config)
    names = (f"{first.path}-{cache.digest(key)[:8]}" for key in (settings, [settings, _length(config)]))
    folders = [first, *(RunFolder(storage.locate(name)) for name in names)]
    # An unset key and its chosen value give other names, and either may ask for the run.
    siblings = sorted(first.path.parent.glob(f"{first.path.name}-{'[0-9a-f]' * 8}"))
    others = [folder for folder in map(RunFolder, siblings) if folder not in folders]
    taken = [folder for folder in (*folders, *others) if folder.record()]

    def closeness(folder: RunFolder) -> tuple[bool, list[int]]:
        is_as_long = _length(folder.existing_record().config) == _length(config)
        return is_as_long, checkpoints.saved_steps(folder.checkpoints)[-1:]

    if alike := [folder for folder in taken if not other_settings(folder, config, steps)]:
        return max(alike, key=closeness)
    if checkpoints.is_choice(choice := config.checkpoint.resume_from):
        if places := [str(folder.path) for folder in taken if folder != first]:
            raise UserError(
                f"checkpoint.resume_from={choice} could mean any of {first.path}, "
                f"{', '.join(sorted(places))}. Name one as output_dir."
            )
        return first
    return next((folder for folder in folders if folder not in taken), folders[-1])


def other_settings(folder: RunFolder, config: Config, steps: int | None) -> list[str]:
    """Lists the settings that differ between the folder's run and `config`, a run of `steps` steps.

    Asking for a longer run is no difference, since the folder's run can be continued. Nor is an unset key, if
    the run chose its value, or if the folder is named: the run then keeps that value.
    """
    record = folder.existing_record()
    earlier = record.config
    latest = max(checkpoints.saved_steps(folder.checkpoints), default=0)
    is_finished = folder.read_results().get("steps") == latest
    before = _settings(earlier)
    now = _settings(config)
    if not is_finished:  # It may go on in another precision, as on other hardware.
        del now["model.dtype"]
    for key in chosen.unset(config):
        if config.output_dir or key in record.run.chosen:
            del now[key]
    changes = [f"{key}: {before[key]!r} -> {now[key]!r}" for key in now if before[key] != now[key]]
    if is_finished or not config.output_dir:  # An unfinished run can be cut short, by naming its folder.
        planned = earlier.train.steps or latest  # Early stopping ends a run before its schedule does.
        wanted = steps or config.train.steps
        if wanted and wanted < planned:
            changes.append(f"the steps: {planned} -> {wanted}")
        elif not (earlier.train.steps or config.train.steps) and config.train.epochs < earlier.train.epochs:
            changes.append(f"train.epochs: {earlier.train.epochs} -> {config.train.epochs}")
    return changes


def _settings(config: Config) -> Json:
    optimizer = loading.flatten(dataclasses.asdict(config.optimizer), "optimizer.")
    return {"model.dtype": config.model.dtype} | optimizer | chosen.values(config)


def _length(config: Config) -> list[int | None]:
    return [config.train.steps, config.train.epochs]


def scoring_digest(config: EvaluationConfig, validation: Splits) -> str:
    """A digest of the validation data and settings. Scores rank against each other only under one digest."""
    ignored = ("every", "positions", "shown", "limit")  # A limit shows in the data.
    fields = [field for field in dataclasses.fields(config) if field.name not in ignored]
    changed = {f.name: value for f in fields if (value := getattr(config, f.name)) != f.default}
    data = {name: split.digest for name, (_, split) in validation.items()}
    held = [
        name
        for name, (task, split) in validation.items()
        if any(map(task.decoding_rules, split.conversations[:1]))
    ]
    return cache.digest([data, changed | ({"constrained": held} if held else {})])


def check_hosts_agree(record: RunRecord, scoring: str) -> None:
    """Refuses hosts that differ in config, model, adapter or data. They may keep those in other places."""
    local = ("tasks.", "model.name", "model.chat_template", "output_dir", "adapter.load_from")
    keys = loading.flatten(record.config_json())
    shared = {name: value for name, value in keys.items() if not name.startswith(local)}
    hosts.require_same("The config", cache.digest(shared))
    hosts.require_same("The base model", record.run.base_fingerprint)
    hosts.require_same("The adapter to start from", record.run.start_digest)
    hosts.require_same("The data", [record.run.data_digests, scoring])


def check_same_job(earlier: RunRecord, record: RunRecord, place: storage.Place, fix: str) -> list[str]:
    """Raises if `record` is of another job than `earlier`, and otherwise lists the keys that changed.

    The model, the adapter to start from, the data and its template are compared by content, so they may move.
    """
    before = loading.flatten(earlier.config_json())
    now = loading.flatten(record.config_json())
    changes = {
        name: f"{name}: {without_passwords(repr(before[name]))} -> {now[name]!r}"
        for name in sorted(before.keys() & now.keys() - {"overwrite", "output_dir"})
        if before[name] != now[name]
    }
    is_other_data = list(earlier.run.data_digests.items()) != list(record.run.data_digests.items())
    knows_start = None not in (earlier.run.start_digest, record.run.start_digest)

    def is_conflict(name: str) -> bool:
        if name == "adapter.load_from" or name.endswith(".prefix"):
            return not knows_start
        if name.startswith("tasks."):
            return is_other_data or name.endswith(".weight")
        is_place = name in ("model.name", "model.revision", "model.chat_template")
        return name == "optimizer.name" or (_is_job_key(name) and not is_place)

    conflicts = ["the training data"] if is_other_data else []
    conflicts += [text for name, text in changes.items() if is_conflict(name)]
    if earlier.run.thaws != record.run.thaws:
        conflicts.append("adapter.thaw, with which only one of the two began")
    if earlier.run.base_fingerprint != record.run.base_fingerprint:
        conflicts.append(f"the base weights, which are different ones from {earlier.run.base_model}'s")
    if knows_start and earlier.run.start_digest != record.run.start_digest:
        conflicts.append("the weights of the adapter that it starts from")
        fix += " To go on from the run's own weights, set --config.checkpoint.resume_from=latest."
    if conflicts:
        raise UserError(f"{place} holds a different job. What changed: {'; '.join(conflicts)}. {fix}")
    return list(changes.values())
