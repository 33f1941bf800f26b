"""A whole run: check everything, find where it stands, train, and export the best checkpoint."""

import dataclasses
import time

from jaxft.adapters.adapted import AdaptedModel
from jaxft.commands import data_setup, model_setup, objectives, phases
from jaxft.config import Config, loading
from jaxft.data.encode import Splits
from jaxft.devices import hosts, startup
from jaxft.errors import UserError
from jaxft.exports.merged import export_merged
from jaxft.exports.peft import export_adapter
from jaxft.models.base import Weights
from jaxft.runs import checkpoints, identity, resuming
from jaxft.runs.folder import RunFolder
from jaxft.runs.history import History
from jaxft.runs.identity import Record
from jaxft.system import storage, terminal
from jaxft.tracking import summaries
from jaxft.tracking.report.page import write_report
from jaxft.tracking.trackers import Trackers
from jaxft.training import state
from jaxft.training.loop import Divergence, Loop
from jaxft.training.optimizer import make_optimizer

_START_AGAIN = "Set another output_dir, or --config.overwrite=True to start again."


def run_training(recipe: str, asked: Config, started: float) -> RunFolder:
    """Trains, and returns the run's folder. `started` is the `time.monotonic()` when the command began."""
    startup.start_jax(asked.deterministic)
    if asked.overwrite:
        meant = choose_folder(recipe, asked)
        asked = dataclasses.replace(asked, overwrite=hosts.on_first(lambda: resuming.overwrites(meant)))

    # Open the model and read the data. No weight loads, and the folder does not change, until all is checked.
    earlier = resuming.earlier_record(choose_folder(recipe, asked), asked.overwrite)
    config, adapted = model_setup.open_model(asked, earlier["run"] if earlier else None)
    data_setup.describe_model(config, adapted)
    marker = adapted.adapter.marker
    if marker and not adapted.adapter.as_loaded().marker:
        terminal.warn("The loaded adapter acts on all tokens, and adapter.starts_at switches it off on some.")
    other = resuming.run_of(config.checkpoint.resume_from)
    began = other.record() if other else earlier
    rules = began["run"].get("data_rules", 1) if began else data_setup.DATA_RULES
    train, validation = data_setup.read_splits(
        config, adapted.base, "train", "validation", marker=marker, rules=rules
    )
    config = data_setup.with_tree_size(config, train, began)
    metric = data_setup.choose_metric(config, adapted.base, validation)
    stream = data_setup.plan_stream(config, adapted, train, rules)

    # Now that the run's length is known, settle its folder, and see that any run in it is of this job.
    folder = choose_folder(recipe, asked, stream.steps)
    earlier, trackers = resuming.earlier_record(folder, config.overwrite), Trackers(config.tracking, folder)
    for start in (adapted.base.source.folder, *adapted.adapter.folders):
        if storage.is_within(start, folder.path):
            raise UserError(f"{start} lies in output_dir, and would be replaced. Set another output_dir.")
    resumed = other.record() if other else earlier
    model_setup.train_untrained_rows(adapted, train, resumed["run"] if resumed else None)
    summaries.describe_parameters(adapted.model)
    summaries.describe_placement(adapted.model, config.train)
    record = _make_record(config, adapted, train, rules)
    scoring = identity.scoring_digest(config.evaluation, validation)
    identity.check_hosts_agree(record, scoring)
    if earlier and (changes := identity.check_same_job(earlier, record, folder.path, _START_AGAIN)):
        terminal.say(f"Changed since this run last started: {'; '.join(changes)}")

    with folder.locked(), trackers:
        # Find the checkpoint to go on from, if there is one, and whether anything is left to do.
        if hosts.on_first(lambda: resuming.earlier_record(folder, config.overwrite) != earlier):
            raise UserError(f"Another process wrote to {folder.path} meanwhile. Run the command again.")
        source, is_chosen = resuming.find_source(record, earlier, folder)
        history = checkpoints.read_history(source) if source else History(metric)
        history.metric, started = metric, started - history.seconds
        has_ended = history.step >= stream.steps or history.out_of_patience(config.checkpoint.patience)
        if has_ended and is_chosen:
            raise UserError(f"{source} leaves nothing to train. Raise train.steps or checkpoint.patience.")
        if has_ended and _is_complete(folder, record, history, stream.steps):
            return folder

        # Load the weights, and only then clear away the work that came after that checkpoint. Train.
        constant = phases.plan_constant(config, adapted, train, stream, history)
        divergence = Divergence(stream, (constant or stream).rows, list(train), adapted.base.tokenizer)
        if not has_ended or not history.is_scored:
            if rescores := history.set_scoring(scoring):
                terminal.warn(
                    "The validation data or its decoding changed, so the earlier scores no longer rank."
                )
            evaluator = data_setup.make_evaluator(config, adapted, validation)
            reference: Weights = {}  # Like all weights, it loads once the step is fitted to the devices.
            evaluator.more_scores = objectives.more_scores(config, adapted, validation, reference)
            if config.train.objective == "supervised":
                remaining = phases.make_phases(config, adapted.model, stream, constant, history.step)
            else:
                remaining = [objectives.make_phase(config, adapted, train, stream, reference)]
            current, frozen = _starting_state(config, adapted, source), adapted.load_frozen()
            began_in = (resuming.run_of(str(source)) or folder) if source else None
            reference |= objectives.load_reference(config, adapted, began_in)
            saved = hosts.on_first(
                lambda: resuming.prepare_folder(folder, record, source, history, rescores=rescores)
            )
            history.forget_unsaved(saved)
            if reference and not (source and storage.is_within(source, folder.path)):
                checkpoints.write_reference(folder.checkpoints, reference)
            trackers.start()
            Loop(
                model=adapted.model,
                phases=remaining,
                marker=marker,
                thaw=config.adapter.thaw,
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
            remaining.clear()
            reference.clear()
        divergence.check_end(history)

        # Export the best checkpoint. results.json comes last, and marks the run as complete.
        _finish(config, adapted, folder, history, len(stream.sequences), started)
    return folder


def choose_folder(recipe: str, config: Config, steps: int | None = None) -> RunFolder:
    """The run's folder: `output_dir`, or one named for the job, its settings and, if known, its `steps`."""
    first = RunFolder(storage.locate(loading.job_folder(recipe, config)))
    if config.output_dir:
        return first
    path = hosts.on_first(lambda: str(identity.choose_folder(first, loading.to_json(config), steps).path))
    if steps and path != str(first.path):
        terminal.say(f"{first.path} holds this job with other settings, so this run is in {path}.")
    return RunFolder(storage.locate(path))


def _make_record(config: Config, adapted: AdaptedModel, train: Splits, rules: int) -> Record:
    base = adapted.base
    chat = base.example_encoder.chat if any(split.has_conversations for _, split in train.values()) else None
    run = {
        "base_model": base.source.name,
        "base_revision": base.source.revision,
        "base_fingerprint": base.fingerprint,
        "rope_factor": base.declared_spec.rope.factor,
        "data_digests": {name: split.digest for name, (_, split) in train.items()},
        "notices": {name: task.notice() for name, task in config.tasks.items()},
        "prefixes": list(adapted.adapter.tasks),
        "terminator": chat.terminator if chat else None,
        "call_terminator": chat.call_terminator if chat else None,
        "chat_template": base.changed_template(chat.template if chat else None),
        "tokenizer": base.amendments.tokenizer,
        "vocabulary": base.amendments.vocabulary,
        "marker": list(adapted.adapter.marker.tokens) if adapted.adapter.marker else [],
        "trained_rows": list(adapted.adapter.base_tokens),
        "data_rules": rules,
        "slurm_job": resuming.slurm_job(),
    }
    return loading.to_json(config) | {"run": run}


def _is_complete(folder: RunFolder, record: Record, history: History, steps: int) -> bool:
    """Whether a run with no steps left has been exported too. One with other settings is refused."""
    if others := hosts.on_first(lambda: identity.other_settings(folder, record, steps)):
        raise UserError(
            f"{folder.path} holds a run that ended at step {history.step} with other settings "
            f"({'; '.join(others)}). {_START_AGAIN}"
        )
    if not hosts.on_first(lambda: resuming.has_results(folder, history)):
        return False
    is_stopped = history.out_of_patience(record["checkpoint"]["patience"])
    key = "checkpoint.patience" if is_stopped else "train.steps or train.epochs"
    terminal.say(f"This run finished at step {history.step}; nothing changed. Its results: {folder.results}")
    terminal.say(f"Raise {key} to go on, or set --config.overwrite=True to start again.")
    return True


def _starting_state(config: Config, adapted: AdaptedModel, source: storage.Place | None) -> state.State:
    optimizer = make_optimizer(config.optimizer)
    if source:
        terminal.say(f"Resuming from {source}")
        return checkpoints.read_state(source, state.abstract_state(adapted.model, optimizer))
    return state.initial_state(adapted.model, optimizer, adapted.initial_trainable(config.seed))


def _finish(
    config: Config, adapted: AdaptedModel, folder: RunFolder, history: History, examples: int, started: float
) -> None:
    hosts.on_first(lambda: checkpoints.prune(folder.checkpoints, history, config.checkpoint))
    step = hosts.on_first(lambda: history.best(checkpoints.saved_steps(folder.checkpoints)))
    _, tuned = model_setup.read_checkpoint(adapted, folder, str(step))
    drift = None if tuned.adapter.why_unmergeable else export_merged(tuned, folder.export)
    if adapted.adapter.peft_type:
        export_adapter(tuned, folder.adapter)
    write_report(folder, step, {name: task.report_layout for name, task in config.tasks.items()})
    scores = history.scores.get(step, {})
    seconds, speed = time.monotonic() - started, history.examples / history.training_seconds
    totals = {"step": step, "steps": history.step, "seconds": round(seconds, 1), "train/examples": examples}
    rounding = {"export/rounding_drift": drift.share} if drift else {}
    rounding |= {"export/quantization_gap": drift.gap} if drift and drift.gap else {}
    folder.write_results(scores | totals | {"train/examples_per_second": speed} | rounding)
    hosts.gather()  # No process exits 0 before all is written.
    summaries.show_scores({"before": history.scores.get(0, {}), f"after (step {step})": scores})
    terminal.say(f"Took {seconds:.0f} s, training on {speed:.1f} examples/s.")
    if drift:
        terminal.say(f"model:    {folder.export}  (read back and checked; {drift})")
    else:
        terminal.say(tuned.adapter.why_unmergeable)
    if adapted.adapter.peft_type:
        terminal.say(f"adapter:  {folder.adapter}")
    terminal.say(f"scores:   {folder.results}")
    if folder.predictions.exists():
        terminal.say(f"answers:  {folder.predictions}")
    if folder.report.exists():
        terminal.say(f"report:   {folder.report}")
