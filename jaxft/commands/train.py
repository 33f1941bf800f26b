"""A whole run: check everything, find where it stands, train, export a checkpoint, and judge it."""

import dataclasses
import gc
import math
import time

import jax

from jaxft.commands import data_setup, model_setup
from jaxft.commands.data_setup import Job
from jaxft.commands.task_setup import with_kept_keys
from jaxft.config import chosen, loading
from jaxft.config.keys import Config
from jaxft.devices import hosts, startup
from jaxft.errors import UserError
from jaxft.exports.merged import export_merged, merged_bytes
from jaxft.exports.peft import export_adapter
from jaxft.exports.space import require_space
from jaxft.hf import peft_folder
from jaxft.runs import checkpoints, generated, identity, resuming, snapshots
from jaxft.runs.folder import RunFolder
from jaxft.runs.history import History
from jaxft.runs.record import Origin, RunRecord
from jaxft.runs.verdict import find_verdict, lacks_start
from jaxft.system import storage, terminal
from jaxft.tasks import caveats
from jaxft.tracking import summaries
from jaxft.tracking.report.page import write_report
from jaxft.tracking.trackers import Trackers
from jaxft.training import sizing, state
from jaxft.training.divergence import Divergence
from jaxft.training.loop import Loop
from jaxft.training.optimizer import make_optimizer
from jaxft.training.step import Procedure

_START_AGAIN = "Set another output_dir, or --config.overwrite=True to start again."


@dataclasses.dataclass(frozen=True)
class Run:
    """A job in its folder."""

    folder: RunFolder
    record: RunRecord
    earlier: RunRecord | None
    """The record that is in the folder already, if the run there goes on."""
    scoring: str
    """A digest of the validation data and its decoding."""


@dataclasses.dataclass(frozen=True)
class Start:
    """Where a run stands before this command trains."""

    checkpoint: storage.Place | None
    history: History
    has_ended: bool
    """Whether no step is left."""
    time: float
    """When the run would have begun, by `time.monotonic`, had it never been interrupted."""


def run_training(recipe: str, asked: Config, started: float) -> RunFolder:
    """Trains, and returns the run's folder. `started` is the `time.monotonic()` when the command began.

    No weight loads, and the folder does not change, until everything is checked.
    """
    startup.start_jax(asked.deterministic)
    if asked.overwrite:
        meant = identity.choose_folder(recipe, asked)
        asked = dataclasses.replace(asked, overwrite=hosts.on_first(lambda: resuming.overwrites(meant)))
    likely = identity.choose_folder(recipe, asked)
    job, began = _read_job(asked, likely)
    folder = identity.choose_folder(recipe, asked, job.stream.steps)
    if began and folder != likely:  # That run is longer, so this one must not keep its choices.
        if not resuming.earlier_record(folder, asked.overwrite):
            _require_adapter(job)
        job, began = _read_job(asked, folder)
    run = _check_folder(job, folder, began, asked)
    trackers = Trackers(job.config.tracking)
    with identity.claim_folder(recipe, asked, job.stream.steps) as folder, trackers:
        run = dataclasses.replace(run, folder=folder)  # Another, if a run with other settings came first.
        start = _find_start(job, run, started)
        if not (start.has_ended and _is_complete(run, start.history, job.stream.steps)):
            _require_space(job, run.folder, start)
            _train(job, run, start, trackers)
            gc.collect()  # The evaluator is in a cycle, and holds the reference weights on the devices.
            _export(job, run.folder, start)
    return run.folder


def _read_job(asked: Config, folder: RunFolder) -> tuple[Job, RunRecord | None]:
    """Opens the model and reads the data. Also returns the record of the run that this one goes on from."""
    earlier = resuming.earlier_record(folder, asked.overwrite)
    config, adapted = model_setup.open_to_train(asked, earlier)
    data_setup.describe_model(config, adapted)
    if adapted.adapter.marker and not adapted.adapter.as_loaded().marker:
        terminal.warn("The loaded adapter acts on all tokens, and adapter.starts_at switches it off on some.")
    other = resuming.run_of(config.checkpoint.resume_from)
    began = other.record() if other else earlier
    adapted.adapter.thaws = bool(began and began.run.thaws)
    adapted.base.follow_rules(began.run.data_rules if began else adapted.base.rules)
    resumed = other or (folder if earlier else None)
    first_keys = loading.flatten(began.config_json()) if began else {}
    config = with_kept_keys(config, first_keys)
    generated.provide(config, resumed)
    snapshots.take(config.tasks, resumed)
    return data_setup.plan_job(config, adapted, first_keys), began


