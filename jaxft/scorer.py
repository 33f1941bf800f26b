"""A whole evaluation without training."""

import dataclasses
from typing import Any

from jaxft import cache, hosts, settings, storage, terminal
from jaxft.errors import UserError
from jaxft.job import Job
from jaxft.run_choice import job_folder
from jaxft.training import reporting, state
from jaxft.training.run_folder import RunFolder


def run_evaluation(
    config: Any, run: str | None, checkpoint: str, split: str, keys: dict[str, Any]
) -> RunFolder:
    """Of a checkpoint of `run`, or else of the untrained model of `config`. Returns where the scores are."""
    # Other ways of scoring get a folder of their own, so that they can be compared.
    changes = {name: value for name, value in keys.items() if name.startswith("evaluation.")}
    suffix = "".join(f"-{name.partition('.')[2]}={value}" for name, value in sorted(changes.items()))
    if split == "test":  # A limit that speeds up training would leave a submission incomplete.
        keys = {"evaluation.limit": None} | keys
    if run:
        folder = RunFolder(storage.locate(run))
        job = Job.from_run(folder, keys)
        step, tuned = job.read_checkpoint(folder, checkpoint)
        if others := {
            name: str(value) for name, value in keys.items() if name.startswith(("tasks.", "model."))
        }:
            suffix += f"-{cache.digest(others)[:8]}"
        out = RunFolder(folder.path / "evaluations" / f"{split}-{step}{suffix}")
    else:
        recipe, checked = settings.load_config(config, keys)
        # An untrained prefix changes the model, and untrained LoRA does not.
        if checked.adapter.kind == "prefix":
            adapter = dataclasses.replace(checked.adapter, kind="lora", targets=("all-linear",))
            checked = dataclasses.replace(checked, adapter=adapter)
        job, step, tuned = Job(checked), 0, None
        place = job_folder(recipe, checked).path  # Training will want that folder empty.
        out = RunFolder(storage.locate(f"{storage.absolute(place)}-{split}{suffix}"))
    out = job_folder("", job.config) if "output_dir" in keys else out
    if out.record() is not None:
        raise UserError(f"{out.path} holds a run, whose results would be replaced. Use --run {out.path}.")
    storage.require_writable(out.path, f"output_dir={out.path}")
    job.describe()
    splits = job.splits(split)
    if not splits and not job.config.evaluation.passkeys:
        raise UserError(f"No task has a {split} split.")
    hosts.require_same("The data", [each.digest for _, each in splits.values()])
    reporting.describe_placement(job.model)
    trainable = tuned.trainable if tuned else job.initial_trainable()
    weights = state.load_frozen(job.base, job.model) | trainable
    scores = job.evaluator(splits)(weights, out.predictions, str(step))
    out.write_results(scores | {"step": step})
    hosts.gather()
    reporting.show_scores({f"{split} (step {step})": scores})
    terminal.say(f"scores:   {out.results}")
    if out.predictions.exists():
        terminal.say(f"answers:  {out.predictions}")
    return out
