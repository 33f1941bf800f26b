"""A run's folder: what it may hold, and what jaxft may delete."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from jaxft.devices import hosts
from jaxft.errors import UserError
from jaxft.runs import checkpoints, lock
from jaxft.runs.metrics_log import MetricsLog, strict
from jaxft.system import storage

FORMAT_VERSION = 1
SECONDS_TO_APPEAR = 65
"""NFS remembers for up to a minute that a folder was missing."""
_RUN_FILES = (
    "results.json",
    "report.html",
    "metrics.jsonl",
    "tensorboard",
    "wandb",
    "profile",
    "checkpoints",
    "rewound",
    "predictions",
    "evaluations",
    "export",
    "adapter",
    "config.json",
)


class RunFolder:
    def __init__(self, path: storage.Place) -> None:
        self.path = path
        self.checkpoints, self.predictions = path / "checkpoints", path / "predictions"
        self.export, self.adapter = path / "export", path / "adapter"
        self.results, self._record = path / "results.json", path / "config.json"
        self.report, self.tensorboard, self.wandb = path / "report.html", path / "tensorboard", path / "wandb"
        self.metrics, self.profile = MetricsLog(path / "metrics.jsonl"), path / "profile"
        self.rewound, self._clearing = path / "rewound", path / ".clearing"
        self.evaluation = path / "evaluation.json"
        """In the folder of a `jaxft evaluate`: its config, in the form of a run's `config.json`."""

    def record(self) -> dict[str, Any] | None:
        """The run's `config.json`; None if there is no run here, or one that is being deleted."""
        if self._clearing.exists():
            return None
        try:
            record = storage.read_json(self._record)
        except UserError as error:
            if self._record.exists() and checkpoints.saved_steps(self.checkpoints):
                raise UserError(f"{error} Restore that file, or the run cannot be opened.") from error
            return None
        if not isinstance(record, dict) or "format_version" not in record:
            return None
        if record["format_version"] != FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {record['format_version']}, and this jaxft reads "
                f"{FORMAT_VERSION}. Upgrade jaxft."
            )
        return record if "run" in record else None

    def existing_record(self) -> dict[str, Any]:
        with storage.reaching(self.path):
            record = self.record()
        if record is None:
            raise UserError(
                f"{self.path} is not a jaxft run: it has no readable config.json from `jaxft train`."
            )
        return record

    def settings(self) -> dict[str, Any]:
        """What a run or an evaluation was made with. Empty for an evaluation that did not record it."""
        return self.record() or (storage.read_json(self.evaluation) if self.evaluation.exists() else {})

    def write_record(self, values: Mapping[str, Any]) -> None:
        storage.write_json(self._record, {"format_version": FORMAT_VERSION, **values})

    def check_usable(self, overwrite: bool) -> None:
        storage.require_writable(self.path, f"output_dir={self.path}")
        if self.record() is not None or self._clearing.exists():
            return
        children = storage.children(self.path)
        names = [path.name for path in children if path.name != lock.NAME and path.suffix != ".partial"]
        if names and not overwrite:
            raise UserError(
                f"output_dir={self.path} holds files ({', '.join(names[:3])}) but no run. "
                "Name another folder, or set --config.overwrite=True to write beside them."
            )
        if clashes := [name for name in names if name in _RUN_FILES]:
            raise UserError(
                f"output_dir={self.path} holds {', '.join(clashes)}, which a run would replace, and no run's "
                "config.json to show that jaxft wrote them. Move them, or name another folder."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder against other runs. Every host enters; the first holds the lock for all."""
        with contextlib.ExitStack() as stack:

            def take() -> None:
                stack.enter_context(lock.locked(self.path))
                self._remove_leftovers()

            hosts.on_first(take)
            self._check_shared()
            yield

    def _remove_leftovers(self) -> None:
        """Deletes what a kill or a full disk left half written, or half deleted."""
        if self._clearing.exists():
            self._finish_clearing()
        for path in storage.children(self.path):
            if path.suffix == ".partial" and path.name[1:].startswith(
                (*_RUN_FILES, "shared", self._clearing.name)
            ):
                storage.remove(path)
        for path in storage.children(self.predictions):
            if path.suffix == ".partial":
                storage.remove(path)
        checkpoints.remove_unfinished(self.checkpoints)

    def _check_shared(self) -> None:
        if strangers := hosts.processes_without(self.path, SECONDS_TO_APPEAR):
            raise UserError(
                f"output_dir={self.path} is not the same folder on process {strangers[0]} as on "
                "process 0. Every host writes checkpoints there: use a shared file system or a gs:// path."
            )

    def clear(self) -> None:
        """Deletes the run. The intent is written down first, and after a kill the next start finishes it."""
        if self.record() is not None:
            storage.write_text(self._clearing, "This run is being overwritten.\n")
            self._finish_clearing()

    def _finish_clearing(self) -> None:
        for name in _RUN_FILES:
            storage.remove(self.path / name)
        self._clearing.unlink()

    def set_aside_checkpoints(self) -> list[storage.Place]:
        """Those that `set_aside` moved, the latest last."""
        folders = sorted(storage.children(self.rewound), key=lambda folder: (len(folder.name), folder.name))
        return [folder / str(step) for folder in folders for step in checkpoints.saved_steps(folder)]

    def set_aside(self, steps: list[int]) -> storage.Place:
        """Moves checkpoints out of the way of a run that goes back before them, with a copy of the log."""
        folder = self.rewound / str(len(storage.children(self.rewound)) + 1)
        folder.mkdir(parents=True)
        if self.metrics.path.exists():
            storage.copy(self.metrics.path, folder / self.metrics.path.name)
        for step in reversed(steps):
            storage.move_folder(self.checkpoints / str(step), folder / str(step))
        return folder

    def write_results(self, results: Mapping[str, Any]) -> None:
        if hosts.is_first():
            storage.write_json(self.results, strict(results))
