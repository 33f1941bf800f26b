"""SIGTERM and Ctrl-C: every host finishes the same step, so that it can be saved."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import multihost_utils

from jaxft.errors import Interrupted


class Interruption:
    """A context manager that holds signals back until `is_due` is asked. A second Ctrl-C ends at once."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._is_alone, self._is_held = jax.process_count() == 1, True
        # JAX picks the call after the latest that any host has made, and takes the first to be number 0.
        self._calls = itertools.count()
        self._old_handlers: dict[int, Any] = {}

    def __enter__(self) -> "Interruption":
        if threading.current_thread() is threading.main_thread():
            # With several hosts, JAX's own handler takes SIGTERM and tells the others.
            for number in (signal.SIGINT, signal.SIGTERM) if self._is_alone else (signal.SIGINT,):
                self._old_handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _receive(self, number: int, _: Any) -> None:
        if not self._is_held or number == self.signal == signal.SIGINT:
            raise Interrupted(number)
        self.signal = number
        if not self._is_alone:
            signal.raise_signal(signal.SIGTERM)

    def is_due(self) -> bool:
        """Whether a signal asks the run to stop after this step. Call it once in each step, on every host."""
        if self._is_alone:
            return self.signal is not None
        return multihost_utils.reached_preemption_sync_point(next(self._calls))

    def error(self) -> Interrupted:
        return Interrupted(self.signal or signal.SIGTERM)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Lets a signal interrupt at once, for work that follows a save and so can be dropped.

        That holds only for a process that runs alone. Several go on together.
        """
        self._is_held = not self._is_alone
        try:
            if self._is_alone and self.signal:
                raise self.error()
            yield
        finally:
            self._is_held = True