def _check_folder(job: Job, folder: RunFolder, began: RunRecord | None, asked: Config) -> Run:
    """Refuses a folder that holds another job, or the model that this one starts from."""
    config = job.config
    adapted = job.adapted
    earlier = resuming.earlier_record(folder, config.overwrite)
    for start in (adapted.base.source.folder, *adapted.adapter.folders):
        if storage.is_within(start, folder.path):
            raise UserError(f"{start} lies in output_dir, and would be replaced. Set another output_dir.")
    resumed = began if resuming.run_of(config.checkpoint.resume_from) else earlier
    model_setup.train_untrained_rows(adapted, job.train, resumed.run if resumed else None)
    model_setup.check_mesh(config, adapted)
    summaries.describe_parameters(adapted.model)
    summaries.describe_placement(adapted.model, config.train)
    record = _make_record(job, began, asked)
    scoring = identity.scoring_digest(config.evaluation, job.validation)
    identity.check_hosts_agree(record, scoring)
    if earlier and (changes := identity.check_same_job(earlier, record, folder.path, _START_AGAIN)):
        terminal.say(f"Changed since this run last started: {'; '.join(changes)}")
    return Run(folder, record, earlier, scoring)


def _make_record(job: Job, began: RunRecord | None, asked: Config) -> RunRecord:
    config = job.config
    adapted = job.adapted
    base = adapted.base
    start_digest: str | None = peft_folder.digest(adapted.adapter.folders)
    is_gone = config.adapter.load_from and not adapted.adapter.folders
    if began and (config.checkpoint.resume_from or is_gone):  # Then a checkpoint takes the adapter's place.
        start_digest = began.run.start_digest
    has_chats = any(split.has_conversations for _, split in job.train.values())
    chat = base.example_encoder.chat if has_chats else None
    run = Origin(
        base_model=base.source.name,
        base_revision=base.source.revision,
        base_fingerprint=base.fingerprint,
        start_digest=start_digest,
        rope_factor=base.declared_spec.rope.factor,
        data_digests={name: split.digest for name, (_, split) in job.train.items()},
        notices={name: task.notice() for name, task in config.tasks.items()},
        prefixes=list(adapted.adapter.tasks),
        terminator=chat.terminator if chat else None,
        call_terminator=chat.call_terminator if chat else None,
        chat_template=base.changed_template(chat.template if chat else None),
        tokenizer=base.amendments.tokenizer,
        vocabulary=base.amendments.vocabulary,
        marker=list(adapted.adapter.marker.tokens) if adapted.adapter.marker else [],
        thaws=adapted.adapter.thaws,
        trained_rows=list(adapted.adapter.base_tokens),
        data_rules=base.rules,
        slurm_job=resuming.slurm_job(),
        chosen=began.still_chosen(config) if began else chosen.unset(asked),
    )
    return RunRecord.of(config, run)


def _find_start(job: Job, run: Run, started: float) -> Start:
    config = job.config
    if hosts.on_first(lambda: resuming.earlier_record(run.folder, config.overwrite) != run.earlier):
        raise UserError(f"Another process wrote to {run.folder.path} meanwhile. Run the command again.")
    checkpoint, is_chosen = resuming.find_source(run.record, run.earlier, run.folder)
    if not checkpoint:
        _require_adapter(job)
    history = checkpoints.read_history(checkpoint) if checkpoint else History(job.metric)
    history = history.ranked_by(job.metric)
    has_ended = history.step >= job.stream.steps or history.out_of_patience(config.checkpoint.patience)
    if has_ended and is_chosen:
        raise UserError(f"{checkpoint} leaves nothing to train. Raise train.steps or checkpoint.patience.")
    if checkpoint and not has_ended:
        resuming.settle_thaw(run.record, history, checkpoint)
    return Start(checkpoint, history, has_ended, started - history.seconds)


