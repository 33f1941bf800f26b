"""Supervised fine-tuning: the mean cross-entropy of the data's answers."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxft.config.keys import Config
from jaxft.data.constant import ConstantStream
from jaxft.data.encode import Splits
from jaxft.data.marker import Marked, Marker
from jaxft.data.pack import empty_batch
from jaxft.data.stream import StepData, Stream
from jaxft.devices import sharding
from jaxft.devices.memory import Room
from jaxft.models.base import Model, Weights
from jaxft.runs.history import History
from jaxft.tracking import summaries
from jaxft.training.constant_prefixes import ConstantProcedure
from jaxft.training.gradients import mean_loss_and_gradients
from jaxft.training.objectives.base import Objective
from jaxft.training.state import TrainState
from jaxft.training.step import Procedure, Runner, Step, StepMetrics, Sums, dropout_key, microbatch_rows


class Supervised(Objective):
    @property
    def _marker(self) -> Marker | None:
        """Where LoRA starts to act in the steps that are to come."""
        return None if self.adapted.adapter.thaws else self.adapted.adapter.marker

    def describe(self, stream: Stream) -> None:
        if not self._marker:  # With one, `procedure` describes the rows that are really run.
            super().describe(stream)

    def procedure(self, train: Splits, stream: Stream, history: History) -> Procedure:
        config = self.config
        if not (marker := self._marker):
            return SupervisedProcedure(stream, config.train.balance)
        spec = self.adapted.base.declared_spec
        marked = Marked([split.folder for _, split in train.values()])
        stores = not spec.rope.depends_on_length(config.model.max_length)
        constant = ConstantStream(stream, marked, stores=stores)
        summaries.describe_constant(constant, marker.text, spec, self.adapted.runtime)
        return ConstantProcedure(constant)


@dataclasses.dataclass
class SupervisedProcedure(Procedure):
    """Its inputs are a batch of [microbatches, R, T] arrays, the run's seed, and the number of steps done."""

    stream: Stream
    balance: float = 0
    """The weight of the experts' balancing loss."""
    accumulates = False

    @property
    def row_length(self) -> int:
        return self.stream.packing.row_length

    def differentiate(
        self, model: Model, trainable: Weights, frozen: Weights, scale: Any, /, *inputs: Any
    ) -> tuple[Sums, None]:
        parts, seed, done = inputs
        key = dropout_key(seed, done)
        return mean_loss_and_gradients(model, trainable, frozen, parts, key, scale, self.balance), None

    def abstract_inputs(self, config: Config, model: Model, room: Room) -> tuple[Any, ...]:
        def shaped(array: np.ndarray) -> jax.ShapeDtypeStruct:
            shape = (config.train.parts, microbatch_rows(config, model), *array.shape[1:])
            placement = sharding.row_sharding(model.runtime.mesh, shape, None)
            return jax.ShapeDtypeStruct(shape, array.dtype, sharding=placement)

        count = jax.ShapeDtypeStruct((), jnp.uint32)
        return jax.tree.map(shaped, empty_batch(self.row_length, 1, self.stream.target_length)), count, count

    def start(self, config: Config, step: Step, room: Room, reference: Weights) -> Runner:
        mesh = step.model.runtime.mesh

        def take(
            state: TrainState, frozen: Weights, data: StepData, rate: Any, done: int
        ) -> tuple[TrainState, StepMetrics]:
            parts = sharding.place_rows(data.batch, mesh, None)
            return step.whole(state, frozen, rate, parts, np.uint32(config.seed), np.uint32(done))

        data = functools.partial(
            self.stream.step_data,
            row_shards=sharding.shard_count(mesh, "row"),
            own=sharding.own_row_shards(mesh),
            train=config.train,
        )
        return Runner(data, take)
