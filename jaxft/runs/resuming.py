"""Going on with a run: which checkpoint to start from, and clearing away the work that came after it."""

import os

from jaxft.devices import hosts
from jaxft.errors import UserError
from jaxft.runs import checkpoints
from jaxft.runs.folder import RunFolder
from jaxft.runs.history import History
from jaxft.runs.identity import check_same_job
from jaxft.runs.record import UNKNOWN_JOB, RunRecord
from jaxft.system import storage, terminal
from jaxft.system.storage import Place


def overwrites(folder: RunFolder) -> bool:
    """Whether `overwrite=True` applies. A job that Slurm requeued goes on, once it has cleared the folder."""
    if not int(os.environ.get("SLURM_RESTART_COUNT", 0)) or not (record := folder.record()):
        return True
    if record.run.slurm_job == UNKNOWN_JOB:
        raise UserError(
            f"This job was requeued, and the run in {folder.path} does not say which job began it. Submit it "
            "again: without overwrite to go on with that run, or with it to start again."
        )
    return record.run.slurm_job != slurm_job()


def slurm_job() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def earlier_record(folder: RunFolder, overwrite: bool) -> RunRecord | None:
    """The `config.json` of the run to resume, or None if there is no checkpoint or `overwrite` is set."""
    folder.check_usable(overwrite)
    record = None if overwrite else folder.record()
    if record is None or checkpoints.saved_steps(folder.checkpoints) or folder.set_aside_checkpoints():
        return record
    if any(path.exists() for path in (folder.results, folder.export, folder.adapter)):
        raise UserError(
            f"{folder.path} holds a run's results but no checkpoint to go on from. "
            "Set another output_dir, or --config.overwrite=True to replace them."
        )
    return None


def find_source(record: RunRecord, earlier: RunRecord | None, folder: RunFolder) -> tuple[Place | None, bool]:
    """The checkpoint to go on from, and whether `checkpoint.resume_from` chose it.

    A choice applies once, so that the same command, run again after a preemption, keeps its progress. It
    counts as applied only when the run has a checkpoint of its own.
    """
    choice = record.config.checkpoint.resume_from
    has_own = bool(earlier) and hosts.on_first(lambda: bool(checkpoints.saved_steps(folder.checkpoints)))
    earlier_choice = earlier.config.checkpoint.resume_from if earlier else ""
    is_chosen = bool(choice) and not (has_own and earlier_choice == choice)
    if earlier and not (has_own or choice):
        meant = earlier_choice or folder.set_aside_checkpoints()[-1]
        raise UserError(
            f"{folder.path} was stopped while going back, so its checkpoints are in {folder.rewound}. "
            f"Name one to go on from, as in --config.checkpoint.resume_from={meant}."
        )
    if choice and not is_chosen:
        terminal.say(
            f"checkpoint.resume_from={choice} was applied before, so the latest checkpoint is used. To go "
            "back again, name the checkpoint in another way, such as by its path."
        )
    if not earlier and not is_chosen:
        return None, False
    if earlier and (not is_chosen or checkpoints.is_choice(choice)):
        wanted = choice if is_chosen else "latest"
        step = hosts.on_first(lambda: checkpoints.choose_step(folder.checkpoints, wanted))
        return folder.checkpoints / str(step), is_chosen
    source = storage.locate(choice)
    if not (source / "history").is_dir():
        raise UserError(
            f"checkpoint.resume_from={choice} is no checkpoint of {folder.path}, nor a checkpoint folder."
        )
    if not earlier and storage.is_within(source, folder.path):
        raise UserError(f"overwrite would delete checkpoint.resume_from={choice}. Leave one of them out.")
    if theirs := run_of(choice):
        fix = "To start a new job from its weights, use its export or adapter."
        check_same_job(theirs.existing_record(), record, theirs.path, fix)
    return source, True


def settle_thaw(record: RunRecord, history: History, source: Place) -> None:
    """A run with `Origin.thaws` takes only ordinary steps, so a thaw that was still to come is now."""
    if history.thaws_after and record.run.marker and not record.run.thaws:
        raise UserError(
            f"{source} was trained with adapter.thaw, and is not in a run that says so. Name it in its own "
            "run's folder, or set adapter.starts_at to ''."
        )
    if history.step < history.thaws_after:
        terminal.warn(
            f"adapter.thaw is gone, so LoRA acts on every token after step {history.step}, and not after "
            f"step {history.thaws_after}. This epoch may repeat some examples, and leave out others."
        )
        history.thaws_after = history.step


def run_of(checkpoint: str) -> RunFolder | None:
    """The run that a checkpoint lies in, under `checkpoints/` or `rewound/N/`. None for any other path."""
    if not checkpoint or not (storage.locate(checkpoint) / "history").is_dir():
        return None
    parents = list(storage.absolute(storage.locate(checkpoint)).parents)[1:3]
    return next((folder for folder in map(RunFolder, parents) if folder.record()), None)


def prepare_folder(
    folder: RunFolder, record: RunRecord, source: Place | None, history: History, *, rescores: bool
) -> list[int]:
    """Clears away all but the work that leads up to `source`, and returns the checkpoints that remain."""
    if record.config.overwrite:
        folder.clear()
    is_own = source is not None and storage.is_within(source, folder.checkpoints)
    others = [
        step
        for step in checkpoints.saved_steps(folder.checkpoints)
        if not is_own or step > history.step or (rescores and step < history.step)
    ]
    folder.results.unlink(missing_ok=True)  # First, since it says that the run is complete.
    folder.report.unlink(missing_ok=True)
    if others:
        terminal.say(f"Moved the checkpoints {others} to {folder.set_aside(others)}")
    if folder.metrics.path.exists():
        folder.metrics.keep_until(history.step if is_own else -1, is_scored=history.is_scored)
    folder.write_record(record)
    return checkpoints.saved_steps(folder.checkpoints)


def has_results(folder: RunFolder, history: History) -> bool:
    """Whether the folder's export and results are those of this history."""
    if not (folder.export.is_dir() or folder.adapter.is_dir()):
        return False
    results = folder.read_results()
    best = history.best(checkpoints.saved_steps(folder.checkpoints))
    return (results.get("steps"), results.get("step")) == (history.step, best)