def _require_adapter(job: Job) -> None:
    if (start := job.config.adapter.load_from) and not job.adapted.adapter.folders:
        raise UserError(f"adapter.load_from={start} is gone, and this new run needs it.")


def _is_complete(run: Run, history: History, steps: int) -> bool:
    """Whether a run with no steps left has been exported too. One with other settings is refused."""
    folder = run.folder
    if others := hosts.on_first(lambda: identity.other_settings(folder, run.record.config, steps)):
        raise UserError(
            f"{folder.path} holds a run that ended at step {history.step} with other settings "
            f"({'; '.join(others)}). {_START_AGAIN}"
        )
    if not hosts.on_first(lambda: resuming.has_results(folder, history)):
        return False
    if history.scoring not in ("", run.scoring):
        raise UserError(
            f"{folder.path} holds a finished run whose scores are of other validation data or another "
            f"decoding. To score it in this way, use `jaxft evaluate --run {folder.path}` with the same keys."
        )
    is_stopped = history.out_of_patience(run.record.config.checkpoint.patience)
    key = "checkpoint.patience" if is_stopped else "train.steps or train.epochs"
    terminal.say(f"This run finished at step {history.step}; nothing changed. Its results: {folder.results}")
    terminal.say(f"Raise {key} to go on, or set --config.overwrite=True to start again.")
    return True


