"""A whole run: prepare, resume, train, export."""

import dataclasses
import os
import time

from jaxft import hosts, resume, run_choice, storage, terminal
from jaxft.adapters import partition
from jaxft.config import Config
from jaxft.errors import UserError
from jaxft.hf.merged import export_merged
from jaxft.hf.peft import export_adapter
from jaxft.job import Job, configure_jax
from jaxft.storage import Place
from jaxft.training import checkpoints, reporting, state
from jaxft.training.divergence import Divergence
from jaxft.training.history import History
from jaxft.training.loop import Loop
from jaxft.training.optimizer import make_optimizer
from jaxft.training.report.page import write_report
from jaxft.training.run_folder import RunFolder
from jaxft.training.tracking import Trackers


def run_training(recipe: str, asked: Config, started: float) -> RunFolder:
    """Everything that can be checked is checked before the folder changes or a weight loads."""
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)):  # A requeued job repeats its command, to go on.
        asked = dataclasses.replace(asked, overwrite=False)
    configure_jax(asked.deterministic)
    earlier = resume.earlier_record(run_choice.choose_folder(recipe, asked), asked.overwrite)
    job = Job(asked, earlier["run"] if earlier else None)
    config = job.config
    job.describe()
    train, validation = job.splits("train"), job.splits("validation")
    metric, stream = job.checkpoint_metric(validation), job.stream(train)
    folder = run_choice.choose_folder(recipe, asked, stream.steps)
    earlier = resume.earlier_record(folder, config.overwrite)
    trackers = Trackers(config.tracking, folder)
    for start in (job.base.source.folder, *job.tuning.folders):
        if storage.is_within(start, folder.path):
            raise UserError(f"{start} lies in output_dir, and would be replaced. Set another output_dir.")
    terminal.say(partition.describe(job.model))
    reporting.describe_placement(job.model, config.train)
    record, scoring = resume.make_record(job, train), resume.scoring_digest(job, validation)
    resume.check_hosts_agree(record, scoring)
    fix = "Set another output_dir, or --config.overwrite=True to start again."
    if earlier and (changes := resume.check_same_job(earlier, record, folder.path, fix)):
        terminal.say(f"Changed since this run last started: {'; '.join(changes)}")
    with folder.locked(), trackers:
        if hosts.on_first(lambda: resume.earlier_record(folder, config.overwrite) != earlier):
            raise UserError(f"Another process wrote to {folder.path} meanwhile. Run the command again.")
        source, is_chosen = resume.find_source(record, earlier, folder)
        history = checkpoints.read_history(source) if source else History(metric)
        history.metric = metric
        is_stopped = history.out_of_patience(config.checkpoint.patience)
        ended = history.step >= stream.steps or is_stopped
        others = earlier and hosts.on_first(lambda: run_choice.other_settings(folder, config, stream.steps))
        if ended and not is_chosen and others:
            raise UserError(
                f"{folder.path} holds a run that ended at step {history.step} with other settings "
                f"({'; '.join(others)}). {fix}"
            )
        if ended and not is_chosen and hosts.on_first(lambda: _has_results(folder, history)):
            terminal.say(
                f"This run finished at step {history.step}; nothing changed. Its results: {folder.results}"
            )
            key = "checkpoint.patience" if is_stopped else "train.steps or train.epochs"
            terminal.say(f"Raise {key} to go on, or set --config.overwrite=True to start again.")
            return folder
        if ended and is_chosen:
            raise UserError(f"{source} leaves nothing to train. Raise train.steps or checkpoint.patience.")
        started -= history.seconds
        divergence = Divergence(stream, list(train), job.base.tokenizer)
        if not ended or not history.is_scored:
            if rescores := history.set_scoring(scoring):
                terminal.warn(
                    "The validation data or its decoding changed, so the earlier scores no longer rank."
                )
            evaluator = job.evaluator(validation)
            current = _starting_state(job, source)
            frozen = state.load_frozen(job.base, job.model)
            history.forget_unsaved(
                hosts.on_first(
                    lambda: resume.prepare_folder(folder, record, source, history, rescores=rescores)
                )
            )
            trackers.start()
            Loop(
                model=job.model,
                frozen=frozen,
                stream=stream,
                evaluator=evaluator,
                divergence=divergence,
                folder=folder,
                history=history,
                optimizer=config.optimizer,
                checkpoint=config.checkpoint,
                evaluate_every=config.evaluation.every,
                profile_steps=config.tracking.profile_steps,
                seed=config.seed,
                started=started,
            ).run(current)
            del current, frozen
        divergence.check_end(history)
        _finish(job, folder, history, len(stream.sequences), started)
    return folder


def _has_results(folder: RunFolder, history: History) -> bool:
    if not (folder.export.is_dir() or folder.adapter.is_dir()) or not folder.results.exists():
        return False
    results, best = (
        storage.read_json(folder.results),
        history.best(checkpoints.saved_steps(folder.checkpoints)),
    )
    return (results.get("steps"), results.get("step")) == (history.step, best)


def _starting_state(job: Job, source: Place | None) -> state.State:
    optimizer = make_optimizer(job.config.optimizer)
    if source:
        terminal.say(f"Resuming from {source}")
        return checkpoints.read_state(source, state.abstract_state(job.model, optimizer))
    return state.initial_state(job.model, optimizer, job.initial_trainable())


def _finish(job: Job, folder: RunFolder, history: History, examples: int, started: float) -> None:
    hosts.on_first(lambda: checkpoints.prune(folder.checkpoints, history, job.config.checkpoint))
    step = hosts.on_first(lambda: history.best(checkpoints.saved_steps(folder.checkpoints)))
    _, tuned = job.read_checkpoint(folder, str(step))
    drift = export_merged(tuned, folder.export) if tuned.can_merge else None
    if tuned.has_adapter:
        export_adapter(tuned, folder.adapter)
    write_report(folder, step)
    scores = history.scores.get(step, {})
    seconds, speed = time.monotonic() - started, history.examples / history.training_seconds
    totals = {"step": step, "steps": history.step, "seconds": round(seconds, 1), "train/examples": examples}
    rounding = {"export/rounding_drift": drift.share} if drift else {}
    folder.write_results(scores | totals | {"train/examples_per_second": speed} | rounding)
    hosts.gather()  # No process exits 0 before all is written.
    reporting.show_scores({"before": history.scores.get(0, {}), f"after (step {step})": scores})
    terminal.say(f"Took {seconds:.0f} s, training on {speed:.1f} examples/s.")
    if drift:
        terminal.say(f"model:    {folder.export}  (read back and checked; {drift})")
    if tuned.has_adapter:
        terminal.say(f"adapter:  {folder.adapter}")
    terminal.say(f"scores:   {folder.results}")
    if folder.predictions.exists():
        terminal.say(f"answers:  {folder.predictions}")
    if folder.report.exists():
        terminal.say(f"report:   {folder.report}")
