"""Steps, evaluations and checkpoints in order, until the run ends, is interrupted or diverges."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxft.config.keys import CheckpointConfig, OptimizerConfig
from jaxft.data.marker import Marker
from jaxft.data.rows import Row
from jaxft.data.stream import StepData, Stream, prefetched
from jaxft.errors import UserError
from jaxft.evaluation.evaluator import Evaluator
from jaxft.models.base import Model, Weights
from jaxft.runs.checkpoints import CheckpointWriter
from jaxft.runs.folder import RunFolder
from jaxft.runs.history import History
from jaxft.system import terminal
from jaxft.tracking import summaries
from jaxft.tracking.profiler import Profiler
from jaxft.training.interruption import Interruption
from jaxft.training.optimizer import learning_rate
from jaxft.training.state import State
from jaxft.training.step import StepMetrics
from jaxft.training.throughput import Throughput

# Enough for float16's loss scale to fall from its start to 1.
_MOST_SKIPPED_STEPS = 16
_EXAMPLES_NAMED, _TOKENS_SHOWN = 32, 24
_FIX = "Lower optimizer.learning_rate or change model.dtype, and go back with checkpoint.resume_from."


@dataclasses.dataclass(frozen=True)
class Divergence:
    """Ends a run whose steps are no longer finite, and names the examples."""

    stream: Stream
    rows: Callable[[int], list[Row]]
    """Those of the step that follows so many."""
    task_names: Sequence[str]
    tokenizer: Any

    def check(self, history: History, limit: float = _MOST_SKIPPED_STEPS) -> None:
        if history.skipped < limit:
            return
        rows = self.rows(history.step - 1) if history.step <= self.stream.steps else []
        indices = sorted(index for row in rows for tree in row for index in tree)
        lines = [self._describe(index) for index in indices[:_EXAMPLES_NAMED]]
        if len(indices) > len(lines):
            lines.append(f"and {len(indices) - len(lines)} more")
        examples = "\n  ".join([" The examples of that step end:", *lines]) if lines else ""
        raise UserError(
            f"The loss or gradient was not finite in {history.skipped} steps in a row, up to step "
            f"{history.step}. Those steps changed nothing. {_FIX}{examples}"
        )

    def check_end(self, history: History) -> None:
        """Refuses a finished run that skipped its whole second half, or whose best weights give NaN."""
        self.check(history, min(_MOST_SKIPPED_STEPS, history.step / 2))
        for step in history.ranked()[:1]:
            for name, before in history.scores.get(0, {}).items():
                after = history.scores[step].get(name, before)
                if name.endswith("/loss") and math.isfinite(before) and not math.isfinite(after):
                    raise UserError(f"The held-out loss is not finite at step {step}, the best. {_FIX}")

    def _describe(self, index: int) -> str:
        task = self.stream.task_of(index)
        number = index - sum(self.stream.mixture.sizes[:task])
        ending = self.tokenizer.decode(self.stream.sequences[index].ids[-_TOKENS_SHOWN:].tolist())
        return f"{self.task_names[task]} example {number}: {ending!r}"


@dataclasses.dataclass(frozen=True)
class Phase:
    """Steps of one kind: over constant prefixes, ordinary, or on whole answers."""

    end: int
    data: Callable[[int], StepData]
    step: Callable[..., tuple[State, StepMetrics]]
    """Takes `(state, frozen, data, rate, seed, done)`."""
    waits: bool = False
    """Whether `step` returns only once its work is done. Its time would otherwise go to the step before."""


@dataclasses.dataclass(kw_only=True)
class Loop:
    model: Model
    phases: list[Phase]
    """Each is dropped when it ends, which frees what it holds on the devices."""
    marker: Marker | None
    thaw: float
    frozen: Weights
    stream: Stream
    evaluator: Evaluator
    divergence: Divergence
    folder: RunFolder
    history: History
    optimizer: OptimizerConfig
    checkpoint: CheckpointConfig
    evaluate_every: int
    profile_steps: int
    seed: int
    started: float
    """When the run would have started, by `time.monotonic`, had it never been interrupted."""
    _last_finish: float = 0.0

    def __post_init__(self) -> None:
        self._throughput = Throughput(self.model)

    def run(self, state: State) -> None:
        """Trains to the last step, until patience ends, or until a signal. Consumes `state`."""
        history = self.history
        if history.step == 0:
            self._evaluate(state)
        with (
            Interruption() as interruption,
            CheckpointWriter(self.folder.checkpoints, self.checkpoint, history) as writer,
            terminal.progress("training", self.stream.steps, history.step) as advance,
            Profiler(self.folder.profile, self.profile_steps) as profiler,
        ):
            states = self._train(state, interruption, profiler, advance)
            while True:
                if self._is_evaluated(history.step) and not history.is_scored:
                    with interruption.allowed():
                        self._evaluate(state)
                    writer.add_scores(history)
                if history.step >= self.stream.steps:
                    return
                if history.out_of_patience(self.checkpoint.patience):
                    terminal.say(f"Stopping early: no new best in {self.checkpoint.patience} evaluations.")
                    return
                state, is_interrupted = next(states)
                self.folder.metrics.flush()
                writer.save(state, history)
                if is_interrupted:
                    terminal.say(
                        f"Saving step {history.step}. Run the same command, without overwrite, to go on."
                    )
                    raise interruption.error()

    def _train(
        self, state: State, interruption: Interruption, profiler: Profiler, advance: Callable[..., None]
    ) -> Iterator[tuple[State, bool]]:
        """Yields each state that is to be saved, and whether a signal is the reason."""
        running: list[tuple[StepMetrics, StepData, float]] = []
        self._last_finish = time.monotonic()
        for done, data in enumerate(self._batches(), self.history.step):
            rate = learning_rate(self.optimizer, done, self.stream.steps)
            scalars = np.float32(rate), np.uint32(self.seed), np.uint32(done)
            state, metrics = self.phases[0].step(state, self.frozen, data, *scalars)
            running.append((metrics, data, rate))
            profiler.after_step(metrics, is_last=done + 1 == self.stream.steps)
            # Metrics are read one step late, so that the device always has work queued.
            while len(running) > (0 if self.phases[0].waits else 1):
                self._record(*running.pop(0), advance)
            is_interrupted = interruption.is_due()
            if is_interrupted or self._is_evaluated(done + 1) or _is_due(done + 1, self.checkpoint.every):
                if running:
                    self._record(*running.pop(), advance)
                yield state, is_interrupted
                self._last_finish = time.monotonic()

    def _batches(self) -> Iterator[StepData]:
        first = self.history.step
        while self.phases:
            yield from prefetched(self.phases[0].data, range(first, self.phases[0].end))
            first = self.phases.pop(0).end

    def _is_evaluated(self, step: int) -> bool:
        return step >= self.stream.steps or _is_due(step, self.evaluate_every)

    def _record(
        self, metrics: StepMetrics, data: StepData, rate: float, advance: Callable[..., None]
    ) -> None:
        loss, norm, applied, figures = jax.tree.map(lambda value: np.asarray(value).item(), metrics)
        figures = figures or {}
        data = dataclasses.replace(data, tokens=figures.pop("tokens", data.tokens))
        history, examples, now = self.history, data.examples, time.monotonic()
        history.step += 1
        history.examples += len(examples)
        history.seconds = now - self.started
        history.training_seconds += now - self._last_finish
        self._throughput.add(data, now - self._last_finish)
        self._last_finish = now
        if _is_due(history.step, self.stream.train.log_every) or history.step == self.stream.steps:
            values = {"loss": loss, "examples": len(examples), "gradient_norm": norm, "learning_rate": rate}
            values |= figures | self._throughput.read()
            self._log({f"train/{name}": value for name, value in values.items()})
        shown = f"reward {figures['reward']:.3f}" if "reward" in figures else f"loss {loss:.3f}"
        advance(1, f"{shown}  {history.examples / history.training_seconds:.1f} examples/s")
        history.skipped = 0 if applied else history.skipped + 1
        if not applied:
            terminal.warn(f"Step {history.step} changed nothing: its loss or gradient is not finite.")
        self.divergence.check(history)

    def _evaluate(self, state: State) -> None:
        history = self.history
        if history.metric:
            weights, marker = (
                self.frozen | state.trainable,
                None if history.is_thawed(self.thaw) else self.marker,
            )
            scores = self.evaluator(weights, self.folder.predictions, str(history.step), marker)
            history.scores[history.step] = scores
            history.seconds = time.monotonic() - self.started
            self._log(scores)
            self.folder.metrics.flush()
            terminal.say(f"step {history.step}: {summaries.headline(scores)}")

    def _log(self, values: dict[str, float]) -> None:
        history = self.history
        self.folder.metrics.add({"step": history.step, "seconds": round(history.seconds, 3), **values})


def _is_due(step: int, every: int) -> bool:
    return bool(every) and step % every == 0
