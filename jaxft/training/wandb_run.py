"""A run's counterpart in Weights & Biases."""

import importlib.util
import os
import uuid
from collections.abc import Sequence

from jaxft import storage, terminal
from jaxft.config import TrackingConfig
from jaxft.errors import UserError
from jaxft.training.metrics_log import Line, measures
from jaxft.training.run_folder import RunFolder

# Without a limit, wandb holds the machine for as long as its server cannot be reached. And the other
# hosts wait only 40 seconds for this one to exit.
_SECONDS_TO_FINISH = 30


def require_wandb() -> None:
    spec = importlib.util.find_spec("wandb")
    if not spec or not spec.origin:  # A folder of logs named wandb passes for a package, but has no origin.
        raise UserError(
            "tracking.wandb_project needs jaxft's `wandb` extra: pip install '.[wandb]'. Or leave it empty."
        )


class WandbRun:
    def __init__(self, config: TrackingConfig, folder: RunFolder) -> None:
        self._config, self._folder = config, folder

    def start(self, earlier: Sequence[Line]) -> None:
        import wandb

        config, folder, path = self._config, self._folder, self._folder.wandb / "runs.json"
        ids = storage.read_json(path) if earlier and path.exists() else {}
        is_new = config.wandb_project not in ids
        self._run = wandb.init(
            id=ids.setdefault(config.wandb_project, uuid.uuid4().hex[:12]),
            resume="allow",
            project=config.wandb_project,
            name=config.wandb_name or storage.absolute(folder.path).name,
            group=config.wandb_group or None,
            dir=None if storage.is_bucket(folder.path) or "WANDB_DIR" in os.environ else folder.path,
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True, finish_timeout=_SECONDS_TO_FINISH),
        )
        self._run.config.update(folder.existing_record(), allow_val_change=True)
        # wandb drops a line whose own step does not rise, as after a rewind. So ours is a value of the line.
        self._run.define_metric("*", step_metric="step")
        if is_new:
            self.add(earlier)
            storage.write_json(path, ids)
        offline = f"offline; upload it with `wandb sync {self._run.settings.sync_dir}`"
        terminal.say(f"Weights & Biases: {offline if self._run.offline else self._run.url}")

    def add(self, lines: Sequence[Line]) -> None:
        for line in lines:
            self._run.log({"step": line["step"], "seconds": line["seconds"], **measures(line)})

    def finish(self, has_failed: bool) -> None:
        try:
            if not has_failed:
                results = storage.read_json(self._folder.results)
                self._run.summary.update({f"results/{name}": value for name, value in results.items()})
        finally:
            self._run.finish(exit_code=int(has_failed))
