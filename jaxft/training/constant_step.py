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
from jaxft.data.constant import ConstantStream
from jaxft.data.stream import StepData
from jaxft.devices import sharding
from jaxft.models.base import Model, Weights
from jaxft.models.earlier import Links, Reads
from jaxft.training.gradients import loss_and_gradients, row_keys
from jaxft.training.state import State
from jaxft.training.step import Accumulator, StepMetrics, Sums, loss_scale, step_key, sums_shardings
from jaxft.training.store import Pool, Store


def empty_reads(model: Model, stream: ConstantStream, rows: int) -> Reads:
    links = (
        Links.empty(rows, stream.row_length, stream.prefixes_in_a_row, 0) if model.spec.has_states else None
    )
    return Reads.empty(rows, stream.keys_in_a_row, links)


def make_microbatch(model: Model) -> jax.stages.Wrapped:
    """Returns the program that adds one microbatch to the sums, which it consumes."""

    def add_microbatch(
        sums: Sums,
        state: State,
        frozen: Weights,
        pool: Pool,
        rows: tuple[Batch, Reads],
        targets: jax.Array,
        seed: jax.Array,
        done: jax.Array,
    ) -> Sums:
        batch, reads = rows
        batch = batch._replace(target_weight=batch.target_weight * (loss_scale(model, state) / targets))
        keys, earlier = row_keys(step_key(seed, done), batch), pool.before(reads)
        return jax.tree.map(
            jnp.add, sums, loss_and_gradients(model, state.trainable, frozen, batch, keys, earlier)
        )

    # The optimizer's state is kept among the arguments, so that the program's memory counts it.
    return jax.jit(add_microbatch, donate_argnums=0, out_shardings=sums_shardings(model), keep_unused=True)


class ConstantStep:
    def __init__(
        self,
        model: Model,
        optimizer: optax.GradientTransformation,
        microbatch: Callable[..., Sums],
        store: Store,
        stream: ConstantStream,
    ) -> None:
        """`microbatch` is that of `make_microbatch`."""
        self._mesh, self._microbatch, self.store = model.runtime.mesh, microbatch, store
        self._empty_reads = functools.partial(empty_reads, model, stream)
        self._accumulator = Accumulator(model, optimizer)

    def __call__(
        self, state: State, frozen: Weights, data: StepData, rate: Any, seed: Any, done: Any
    ) -> tuple[State, StepMetrics]:
        parts, rows = data.batch.tokens.shape[:2]
        sums, targets = self._accumulator.zeros(), np.float32(max(data.batch.target_weight.sum(), 1))
        for part in range(parts):
            if any(spans := data.spans[part * rows : (part + 1) * rows]):
                reads = self.store.fetch(frozen | state.trainable, spans, self._empty_reads(rows))
                placed = sharding.place_rows((Batch._make(a[part] for a in data.batch), reads), self._mesh)
                sums = self._microbatch(sums, state, frozen, self.store.pool, placed, targets, seed, done)
        return self._accumulator.finish(state, sums, rate)
