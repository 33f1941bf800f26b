"""Supervised steps under `adapter.starts_at`, whose rows attend to prefixes that were computed once.

Microbatches are separate calls, so that the devices need only one microbatch's prefixes at a time.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxft.config.keys import Config
from jaxft.data.batch import Batch
from jaxft.data.constant import ConstantStream
from jaxft.data.pack import empty_batch
from jaxft.data.stream import StepData
from jaxft.devices import hosts, sharding
from jaxft.devices.memory import Room, host_bytes, in_gib
from jaxft.models.base import Model, Weights
from jaxft.models.kv_cache import CacheReads, StateLinks
from jaxft.system import terminal
from jaxft.training import sizing
from jaxft.training.gradients import loss_and_gradients, row_keys
from jaxft.training.state import TrainState
from jaxft.training.step import Procedure, Runner, Step, StepMetrics, Sums, dropout_key, microbatch_rows
from jaxft.training.store import Pool, Store

# Of the memory that the weights leave on a device, and of the host's.
_SHARE_FOR_PREFIXES = 0.25


def empty_reads(model: Model, stream: ConstantStream, rows: int) -> CacheReads:
    links = None
    if model.spec.has_states:
        links = StateLinks.empty(rows, stream.row_length, stream.prefixes_in_a_row, 0)
    return CacheReads.empty(rows, stream.keys_in_a_row, links)


@dataclasses.dataclass
class ConstantProcedure(Procedure):
    """Its inputs are the pool, rows with their reads of it, the step's target count, the seed and `done`."""

    stream: ConstantStream

    @property
    def row_length(self) -> int:
        return self.stream.row_length

    def differentiate(
        self, model: Model, trainable: Weights, frozen: Weights, scale: Any, /, *inputs: Any
    ) -> tuple[Sums, None]:
        pool, (batch, reads), targets, seed, done = inputs
        batch = batch._replace(target_weight=batch.target_weight * (scale / targets))
        keys = row_keys(dropout_key(seed, done), batch)
        return loss_and_gradients(model, trainable, frozen, batch, keys, pool.before(reads)), None

    def abstract_inputs(self, config: Config, model: Any, room: Room) -> tuple[Any, ...]:
        count = microbatch_rows(config, model)
        rows = empty_batch(self.row_length, count), empty_reads(model, self.stream, count)
        return (
            Pool.abstract(model, *self.pool_size(config, model, room)),
            sharding.abstract_rows(rows, model.runtime.mesh),
            *(jax.ShapeDtypeStruct((), dtype) for dtype in (jnp.float32, jnp.uint32, jnp.uint32)),
        )

    def start(self, config: Config, step: Step, room: Room, reference: Weights) -> Runner:
        model: Any = step.model
        on_host = int(_SHARE_FOR_PREFIXES * min(hosts.gather(host_bytes())))
        tokens, count = self.pool_size(config, model, room)
        self.reserve(config, model, room)
        store = Store(model, self.stream.prefixes, tokens, on_host, count)
        shards = sharding.shard_count(model.runtime.mesh, "row")
        data = functools.partial(self.stream.step_data, train=config.train, row_shards=shards)
        return Runner(data, ConstantStep(step, store, self.stream, config.seed))

    def pool_size(self, config: Config, model: Any, room: Room) -> tuple[int, int]:
        """The tokens and the prefixes on the devices: the budget's share, but a microbatch's at least."""
        left = _SHARE_FOR_PREFIXES * (room.capacity - sizing.state_bytes(config, model))
        budget = left if config.train.prefix_memory is None else config.train.prefix_memory * 2**30
        whole = self.stream.stored_tokens(), len(self.stream.prefixes)
        share = min(budget / max(sharding.bytes_on_a_device(Pool.abstract(model, *whole)), 1), 1)
        shards = sharding.shard_count(model.runtime.mesh, "row")
        fewest = self.stream.most_in_a_microbatch(config.train, shards)
        return max(math.floor(share * whole[0]), fewest[0]), max(math.floor(share * whole[1]), fewest[1])

    def held_bytes(self, config: Config, model: Any, room: Room) -> int:
        return sharding.bytes_on_a_device(Pool.abstract(model, *self.pool_size(config, model, room)))

    def reserve(self, config: Config, model: Any, room: Room) -> int:
        tokens, _ = self.pool_size(config, model, room)
        size = self.held_bytes(config, model, room)
        if tokens < self.stream.stored_tokens():
            terminal.say(
                f"The devices hold {tokens:,} prefix tokens at a time, in {in_gib(size)} each. The others "
                "wait on the host or, beyond a quarter of its memory, are computed again."
            )
        if config.train.prefix_memory is not None and size > config.train.prefix_memory * 2**30:
            terminal.warn(
                f"One microbatch's prefixes take {in_gib(size)} on a device, which is more than "
                f"train.prefix_memory={config.train.prefix_memory}. More train.microbatches need less."
            )
        return size


@dataclasses.dataclass(frozen=True)
class ConstantStep:
    step: Step
    store: Store
    stream: ConstantStream
    seed: int

    def __call__(
        self, state: TrainState, frozen: Weights, data: StepData, rate: Any, done: int
    ) -> tuple[TrainState, StepMetrics]:
        model = self.step.model
        parts, rows = data.batch.tokens.shape[:2]
        scalars = np.float32(max(data.batch.target_weight.sum(), 1)), np.uint32(self.seed), np.uint32(done)
        sums = self.step.zeros()
        for part in range(parts):
            if any(spans := data.spans[part * rows : (part + 1) * rows]):
                batch = Batch._make(array[part] for array in data.batch)
                reads = self.store.fetch(
                    frozen | state.trainable, spans, empty_reads(model, self.stream, rows)
                )
                placed = sharding.place_rows((batch, reads), model.runtime.mesh)
                sums, _ = self.step.add(sums, state, frozen, self.store.pool, placed, *scalars)
        return self.step.finish(state, sums, rate)
