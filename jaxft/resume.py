"""Whether a folder's run is the job at hand, and which checkpoint to go on from."""

import dataclasses
from typing import Any

from jaxft import cache, hosts, settings, storage, terminal
from jaxft.errors import UserError
from jaxft.job import Job, Splits
from jaxft.storage import Place
from jaxft.training import checkpoints
from jaxft.training.history import History
from jaxft.training.run_folder import RunFolder

Record = dict[str, Any]
"""A run's `config.json`."""


def earlier_record(folder: RunFolder, overwrite: bool) -> Record | None:
    """None where there is nothing to stay true to."""
    folder.check_usable(overwrite)
    record = None if overwrite else folder.record()
    if record is None or checkpoints.saved_steps(folder.checkpoints):
        return record
    if any(path.exists() for path in (folder.results, folder.export, folder.adapter)):
        raise UserError(
            f"{folder.path} holds a run's results but no checkpoint to go on from. "
            "Set another output_dir, or --config.overwrite=True to replace them."
        )
    return None


def make_record(job: Job, train: Splits) -> Record:
    chat = job.encoder.chat if any(split.has_conversations for _, split in train.values()) else None
    run = {
        "base_model": job.base.source.name,
        "base_revision": job.base.source.revision,
        "base_fingerprint": job.base_fingerprint,
        "rope_factor": job.base.declared_spec.rope.factor,
        "data_digests": {name: split.digest for name, (_, split) in train.items()},
        "notices": {name: task.notice() for name, task in job.config.tasks.items()},
        "prefixes": job.prefix_names,
        "terminator": chat.terminator if chat else None,
        "chat_template": chat.template if chat and not job.base.tokenizer.chat_template else None,
    }
    return settings.to_json(job.config) | {"run": run}


def scoring_digest(job: Job, validation: Splits) -> str:
    """Scores can be ranked against each other only while this stays the same."""
    config = job.config.evaluation
    free = ("every", "positions", "limit")  # A limit shows in the data.
    keys = {
        f.name: value for f in dataclasses.fields(config) if (value := getattr(config, f.name)) != f.default
    }
    data = {name: split.digest for name, (_, split) in validation.items()}
    return cache.digest([data, {name: value for name, value in keys.items() if name not in free}])


def check_hosts_agree(record: Record, scoring: str) -> None:
    """Hosts may keep the same model and data in different places."""
    own = ("run.", "tasks.", "model.name", "output_dir", "adapter.load_from")
    shared = {name: value for name, value in settings.flatten(record).items() if not name.startswith(own)}
    hosts.require_same("The config", cache.digest(shared))
    hosts.require_same("The base model", record["run"]["base_fingerprint"])
    hosts.require_same("The data", [record["run"]["data_digests"], scoring])


def check_same_job(earlier: Record, record: Record, place: Place, fix: str) -> list[str]:
    """Returns the changes, all allowed. The model and the data are compared by content, so they may move."""
    before, now = settings.flatten(earlier), settings.flatten(record)
    changes = {
        name: f"{name}: {before[name]!r} -> {now[name]!r}"
        for name in sorted(before.keys() & now.keys())
        if before[name] != now[name]
        and not name.startswith("run.")
        and name not in ("overwrite", "output_dir")
    }
    fixed = {*settings.job_keys(record), "optimizer.name"} - {"model.name", "model.revision"}
    is_other_data = list(earlier["run"]["data_digests"].items()) != list(
        record["run"]["data_digests"].items()
    )
    conflicts = ["the training data"] * is_other_data + [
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


def find_source(record: Record, earlier: Record | None, folder: RunFolder) -> tuple[Place | None, bool]:
    """The checkpoint to go on from, and whether `checkpoint.resume_from` chose it.

    A choice applies once, so that the same command, run again after a preemption, keeps its progress.
    """
    choice = record["checkpoint"]["resume_from"]
    is_chosen = bool(choice) and not (earlier and earlier["checkpoint"]["resume_from"] == choice)
    if choice and not is_chosen:
        terminal.say(
            f"checkpoint.resume_from={choice} was applied before, so the latest checkpoint is used. To go "
            "back again, name the checkpoint in another way, such as by its path."
        )
    if not earlier and not is_chosen:
        return None, False
    if earlier and (not is_chosen or choice in ("best", "latest") or choice.isdecimal()):
        step = hosts.on_first(
            lambda: checkpoints.choose_step(folder.checkpoints, choice if is_chosen else "latest")
        )
        return folder.checkpoints / str(step), is_chosen
    source = storage.locate(choice)
    if not (source / "history").is_dir():
        raise UserError(
            f"checkpoint.resume_from={choice} is no checkpoint of {folder.path}, nor a checkpoint folder."
        )
    if not earlier and storage.is_within(source, folder.path):
        raise UserError(f"overwrite would delete checkpoint.resume_from={choice}. Leave one of them out.")
    # The run lies two folders up, or three from a checkpoint that was set aside.
    for parent in list(storage.absolute(source).parents)[1:3]:
        if theirs := RunFolder(parent).record():
            check_same_job(
                theirs, record, parent, "To start a new job from its weights, use its export or adapter."
            )
            break
    return source, True


def prepare_folder(
    folder: RunFolder, record: Record, source: Place | None, history: History, *, rescores: bool
) -> list[int]:
    """Leaves only what leads up to `source`, and returns the checkpoints that remain."""
    if record["overwrite"]:
        folder.clear()
    is_own = source is not None and storage.is_within(source, folder.checkpoints)
    others = [
        step
        for step in checkpoints.saved_steps(folder.checkpoints)
        if not is_own or step > history.step or (rescores and step < history.step)
    ]
    if others:
        terminal.say(f"Moved the checkpoints {others} to {folder.set_aside(others)}")
        folder.results.unlink(missing_ok=True)
        folder.report.unlink(missing_ok=True)
    if folder.metrics.path.exists():
        folder.metrics.keep_until(history.step if is_own else -1, is_scored=history.is_scored)
    folder.write_record(record)
    return checkpoints.saved_steps(folder.checkpoints)
