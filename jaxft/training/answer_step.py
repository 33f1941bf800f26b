"""The optimizer step on whole answers, under DPO or GRPO. It takes as many microbatches as its rows need."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxft.data.answers import AnsweredRows
from jaxft.devices import sharding
from jaxft.models.base import Model, Weights
from jaxft.models.losses import target_losses
from jaxft.training.gradients import objective_and_gradients
from jaxft.training.objectives import Figures, Objective
from jaxft.training.state import State
from jaxft.training.step import Accumulator, StepMetrics, Sums, loss_scale, sums_shardings


def make_microbatch(model: Model, objective: Objective) -> jax.stages.Wrapped:
    """The program that adds a microbatch to the sums, and gives its figures and log-probabilities."""

    def add_microbatch(
        sums: Sums, state: State, frozen: Weights, reference: Weights, rows: AnsweredRows
    ) -> tuple[Sums, Figures, jax.Array]:
        (batch, answers), scale = rows, loss_scale(model, state)
        before = jnp.zeros_like(answers.old)
        if objective.uses_reference:
            before = -target_losses(model, frozen | reference, batch, objective.temperature)

        def scaled(log_probs: jax.Array) -> tuple[jax.Array, Any]:
            loss, figures = objective(log_probs, before, answers)
            return loss * scale, (figures, log_probs)

        (loss, more), gradients = objective_and_gradients(
            model, state.trainable, frozen, batch, scaled, objective.temperature
        )
        return jax.tree.map(jnp.add, sums, (loss, gradients)), *more

    placements = sums_shardings(model), sharding.replicated(model.runtime.mesh), None
    # The optimizer's state is kept among the arguments, so that the program's memory counts it.
    return jax.jit(add_microbatch, donate_argnums=0, out_shardings=placements, keep_unused=True)


class AnswerStep:
    def __init__(
        self,
        model: Model,
        optimizer: optax.GradientTransformation,
        microbatch: Callable[..., Any],
        reference: Weights,
    ) -> None:
        """`microbatch` is that of `make_microbatch`. `reference` will hold the run's starting weights."""
        self._mesh, self._microbatch, self._reference = model.runtime.mesh, microbatch, reference
        self._accumulator = Accumulator(model, optimizer)

    def __call__(
        self, state: State, frozen: Weights, parts: Sequence[AnsweredRows], rate: Any, updates: int = 1
    ) -> tuple[State, StepMetrics]:
        """Takes `updates` steps on the same answers. The metrics are their means."""
        placed, steps = [sharding.place_rows(part, self._mesh) for part in parts], []
        for update in range(updates):
            sums, figures = self._accumulator.zeros(), []
            for number, (batch, answers) in enumerate(placed):
                sums, own, log_probs = self._microbatch(
                    sums, state, frozen, self._reference, (batch, answers)
                )
                figures.append(own)
                if update == 0 and updates > 1:
                    placed[number] = (
                        batch,
                        answers._replace(old=jax.device_put(log_probs, answers.old.sharding)),
                    )
            state, metrics = self._accumulator.finish(state, sums, rate)
            steps.append(metrics._replace(figures=jax.tree.map(lambda *each: sum(each), *figures or [{}])))
        means = jax.tree.map(lambda *each: sum(each) / updates, *steps)
        return state, means._replace(applied=means.applied > 0)
