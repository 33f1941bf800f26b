"""What objectives on whole answers share: rows whose targets know their answers, and a step on such rows."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxft.config.keys import Config
from jaxft.data.batch import Batch
from jaxft.data.corpus import TokenSequence
from jaxft.data.pack import pack
from jaxft.data.rows import Row
from jaxft.data.stream import Stream
from jaxft.devices import sharding
from jaxft.devices.memory import Room
from jaxft.errors import UserError
from jaxft.models.base import Model, Weights
from jaxft.models.losses import target_losses
from jaxft.training import sizing
from jaxft.training.gradients import objective_and_gradients
from jaxft.training.objectives.base import Objective
from jaxft.training.state import TrainState
from jaxft.training.step import Procedure, Runner, Step, StepMetrics, Sums, microbatch_rows

Figures = dict[str, jax.Array]

CURRENT = np.inf
"""In place of a log-probability that the step computes anyway, because its weights are the ones meant."""


class Baselines(NamedTuple):
    """The log-probabilities that a loss compares the model's with. Any of them may be `CURRENT`."""

    old: Any  # [R, T]: the targets', when they were sampled
    reference: Any  # [R, T]: the targets', under the weights that the run began with
    reference_total: Any  # [R, A]: the whole answers', under those weights


class AnswerTargets(NamedTuple):
    """The up to A sequences in each row of a `Batch`, in the order that the row lists them."""

    member: Any  # [R, A, T]: whether an entry in the list of targets is one of that answer's
    weight: Any  # [R, A]: 0 for an unused one
    advantage: Any  # [R, A]
    baselines: Baselines

    def totals(self, log_probs: jax.Array) -> jax.Array:
        """The answers' log-probabilities [R, A], given the targets' [R, T]."""
        return jnp.where(self.member, log_probs[:, None], 0).sum(-1)

    def with_baselines(self, **arrays: Any) -> "AnswerTargets":
        return self._replace(baselines=self.baselines._replace(**arrays))

    def resolved(self, log_probs: jax.Array) -> "AnswerTargets":
        """Replaces each `CURRENT` baseline, given the targets' log-probabilities. They get no gradient."""
        current = jax.lax.stop_gradient(Baselines(log_probs, log_probs, self.totals(log_probs)))
        baselines = jax.tree.map(
            lambda own, now: jnp.where(own == CURRENT, now, own), self.baselines, current
        )
        return self._replace(baselines=baselines)


AnsweredRows = tuple[Batch, AnswerTargets]


class Shape(NamedTuple):
    rows: int
    length: int
    answers: int


def pack_answers(
    sequences: Sequence[TokenSequence],
    rows: Sequence[Row],
    shape: Shape,
    weights: Any = 0.0,
    advantages: Any = 0.0,
) -> AnsweredRows:
    """`weights` and `advantages` have a number for each of `sequences`, or one for all."""
    batch, ends = pack(sequences, rows, shape.length, shape.rows)
    weight, advantage = np.zeros((2, shape.rows, shape.answers), np.float32)
    member = np.zeros((shape.rows, shape.answers, shape.length), bool)
    for number, (row, end) in enumerate(zip(rows, ends, strict=True)):
        indices = [index for tree in row for index in tree]
        # A sequence's tokens are those that its last one sees.
        paths = (np.flatnonzero(batch.visible_until[number, : end[n] + 1] > end[n]) for n in indices)
        targets = [path[sequences[index].trained] for path, index in zip(paths, indices, strict=True)]
        listed = np.unique(np.concatenate(targets))
        for answer, own in enumerate(targets):
            member[number, answer, np.searchsorted(listed, own)] = True
        for array, values in ((weight, weights), (advantage, advantages)):
            array[number, : len(indices)] = values[indices] if np.ndim(values) else values
    like = batch.tokens, batch.tokens, weight
    baselines = Baselines._make(np.full(array.shape, CURRENT, np.float32) for array in like)
    return batch, AnswerTargets(member, weight, advantage, baselines)


def microbatches(
    sequences: Sequence[TokenSequence], rows: Sequence[Row], shape: Shape, *values: Any, prefixes: Any = 0
) -> list[AnsweredRows]:
    """As many of that shape as the rows need. `prefixes` has the index of each row's tuned prefix."""
    packed = []
    for first in range(0, len(rows), shape.rows):
        some = slice(first, first + shape.rows)
        packed.append(pack_answers(sequences, rows[some], shape, *values))
        packed[-1][0].prefix_index[: len(rows[some])] = np.broadcast_to(prefixes, len(rows))[some]
    return packed


class AnswerLoss(Protocol):
    @property
    def temperature(self) -> float:
        """What the logits are divided by."""

    @property
    def uses_reference(self) -> bool: ...

    def __call__(self, log_probs: jax.Array, answers: AnswerTargets) -> tuple[jax.Array, Figures]:
        """Returns these rows' share of the step's loss, and of the figures to log.

        `log_probs` [R, T] are the targets'. No baseline of `answers` is `CURRENT`.
        """


