"""Which folder a config trains in, so that one run never passes for another with other settings."""

from typing import Any

from jaxft import cache, hosts, settings, storage, terminal
from jaxft.config import Config
from jaxft.errors import UserError
from jaxft.training import checkpoints
from jaxft.training.run_folder import RunFolder


def job_folder(recipe: str, config: Config) -> RunFolder:
    """`output_dir`, or else the folder of the first run of this job, whatever its settings."""
    return RunFolder(storage.locate(config.output_dir or f"runs/{recipe}-{settings.job_hash(config)}"))


def choose_folder(recipe: str, config: Config, steps: int | None = None) -> RunFolder:
    """Without `output_dir`: the run that this config goes on with, or else a free folder.

    `steps` is the length of the run, once the data has given it.
    """
    first = job_folder(recipe, config)
    if config.output_dir:
        return first
    path = hosts.on_first(lambda: str(_choose(first, config, steps).path))
    if steps and path != str(first.path):
        terminal.say(f"{first.path} holds this job with other settings, so this run is in {path}.")
    return RunFolder(storage.locate(path))


def _choose(first: RunFolder, config: Config, steps: int | None) -> RunFolder:
    values = _settings(settings.to_json(config))
    length = [config.train.steps, config.train.epochs]
    names = (f"{first.path}-{cache.digest(key)[:8]}" for key in (values, [values, length]))
    folders = [first, *(RunFolder(storage.locate(name)) for name in names)]
    taken = [folder for folder in folders if folder.record()]
    for folder in reversed(taken):
        if not other_settings(folder, config, steps):
            return folder
    if config.overwrite:
        return first
    if config.checkpoint.resume_from in ("best", "latest") or config.checkpoint.resume_from.isdecimal():
        siblings = (RunFolder(path) for path in first.path.parent.glob(f"{first.path.name}-*"))
        if others := [str(folder.path) for folder in siblings if folder.record()]:
            raise UserError(
                f"checkpoint.resume_from={config.checkpoint.resume_from} could mean any of {first.path}, "
                f"{', '.join(sorted(others))}. Name one as output_dir."
            )
        return first
    return next((folder for folder in folders if folder not in taken), folders[-1])


def other_settings(folder: RunFolder, config: Config, steps: int | None) -> list[str]:
    """What makes the folder's run another one than `config` asks for. Going on for longer does not."""
    record, saved = folder.existing_record(), checkpoints.saved_steps(folder.checkpoints)
    trained = storage.read_json(folder.results).get("steps") if folder.results.exists() else None
    is_finished = [trained] == saved[-1:]
    before, now = _settings(record), _settings(settings.to_json(config))
    if not is_finished:  # It may go on in another precision, as on other hardware.
        del now["model.dtype"]
    changes = [
        f"{name}: {before[name]!r} -> {value!r}"
        for name, value in now.items()
        if before.get(name, value) != value
    ]
    if is_finished:
        # Early stopping ends a run before the length that its schedule was made for.
        planned, asked = record["train"]["steps"] or saved[-1], steps or config.train.steps
        if asked and asked < planned:
            changes.append(f"the steps: {planned} -> {asked}")
        elif (
            not (config.train.steps or record["train"]["steps"])
            and config.train.epochs < record["train"]["epochs"]
        ):
            changes.append(f"train.epochs: {record['train']['epochs']} -> {config.train.epochs}")
    return changes


def _settings(values: dict[str, Any]) -> dict[str, Any]:
    """The keys that change a run's result and that the job's hash leaves out, its length aside."""
    flat = settings.flatten(values)
    return {name: flat[name] for name in flat if name.startswith("optimizer.") or name == "model.dtype"}
