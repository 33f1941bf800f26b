"""A run's TensorBoard events."""

import struct
import time
from collections.abc import Sequence
from typing import Any

from jaxft import storage
from jaxft.training.metrics_log import Line, append, measures


class EventFile:
    """Written without tensorboardX's own writer, whose thread blocks its caller once a write has failed."""

    def __init__(self, folder: storage.Place) -> None:
        self._folder = folder
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.jaxft"
        self._waiting = b""

    def start(self, earlier: Sequence[Line]) -> None:
        """Replaces the run's events, so that the steps that a resume dropped are gone from them too."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in storage.children(self._folder):
            if path.suffix == ".jaxft":
                path.write_bytes(b"")  # A running TensorBoard never moves on from a file that was deleted.
        now = time.time()
        self._waiting = _record(wall_time=now, file_version="brain.Event:2")
        # A TensorBoard that is already running forgets what it has read when a session starts at step 0.
        self._waiting += _record(wall_time=now, step=0, session_log={"status": "START"})
        self.add(earlier)

    def add(self, lines: Sequence[Line]) -> None:
        origin = time.time() - lines[-1]["seconds"] if lines else 0
        self._waiting += b"".join(_scalars(line, origin + line["seconds"]) for line in lines)
        append(self._path, self._waiting)
        self._waiting = b""

    def finish(self, has_failed: bool) -> None:
        if self._waiting:
            self.add([])


def _scalars(line: Line, wall_time: float) -> bytes:
    values = [{"tag": name, "simple_value": value} for name, value in measures(line).items()]
    return _record(wall_time=wall_time, step=line["step"], summary={"value": values})


def _record(**fields: Any) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(**fields).SerializeToString()
    parts = (struct.pack("<Q", len(event)), event)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
