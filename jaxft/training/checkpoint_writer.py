"""Saves checkpoints in the background."""

import copy

import orbax.checkpoint as ocp

from jaxft import hosts, storage
from jaxft.config import CheckpointConfig
from jaxft.storage import Place
from jaxft.training import checkpoints
from jaxft.training.history import History
from jaxft.training.state import State


class CheckpointWriter:
    """Every host uses it, as a context manager: leaving it waits until the last checkpoint is committed."""

    def __init__(self, folder: Place, config: CheckpointConfig, history: History) -> None:
        """`history` is that of the latest checkpoint."""
        self._folder, self._config, self._history = folder, config, copy.deepcopy(history)
        # A marker file commits a checkpoint, since a bucket cannot rename a folder, even when it is mounted.
        protocol = ocp.path.atomicity.CommitFileTemporaryPath
        handler = ocp.CompositeCheckpointHandler(
            composite_options=ocp.CompositeOptions(temporary_path_class=protocol)
        )
        self._checkpointer = ocp.AsyncCheckpointer(handler, temporary_path_class=protocol)

    def save(self, state: State, history: History) -> None:
        self._settle(prunes=not history.skipped)
        self._history = copy.deepcopy(history)
        arrays = {
            "trainable": state.trainable,
            "optimizer": checkpoints.by_plain_name(state._replace(trainable={})),
        }
        items = ocp.args.Composite(
            **{item: ocp.args.StandardSave(own) for item, own in arrays.items()},
            history=ocp.args.JsonSave(history.to_json()),
            checksums=ocp.args.JsonSave({item: checkpoints.checksums(own) for item, own in arrays.items()}),
        )
        with storage.writing(self._folder):
            self._checkpointer.save(storage.absolute(self._folder / str(history.step)), args=items)

    def add_scores(self, history: History) -> None:
        """A step is saved before it is evaluated, so that a preemption then loses no training."""
        self._wait()
        path = self._folder / str(history.step) / "history" / "metadata"
        hosts.on_first(lambda: storage.write_json(path, history.to_json()) if path.exists() else None)
        self._history = copy.deepcopy(history)

    def _wait(self) -> None:
        with storage.writing(self._folder):
            self._checkpointer.wait_until_finished()

    def _settle(self, *, prunes: bool) -> None:
        """Nothing is deleted while steps are skipped, or the last checkpoint before a divergence could go."""
        self._wait()
        if prunes:
            hosts.on_first(lambda: checkpoints.prune(self._folder, self._history, self._config))

    def __enter__(self) -> "CheckpointWriter":
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if error is None:  # Otherwise the other hosts may not be here.
            self._settle(prunes=not self._history.skipped)
        with storage.writing(self._folder):
            self._checkpointer.close()