class AnswerObjective(Objective):
    keeps_examples = True

    @property
    @abc.abstractmethod
    def loss(self) -> AnswerLoss: ...

    @property
    def uses_reference(self) -> bool:
        return self.loss.uses_reference

    def check(self) -> None:
        asked = f"train.objective={self.config.train.objective}"
        if not self.adapted.base.architecture.is_causal:
            raise UserError(f"{asked} is for decoder-only models. Train T5 with train.objective=supervised.")
        if self.adapted.adapter.marker:
            raise UserError(
                f"{asked} needs an adapter that acts on every token. Leave adapter.starts_at out, and "
                "do not load an adapter that starts at a marker."
            )
        if self.config.train.balance:
            raise UserError(f"train.balance={self.config.train.balance} needs train.objective=supervised.")


def log_probs_of(model: Model, temperature: float = 1.0) -> Callable[[Weights, Batch], jax.Array]:
    """A forward pass that gives the targets' log-probabilities [R, T], split by row."""
    mesh = model.runtime.mesh

    def log_probs(weights: Weights, batch: Batch) -> jax.Array:
        return sharding.constrain(-target_losses(model, weights, batch, temperature), mesh, "row", None)

    return jax.jit(log_probs)


@dataclasses.dataclass(frozen=True)
class AnswerStep:
    """Takes as many microbatches as a step's rows need. They come on the devices, from `place`."""

    shape: Shape
    """That of the largest microbatch."""
    step: Step
    add_smaller: Any
    """`step.add` for other shapes, since that one may have been compiled for `shape` alone."""
    reference: Weights
    log_probs: Callable[[Weights, Batch], jax.Array]

    def place(self, arrays: Any) -> Any:
        return sharding.place_rows(arrays, self.step.model.runtime.mesh)

    def __call__(
        self, state: TrainState, frozen: Weights, parts: Sequence[AnsweredRows], rate: Any, updates: int = 1
    ) -> tuple[TrainState, StepMetrics, list[Baselines]]:
        """Makes `updates` updates on the same answers, and waits for them. The metrics are their means.

        Also returns each microbatch's baselines. Those that were `CURRENT` have the first update's values.
        """
        parts = list(parts)
        steps = []
        for _ in range(updates):
            sums = self.step.zeros()
            figures: list[Figures] = []
            for number, (batch, answers) in enumerate(parts):
                is_largest = batch.tokens.shape == (self.shape.rows, self.shape.length)
                add = self.step.add if is_largest else self.add_smaller
                sums, (own, baselines) = add(sums, state, frozen, self.reference, (batch, answers))
                baselines = jax.device_put(baselines, jax.tree.map(lambda a: a.sharding, answers.baselines))
                parts[number] = batch, answers._replace(baselines=baselines)
                # One microbatch stays queued. Several CPU devices can deadlock on a long queue.
                jax.block_until_ready(figures[-1:])
                figures.append(own)
            state, metrics = self.step.finish(state, sums, rate)
            metrics, figures = jax.device_get((metrics, figures))
            steps.append(metrics._replace(figures=jax.tree.map(lambda *each: sum(each), *figures or [{}])))
        means = jax.tree.map(lambda *each: sum(each) / updates, *steps)
        return state, means._replace(applied=means.applied > 0), [answers.baselines for _, answers in parts]


@dataclasses.dataclass
class AnswerProcedure(Procedure):
    """Its inputs are the reference weights, only so that its memory counts them, and one `AnsweredRows`."""

    stream: Stream
    loss: AnswerLoss
    length: int
    most_answers: int
    """In one row."""
    make_runner: Callable[[AnswerStep], Runner]

    @property
    def row_length(self) -> int:
        return self.length

    def differentiate(
        self, model: Model, trainable: Weights, frozen: Weights, scale: Any, /, *inputs: Any
    ) -> tuple[Sums, tuple[Figures, Baselines]]:
        """Its other output is the loss's figures, and the baselines that it used."""
        _, (batch, answers) = inputs
        mesh = model.runtime.mesh

        def scaled(log_probs: jax.Array) -> tuple[jax.Array, tuple[Figures, Baselines]]:
            resolved = answers.resolved(log_probs)
            loss, figures = self.loss(log_probs, resolved)
            figures = jax.lax.with_sharding_constraint(figures, sharding.replicated(mesh))
            baselines = jax.tree.map(lambda a: sharding.constrain(a, mesh, "row", None), resolved.baselines)
            return loss * scale, (figures, baselines)

        (loss, more), gradients = objective_and_gradients(
            model, trainable, frozen, batch, scaled, self.loss.temperature
        )
        return (loss, gradients), more

    def abstract_inputs(self, config: Config, model: Model, room: Room) -> tuple[Any, ...]:
        rows = sharding.abstract_rows(pack_answers([], [], self._shape(config, model)), model.runtime.mesh)
        return model.abstract_trainable() if self.loss.uses_reference else {}, rows

    def start(self, config: Config, step: Step, room: Room, reference: Weights) -> Runner:
        model = step.model
        add_smaller = sizing.step_of(config, model, self).add
        log_probs = log_probs_of(model, self.loss.temperature)
        return self.make_runner(
            AnswerStep(self._shape(config, model), step, add_smaller, reference, log_probs)
        )

    def _shape(self, config: Config, model: Model) -> Shape:
        return Shape(microbatch_rows(config, model), self.length, self.most_answers)
