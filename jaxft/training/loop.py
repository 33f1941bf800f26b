"""Steps, evaluations and checkpoints in order, until the run ends, is interrupted or diverges."""

import dataclasses
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxft.adapters.adapted import AdaptedModel
from jaxft.config.keys import Config
from jaxft.data.stream import StepData, prefetched
from jaxft.evaluation.evaluator import Evaluator
from jaxft.evaluation.output_cache import OutputCache
from jaxft.models.base import Weights
from jaxft.runs.checkpoints import CheckpointWriter
from jaxft.runs.folder import RunFolder
from jaxft.runs.history import History, Scores
from jaxft.system import terminal
from jaxft.tracking import summaries
from jaxft.tracking.profiler import Profiler
from jaxft.training.divergence import Divergence
from jaxft.training.interruption import Interruption
from jaxft.training.optimizer import learning_rate
from jaxft.training.state import TrainState
from jaxft.training.step import Runner, StepMetrics
from jaxft.training.throughput import Forecast, Throughput


@dataclasses.dataclass(kw_only=True)
class Loop:
    config: Config
    adapted: AdaptedModel
    steps: int
    runner: Runner | None
    """None if no step is left."""
    frozen: Weights
    evaluator: Evaluator
    divergence: Divergence
    folder: RunFolder
    history: History
    started: float
    """When the run would have started, by `time.monotonic`, had it never been interrupted."""
    _last_finish: float = 0.0

    def __post_init__(self) -> None:
        self._throughput = Throughput(self.adapted.model)
        self._forecast = Forecast(self.steps, self.config.evaluation.every if self.history.metric else None)

    def run(self, state: TrainState) -> None:
        """Trains to the last step, until patience ends, or until a signal. Consumes `state`."""
        history = self.history
        patience = self.config.checkpoint.patience
        if history.step == 0:
            self._evaluate(state)
        with (
            Interruption() as interruption,
            CheckpointWriter(self.folder.checkpoints, self.config.checkpoint, history) as writer,
            terminal.progress("training", self.steps, history.step) as advance,
            Profiler(self.folder.profile, self.config.tracking.profile_steps) as profiler,
        ):
            states = self._train(state, interruption, profiler, advance)
            while True:
                if self._is_evaluated(history.step) and not history.is_scored:
                    with interruption.allowed():
                        self._evaluate(state)
                    writer.add_scores(history)
                if history.step >= self.steps:
                    return
                if history.out_of_patience(patience):
                    terminal.say(f"Stopping early: no better score in {patience} evaluations.")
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
        self, state: TrainState, interruption: Interruption, profiler: Profiler, advance: Callable[..., None]
    ) -> Iterator[tuple[TrainState, bool]]:
        """Yields each state that is to be saved, and whether a signal is the reason."""
        running: list[tuple[StepMetrics, StepData, float]] = []
        self._last_finish = time.monotonic()
        assert self.runner
        first = self.history.step
        for done, data in enumerate(prefetched(self.runner.data, range(first, self.steps)), first):
            rate = learning_rate(self.config.optimizer, done, self.steps)
            state, metrics = self.runner.step(state, self.frozen, data, np.float32(rate), done)
            running.append((metrics, data, rate))
            profiler.after_step(metrics, is_last=done + 1 == self.steps)
            # Metrics are read one step late, so that the device always has work queued.
            while len(running) > (0 if self.runner.waits else 1):
                self._record(*running.pop(0), advance)
            is_interrupted = interruption.is_due()
            is_saved = self._is_evaluated(done + 1) or _is_due(done + 1, self.config.checkpoint.every)
            if is_interrupted or is_saved:
                if running:
                    self._record(*running.pop(), advance)
                yield state, is_interrupted
                self._last_finish = time.monotonic()

    def _is_evaluated(self, step: int) -> bool:
        return step >= self.steps or _is_due(step, self.config.evaluation.every)

    def _record(
        self, metrics: StepMetrics, data: StepData, rate: float, advance: Callable[..., None]
    ) -> None:
        loss, norm, applied, figures = jax.tree.map(lambda value: np.asarray(value).item(), metrics)
        figures = figures or {}
        data = dataclasses.replace(data, tokens=figures.pop("tokens", data.tokens))
        history = self.history
        examples = data.examples
        now = time.monotonic()
        history.step += 1
        history.examples += len(examples)
        history.seconds = now - self.started
        history.training_seconds += now - self._last_finish
        self._throughput.add(data, now - self._last_finish)
        self._forecast.add(history.step, now - self._last_finish)
        self._last_finish = now
        if _is_due(history.step, self.config.train.log_every) or history.step == self.steps:
            values = {"loss": loss, "examples": len(examples), "gradient_norm": norm, "learning_rate": rate}
            values |= figures | self._throughput.read()
            self._log({f"train/{name}": value for name, value in values.items()})
        shown = f"reward {figures['reward']:.3f}" if "reward" in figures else f"loss {loss:.3f}"
        advance(1, f"{shown}  {history.examples / history.training_seconds:.1f} examples/s")
        history.skipped = 0 if applied else history.skipped + 1
        if not applied:
            terminal.warn(f"Step {history.step} changed nothing: its loss or gradient is not finite.")
        is_tied = figures.get("skipped_groups") == len(examples)
        history.tied_steps = history.tied_steps + 1 if is_tied else 0
        self.divergence.check_step(history)

    def score(self, trainable: Weights, step: int) -> Scores:
        """Scores the weights of step 0 or of the latest step. It changes neither the history nor the log."""
        is_thawed = step > 0 and self.history.is_thawed(self.adapted.adapter.thaws)
        marker = None if is_thawed else self.adapted.adapter.marker
        kept = OutputCache() if step else OutputCache.at_start(self.adapted, trainable)
        return self.evaluator(self.frozen | trainable, self.folder, step, marker, kept)

    def _evaluate(self, state: TrainState) -> None:
        history = self.history
        if history.metric:
            began = time.monotonic()
            scores = self.score(state.trainable, history.step)
            self._forecast.evaluation_seconds = time.monotonic() - began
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
