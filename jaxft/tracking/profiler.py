"""A JAX trace of a few training steps."""

import contextlib
from typing import Any

import jax

from jaxft.system import storage, terminal


class Profiler(contextlib.ExitStack):
    """Traces `steps` steps after this process's first, which compiles. Each host writes its own trace."""

    def __init__(self, folder: storage.Place, steps: int) -> None:
        super().__init__()
        self._folder, self._steps, self._taken = folder, steps, 0

    def __exit__(self, *_: Any) -> None:
        """Closes the trace as if nothing had failed, so that an interrupted run keeps it too."""
        super().__exit__(None, None, None)

    def after_step(self, result: Any, *, is_last: bool) -> None:
        self._taken += 1
        if not self._steps or self._taken > self._steps + 1:
            return
        if self._taken == 1 and is_last:
            terminal.warn("tracking.profile_steps traces the steps after the first, and this run has none.")
        elif self._taken == 1:
            jax.block_until_ready(result)
            self.callback(terminal.say, f"Wrote a trace to {self._folder}")
            self.enter_context(jax.profiler.trace(self.enter_context(storage.local_folder(self._folder))))
        elif self._taken > self._steps or is_last:
            jax.block_until_ready(result)
            self.close()
