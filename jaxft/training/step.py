"""One optimizer step: the only program that training compiles."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxft import sharding
from jaxft.batch import Batch
from jaxft.models.base import Model, Weights
from jaxft.training.loss import loss_and_gradients
from jaxft.training.optimizer import descend
from jaxft.training.state import State, state_shardings

_STEPS_BEFORE_DOUBLING = 200


class StepMetrics(NamedTuple):
    loss: jax.Array
    gradient_norm: jax.Array
    applied: jax.Array
    """False if the loss or a gradient was not finite. Weights and optimizer then stay as they were."""


def mean_loss_and_gradients(
    model: Model, trainable: Weights, frozen: Weights, parts: Batch, key: jax.Array, scale: Any = 1.0
) -> tuple[jax.Array, Weights]:
    """The mean over all target tokens, however they are spread over the microbatches in `parts`."""
    parts = parts._replace(
        target_weight=parts.target_weight * (scale / jnp.maximum(parts.target_weight.sum(), 1))
    )

    def one(batch: Batch) -> tuple[jax.Array, Weights]:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, batch.row_index)
        return loss_and_gradients(model, trainable, frozen, batch, keys)

    def accumulate(total: Any, batch: Batch) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, one(batch)), None

    if len(parts.tokens) == 1:  # Spares a second copy of the gradients.
        total = one(Batch._make(array[0] for array in parts))
    else:
        total, _ = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, (jnp.float32(0), trainable)), parts)
    return jax.tree.map(lambda array: array / scale, total)


def make_step(model: Model, optimizer: optax.GradientTransformation) -> jax.stages.Wrapped:
    """Returns `step(state, frozen, microbatches, learning_rate, seed, done)`, which consumes `state`."""
    scaled = model.runtime.dtype == jnp.float16

    def train_step(
        state: State,
        frozen: Weights,
        parts: Batch,
        learning_rate: jax.Array,
        seed: jax.Array,
        done: jax.Array,
    ) -> tuple[State, StepMetrics]:
        key = jax.random.fold_in(jax.random.key(seed), done)
        scale = state.loss_scale if scaled else 1.0
        loss, gradients = mean_loss_and_gradients(model, state.trainable, frozen, parts, key, scale)
        norm = optax.tree.norm(gradients)
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        trainable, moments = descend(optimizer, state.trainable, state.optimizer, gradients, learning_rate)
        updated = state._replace(trainable=trainable, optimizer=moments)
        state = jax.tree.map(lambda new, old: jnp.where(finite, new, old), updated, state)
        return _adjust_scale(state, finite) if scaled else state, StepMetrics(loss, norm, finite)

    placements = state_shardings(model, optimizer), sharding.replicated(model.runtime.mesh)
    return jax.jit(train_step, donate_argnums=0, out_shardings=placements)


def _adjust_scale(state: State, finite: jax.Array) -> State:
    steps = jnp.where(finite, state.steps_at_scale + 1, 0)
    factor = jnp.where(finite, jnp.where(steps == _STEPS_BEFORE_DOUBLING, 2, 1), 0.5)
    scale = jnp.clip(state.loss_scale * factor, 1, 2**24)
    return state._replace(loss_scale=scale, steps_at_scale=steps % _STEPS_BEFORE_DOUBLING)
