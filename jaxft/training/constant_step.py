"""The optimizer step over constant prefixes.

Its microbatches are separate calls, so that the devices need only one microbatch's prefixes at a time.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxft.data.batch import Batch
from jaxft.data.stream import StepData
from jaxft.devices import sharding
from jaxft.models.base import Model, Weights
from jaxft.models.block import KeysValues
from jaxft.models.earlier import Reads
from jaxft.training.objective import loss_and_gradients, row_keys
from jaxft.training.state import State, state_shardings
from jaxft.training.step import StepMetrics, loss_scale, step_key, update
from jaxft.training.store import Store, from_pool

Sums = tuple[jax.Array, Weights]  # The loss and its gradients so far, times the loss scale


def abstract_sums(model: Model) -> Any:
    loss = jax.ShapeDtypeStruct((), jnp.float32, sharding=sharding.replicated(model.runtime.mesh))
    return loss, model.abstract_trainable()


def make_microbatch(model: Model) -> jax.stages.Wrapped:
    """Returns the program that adds one microbatch to the sums, which it consumes."""

    def add_microbatch(
        sums: Sums,
        state: State,
        frozen: Weights,
        pool: KeysValues,
        rows: tuple[Batch, Reads],
        targets: jax.Array,
        seed: jax.Array,
        done: jax.Array,
    ) -> Sums:
        batch, reads = rows
        batch = batch._replace(target_weight=batch.target_weight * (loss_scale(model, state) / targets))
        keys, earlier = row_keys(step_key(seed, done), batch), from_pool(pool, reads)
        return jax.tree.map(
            jnp.add, sums, loss_and_gradients(model, state.trainable, frozen, batch, keys, earlier)
        )

    placements = jax.tree.map(lambda leaf: leaf.sharding, abstract_sums(model))
    # The optimizer's state is kept among the arguments, so that the program's memory counts it.
    return jax.jit(add_microbatch, donate_argnums=0, out_shardings=placements, keep_unused=True)


class ConstantStep:
    def __init__(
        self,
        model: Model,
        optimizer: optax.GradientTransformation,
        microbatch: Callable[..., Sums],
        store: Store,
        keys: int,
    ) -> None:
        """`microbatch` is that of `make_microbatch`, and `keys` the most prefix tokens in a row."""
        self._mesh, self._microbatch, self.store, self._keys = model.runtime.mesh, microbatch, store, keys
        shapes = abstract_sums(model)
        self._zeros = jax.jit(
            functools.partial(optax.tree.zeros_like, shapes),
            out_shardings=jax.tree.map(lambda leaf: leaf.sharding, shapes),
        )

        def finish(state: State, sums: Sums, rate: jax.Array) -> tuple[State, StepMetrics]:
            loss, gradients = jax.tree.map(lambda array: array / loss_scale(model, state), sums)
            return update(model, optimizer, state, loss, gradients, rate)

        placements = state_shardings(model, optimizer), sharding.replicated(self._mesh)
        self._finish = jax.jit(finish, donate_argnums=0, out_shardings=placements)

    def __call__(
        self, state: State, frozen: Weights, data: StepData, rate: Any, seed: Any, done: Any
    ) -> tuple[State, StepMetrics]:
        parts, rows = data.batch.tokens.shape[:2]
        sums, targets = self._zeros(), np.float32(max(data.batch.target_weight.sum(), 1))
        for part in range(parts):
            if any(spans := data.spans[part * rows : (part + 1) * rows]):
                reads = self.store.fetch(frozen | state.trainable, spans, self._keys)
                placed = sharding.place_rows((Batch._make(a[part] for a in data.batch), reads), self._mesh)
                sums = self._microbatch(sums, state, frozen, self.store.pool, placed, targets, seed, done)
        return self._finish(state, sums, rate)
