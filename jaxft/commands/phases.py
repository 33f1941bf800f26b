"""A run's steps, fitted to the devices: those over constant prefixes, if any, and then the ordinary ones."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxft.adapters.adapted import AdaptedModel
from jaxft.commands import fitting
from jaxft.config import Config
from jaxft.data.constant import ConstantStream
from jaxft.data.encode import Splits
from jaxft.data.marker import Marked
from jaxft.data.pack import empty_batch
from jaxft.data.stream import StepData, Stream, padded_rows
from jaxft.devices import hosts, sharding
from jaxft.devices.memory import Room, host_bytes, in_gib
from jaxft.models.base import Model, Weights
from jaxft.runs.history import History
from jaxft.system import terminal
from jaxft.tracking import summaries
from jaxft.training import state
from jaxft.training.constant_step import ConstantStep, empty_reads, make_microbatch
from jaxft.training.loop import Phase
from jaxft.training.optimizer import make_optimizer
from jaxft.training.step import abstract_sums, make_step
from jaxft.training.store import Pool, Store

# Of the memory that the weights leave on a device, and of the host's.
_SHARE_FOR_PREFIXES = 0.25


def plan_constant(
    config: Config, adapted: AdaptedModel, train: Splits, stream: Stream, history: History
) -> ConstantStream | None:
    """The rows of the steps under `adapter.starts_at`, if there are any. Sets when `history` thaws."""
    history.plan_thaw(config.adapter.thaw, stream.steps)
    steps = min(history.thaws_after, stream.steps) if config.adapter.thaw else stream.steps
    if not (adapted.adapter.marker and steps):
        return None
    stores = not adapted.base.declared_spec.rope.depends_on_length(config.model.max_length)
    constant = ConstantStream(
        stream, Marked([split.folder for _, split in train.values()]), steps, stores=stores
    )
    summaries.describe_constant(
        constant, adapted.adapter.marker.text, adapted.base.declared_spec, adapted.runtime
    )
    return constant


def make_phases(
    config: Config, model: Model, stream: Stream, constant: ConstantStream | None, done: int
) -> list[Phase]:
    """Those that are left after `done` steps. Every host must call it, before any weight is loaded."""
    room, phases = fitting.room_here(model), []
    if constant and done < constant.steps:
        phases.append(_constant_phase(config, model, constant, room))
    if not constant or constant.steps < stream.steps:
        phases.append(_ordinary_phase(config, model, stream, room))
    return phases


def _ordinary_phase(config: Config, model: Model, stream: Stream, room: Room) -> Phase:
    settled, program = fitting.fit_here(config, model, fitting.OrdinaryStep(stream.target_length), room)
    program = program or make_step(
        fitting.with_remat(model, settled), make_optimizer(config.optimizer), config.train.balance
    )
    stream.train, mesh = settled.train, model.runtime.mesh

    def step(current: state.State, frozen: Weights, data: StepData, *scalars: Any) -> Any:
        return program(current, frozen, sharding.place_rows(data.batch, mesh, None), *scalars)

    shards, own = sharding.shard_count(mesh, "row"), sharding.own_row_shards(mesh)
    return Phase(stream.steps, functools.partial(stream.step_data, row_shards=shards, own=own), step)


def _constant_phase(config: Config, model: Any, constant: ConstantStream, room: Room) -> Phase:
    sizes = StepOverConstants(constant)
    settled, program = fitting.fit_here(config, model, sizes, room)
    model = fitting.with_remat(model, settled)
    on_host = int(_SHARE_FOR_PREFIXES * min(hosts.gather(host_bytes())))
    tokens, count = sizes.pool_size(settled, model, room)
    store = Store(model, constant.prefixes, tokens, on_host, count)
    sizes.describe_pool(settled, model, room)
    optimizer, program = make_optimizer(config.optimizer), program or make_microbatch(model)
    shards = sharding.shard_count(model.runtime.mesh, "row")
    data = functools.partial(constant.step_data, train=settled.train, row_shards=shards)
    return Phase(constant.steps, data, ConstantStep(model, optimizer, program, store, constant))


@dataclasses.dataclass(frozen=True)
class StepOverConstants:
    """The `fitting.Step` for these rows."""

    stream: ConstantStream

    def as_rows(self, config: Config) -> Config:
        data = dataclasses.replace(config.data, row_length=self.stream.row_length)
        return dataclasses.replace(config, data=data)

    def trace(self, config: Config, model: Any, room: Room) -> jax.stages.Traced:
        model, mesh = fitting.with_remat(model, config), model.runtime.mesh
        count = padded_rows(config.train, sharding.shard_count(mesh, "row")) // config.train.parts
        rows = empty_batch(self.stream.row_length, count), empty_reads(model, self.stream, count)
        return make_microbatch(model).trace(
            abstract_sums(model),
            state.abstract_state(model, make_optimizer(config.optimizer)),
            model.abstract_frozen(),
            Pool.abstract(model, *self.pool_size(config, model, room)),
            sharding.abstract_rows(rows, mesh),
            *(jax.ShapeDtypeStruct((), dtype) for dtype in (jnp.float32, jnp.uint32, jnp.uint32)),
        )

    def pool_size(self, config: Config, model: Any, room: Room) -> tuple[int, int]:
        """The tokens and the prefixes on the devices: the budget's share, but a microbatch's at least."""
        left = _SHARE_FOR_PREFIXES * (room.capacity - fitting.state_bytes(config, model))
        budget = left if config.train.prefix_memory is None else config.train.prefix_memory * 2**30
        whole = self.stream.stored_tokens(), len(self.stream.prefixes)
        share = min(budget / max(sharding.bytes_on_a_device(Pool.abstract(model, *whole)), 1), 1)
        fewest = self.stream.most_in_a_microbatch(
            config.train, sharding.shard_count(model.runtime.mesh, "row")
        )
        return max(math.floor(share * whole[0]), fewest[0]), max(math.floor(share * whole[1]), fewest[1])

    def pool_bytes(self, config: Config, model: Any, room: Room) -> int:
        return sharding.bytes_on_a_device(Pool.abstract(model, *self.pool_size(config, model, room)))

    def describe_pool(self, config: Config, model: Model, room: Room) -> None:
        (tokens, _), size = self.pool_size(config, model, room), self.pool_bytes(config, model, room)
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
