"""One optimizer step."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxft.data.batch import Batch
from jaxft.devices import sharding
from jaxft.models.base import Model, Weights
from jaxft.training.gradients import mean_loss_and_gradients
from jaxft.training.optimizer import descend
from jaxft.training.state import State, state_shardings

_STEPS_BEFORE_DOUBLING = 200


class StepMetrics(NamedTuple):
    loss: jax.Array
    gradient_norm: jax.Array
    applied: jax.Array
    """False if the loss or a gradient was not finite. Weights and optimizer then stay as they were."""
    figures: Any = None
    """More to log, by name. "tokens" counts those that a step sampled, with their prompts."""


Sums = tuple[jax.Array, Weights]  # The loss and its gradients so far, times the loss scale


def make_step(
    model: Model, optimizer: optax.GradientTransformation, balance: float = 0
) -> jax.stages.Wrapped:
    """Returns `step(state, frozen, parts, rate, seed, done)`, which consumes `state`.

    `parts` is a batch of [microbatches, R, T] arrays. `rate`, `seed` and the steps `done` are scalars.
    `balance` is the weight of the experts' balancing loss.
    """

    def train_step(
        state: State, frozen: Weights, parts: Batch, rate: jax.Array, seed: jax.Array, done: jax.Array
    ) -> tuple[State, StepMetrics]:
        key, scale = step_key(seed, done), loss_scale(model, state)
        loss, gradients = mean_loss_and_gradients(model, state.trainable, frozen, parts, key, scale, balance)
        return update(model, optimizer, state, loss, gradients, rate)

    placements = state_shardings(model, optimizer), sharding.replicated(model.runtime.mesh)
    return jax.jit(train_step, donate_argnums=0, out_shardings=placements)


def abstract_sums(model: Model) -> Any:
    loss = jax.ShapeDtypeStruct((), jnp.float32, sharding=sharding.replicated(model.runtime.mesh))
    return loss, model.abstract_trainable()


def sums_shardings(model: Model) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, abstract_sums(model))


class Accumulator:
    """The two ends, `zeros` and `finish`, of a step whose microbatches are separate calls."""

    def __init__(self, model: Model, optimizer: optax.GradientTransformation) -> None:
        def finish(state: State, sums: Sums, rate: jax.Array) -> tuple[State, StepMetrics]:
            loss, gradients = jax.tree.map(lambda array: array / loss_scale(model, state), sums)
            return update(model, optimizer, state, loss, gradients, rate)

        zeros = functools.partial(optax.tree.zeros_like, abstract_sums(model))
        self.zeros = jax.jit(zeros, out_shardings=sums_shardings(model))
        placements = state_shardings(model, optimizer), sharding.replicated(model.runtime.mesh)
        self.finish = jax.jit(finish, donate_argnums=0, out_shardings=placements)


def step_key(seed: jax.Array, done: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), done)


def loss_scale(model: Model, state: State) -> Any:
    return state.loss_scale if model.runtime.dtype == jnp.float16 else 1.0


def update(
    model: Model,
    optimizer: optax.GradientTransformation,
    state: State,
    loss: jax.Array,
    gradients: Weights,
    rate: jax.Array,
) -> tuple[State, StepMetrics]:
    norm = optax.tree.norm(gradients)
    finite = jnp.isfinite(loss) & jnp.isfinite(norm)
    trainable, moments = descend(optimizer, state.trainable, state.optimizer, gradients, rate)
    updated = state._replace(trainable=trainable, optimizer=moments)
    state = jax.tree.map(lambda new, old: jnp.where(finite, new, old), updated, state)
    is_scaled = model.runtime.dtype == jnp.float16
    return _adjust_scale(state, finite) if is_scaled else state, StepMetrics(loss, norm, finite)


def _adjust_scale(state: State, finite: jax.Array) -> State:
    steps = jnp.where(finite, state.steps_at_scale + 1, 0)
    factor = jnp.where(finite, jnp.where(steps == _STEPS_BEFORE_DOUBLING, 2, 1), 0.5)
    scale = jnp.clip(state.loss_scale * factor, 1, 2**24)
    return state._replace(loss_scale=scale, steps_at_scale=steps % _STEPS_BEFORE_DOUBLING)