def _require_space(job: Job, folder: RunFolder, start: Start) -> None:
    """Checks for room for the checkpoints that are still to come, and for the largest possible export."""
    config = job.config
    adapted = job.adapted
    current = state.abstract_state(adapted.model, make_optimizer(config.optimizer))
    size, trained = (
        sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(each))
        for each in (current, current.trainable)
    )
    keys = config.checkpoint
    saved = hosts.on_first(lambda: checkpoints.saved_steps(folder.checkpoints))
    periods = filter(None, (keys.every, config.evaluation.every))
    due = sum(job.stream.steps // period - start.history.step // period for period in periods)
    count = 0 if start.has_ended else min(max(keys.keep_latest + keys.keep_best - len(saved), 0), due) + 1
    exports = trained if adapted.adapter.peft_type else 0
    if adapted.adapter.thaws or not adapted.adapter.why_unmergeable:
        exports += merged_bytes(adapted.base, adapted.model, adapted.adapter, "float32")
    require_space(folder.path, exports=exports, checkpoints=count * size)


def _train(job: Job, run: Run, start: Start, trackers: Trackers) -> None:
    """Takes the steps and scores that are left, and refuses a run that learnt nothing."""
    procedure = job.objective.procedure(job.train, job.stream, start.history)
    divergence = Divergence(job.stream, procedure.stream.rows, list(job.train), job.adapted.base.tokenizer)
    if not (start.has_ended and start.history.is_scored) or _must_score_start(job, run, start.history):
        loop, current = _load(job, run, start, procedure, divergence)
        generated.keep(job.config.tasks, run.folder)
        snapshots.keep(job.config.tasks, run.folder)
        trackers.start(run.folder)
        loop.run(current)
        del current
        if _must_score_start(job, run, start.history):
            terminal.say(f"Scoring step 0 again, to compare with it: {run.folder.path} lacks its details.")
            loop.score(job.adapted.initial_trainable(job.config.seed), 0)
    divergence.check_end(start.history)


def _must_score_start(job: Job, run: Run, history: History) -> bool:
    """Whether step 0 was scored elsewhere or otherwise, and the weights that it had are still at hand."""
    folders = job.adapted.adapter.folders
    if not hosts.on_first(lambda: lacks_start(run.folder, history)):
        return False
    is_new = not (folders or job.config.adapter.load_from or run.record.run.start_digest)
    return is_new or peft_folder.digest(folders) == run.record.run.start_digest


def _load(
    job: Job, run: Run, start: Start, procedure: Procedure, divergence: Divergence
) -> tuple[Loop, state.TrainState]:
    """Fits the step to the free memory, loads the weights, and only then clears away any later work."""
    config = job.config
    adapted = job.adapted
    history = start.history
    room = sizing.room_here(adapted.model)
    has_steps_left = history.step < job.stream.steps
    fitted = sizing.fit_here(config, adapted.model, procedure, room) if has_steps_left else None
    optimizer = make_optimizer(config.optimizer)
    if start.checkpoint:
        terminal.say(f"Resuming from {start.checkpoint}")
        current = checkpoints.read_state(start.checkpoint, state.abstract_state(adapted.model, optimizer))
        began_in = resuming.run_of(str(start.checkpoint)) or run.folder
    else:
        current = state.initial_state(adapted.model, optimizer, adapted.initial_trainable(config.seed))
        began_in = None
    reference = model_setup.load_reference(job.objective, began_in)
    more_scores = job.objective.scorer(job.validation, reference)
    loop = Loop(
        config=config,
        adapted=adapted,
        steps=job.stream.steps,
        frozen=adapted.load_frozen(),
        runner=procedure.start(*fitted, room, reference) if fitted else None,
        evaluator=data_setup.make_evaluator(
            config, adapted, job.validation, more_scores, scoring=run.scoring
        ),
        divergence=divergence,
        folder=run.folder,
        history=history,
        started=start.time,
    )
    if rescores := history.set_scoring(run.scoring):
        terminal.warn("The validation data or its decoding changed, so the earlier scores no longer rank.")
    saved = hosts.on_first(
        lambda: resuming.prepare_folder(run.folder, run.record, start.checkpoint, history, rescores=rescores)
    )
    history.forget_unsaved(saved)
    if reference and not (start.checkpoint and storage.is_within(start.checkpoint, run.folder.path)):
        checkpoints.write_reference(run.folder.checkpoints, reference)
    return loop, current


def _export(job: Job, folder: RunFolder, start: Start) -> None:
    """Exports the checkpoint that ranks first. results.json comes last, and marks the run as complete."""
    config = job.config
    adapted = job.adapted
    history = start.history
    hosts.on_first(lambda: checkpoints.prune(folder.checkpoints, history, config.checkpoint))
    step = hosts.on_first(lambda: history.best(checkpoints.saved_steps(folder.checkpoints)))
    _, tuned = model_setup.read_checkpoint(adapted, folder, str(step))
    verdict = find_verdict(folder, step, history)
    tuned = model_setup.with_verdict(tuned, verdict)
    drift = None if tuned.adapter.why_unmergeable else export_merged(tuned, folder.export)
    if adapted.adapter.peft_type:
        export_adapter(tuned, folder.adapter)
    write_report(
        folder, step, {name: task.report_layout for name, task in config.tasks.items()}, verdict=verdict
    )
    scores = history.scores.get(step, {})
    seconds = time.monotonic() - start.time
    speed = history.examples / history.training_seconds
    examples = len(job.stream.sequences)
    totals = {"step": step, "steps": history.step, "seconds": round(seconds, 1), "train/examples": examples}
    rounding = {"export/rounding_drift": drift.share} if drift else {}
    rounding |= {"export/quantization_gap": drift.gap} if drift and drift.gap else {}
    outcome = {"verdict": verdict.deciding.word, **verdict.results()} if verdict else {}
    outcome |= caveats.in_results(scores)
    folder.write_results({**outcome, **scores, **totals, "train/examples_per_second": speed, **rounding})
    hosts.gather()  # No process exits 0 before all is written.
    summaries.show_outcome(step, scores, verdict)
    terminal.say(f"Took {seconds:.0f} s, training on {speed:.1f} examples/s.")
    if drift:
        terminal.say(f"model:    {folder.export}  (read back and checked; {drift})")
    else:
        terminal.say(tuned.adapter.why_unmergeable)
    if adapted.adapter.peft_type:
        terminal.say(f"adapter:  {folder.adapter}")
    summaries.show_outputs(folder)
