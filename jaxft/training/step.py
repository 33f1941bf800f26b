"""The optimizer step, for any loss, and the procedures that give a step its loss and its data."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxft.config.keys import Config
from jaxft.data.constant import ConstantStream
from jaxft.data.stream import StepData, Stream, padded_rows
from jaxft.devices import sharding, unrolling
from jaxft.devices.memory import Room
from jaxft.models.base import Model, Weights
from jaxft.training.optimizer import descend
from jaxft.training.state import TrainState, abstract_state

_STEPS_BEFORE_DOUBLING = 200

Sums = tuple[jax.Array, Weights]
"""A loss and its gradients, both times the loss scale."""
Differentiate = Callable[..., tuple[Sums, Any]]
"""Takes `(model, trainable, frozen, loss_scale, *inputs)`. Returns the inputs' sums, and any other output."""


class StepMetrics(NamedTuple):
    loss: jax.Array
    gradient_norm: jax.Array
    applied: jax.Array
    """False if the loss or a gradient was not finite. Weights and optimizer then stay as they were."""
    figures: Any = None
    """More to log, by name. "tokens" counts those that a step sampled, with their prompts."""


@dataclasses.dataclass(frozen=True)
class Step:
    """The programs that turn a loss into an update. Each consumes its first argument.

    Gradient accumulation is `zeros`, then `add` for each microbatch, then `finish`. `whole` does the same
    for inputs that come all at once, in one program, which spares a copy of the gradients.
    """

    model: Model
    whole: Any
    """`(state, frozen, rate, *inputs)` to the new state and the `StepMetrics`."""
    zeros: Callable[[], Sums]
    add: Any
    """`(sums, state, frozen, *inputs)` to the new sums and the loss's other output."""
    finish: Callable[[TrainState, Sums, Any], tuple[TrainState, StepMetrics]]
    """Its last argument is the learning rate."""


def make_step(model: Model, optimizer: optax.GradientTransformation, differentiate: Differentiate) -> Step:
    is_scaled = model.runtime.dtype == jnp.float16

    def loss_scale(state: TrainState) -> jax.Array | float:
        return state.loss_scale if is_scaled else 1.0

    def add_microbatch(sums: Sums, state: TrainState, frozen: Weights, *inputs: Any) -> tuple[Sums, Any]:
        more, output = differentiate(model, state.trainable, frozen, loss_scale(state), *inputs)
        return jax.tree.map(jnp.add, sums, more), output

    def finish(state: TrainState, sums: Sums, rate: jax.Array) -> tuple[TrainState, StepMetrics]:
        loss, gradients = jax.tree.map(lambda array: array / loss_scale(state), sums)
        norm = optax.tree.norm(gradients)
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        trainable, moments = descend(optimizer, state.trainable, state.optimizer, gradients, rate)
        updated = state._replace(trainable=trainable, optimizer=moments)
        state = jax.tree.map(lambda new, old: jnp.where(finite, new, old), updated, state)
        return _adjust_scale(state, finite) if is_scaled else state, StepMetrics(loss, norm, finite)

    def train_step(
        state: TrainState, frozen: Weights, rate: jax.Array, *inputs: Any
    ) -> tuple[TrainState, StepMetrics]:
        sums, _ = differentiate(model, state.trainable, frozen, loss_scale(state), *inputs)
        return finish(state, sums, rate)

    shapes = abstract_sums(model), abstract_state(model, optimizer)
    of_sums, of_state = jax.tree.map(lambda leaf: leaf.sharding, shapes)
    of_results = of_state, sharding.replicated(model.runtime.mesh)
    options = unrolling.compiler_options(model.runtime.mesh) if model.runtime.unrolls else {}
    with_gradients = functools.partial(jax.jit, donate_argnums=0, compiler_options=options)
    return Step(
        model,
        whole=with_gradients(train_step, out_shardings=of_results),
        zeros=jax.jit(lambda: optax.tree.zeros_like(shapes[0]), out_shardings=of_sums),
        # The optimizer's state is kept among the arguments, so that the program's memory counts it.
        add=with_gradients(add_microbatch, out_shardings=(of_sums, None), keep_unused=True),
        finish=jax.jit(finish, donate_argnums=0, out_shardings=of_results),
    )


def _adjust_scale(state: TrainState, finite: jax.Array) -> TrainState:
    steps = jnp.where(finite, state.steps_at_scale + 1, 0)
    factor = jnp.where(finite, jnp.where(steps == _STEPS_BEFORE_DOUBLING, 2, 1), 0.5)
    scale = jnp.clip(state.loss_scale * factor, 1, 2**24)
    return state._replace(loss_scale=scale, steps_at_scale=steps % _STEPS_BEFORE_DOUBLING)


def abstract_sums(model: Model) -> Any:
    loss = jax.ShapeDtypeStruct((), jnp.float32, sharding=sharding.replicated(model.runtime.mesh))
    return loss, model.abstract_trainable()


def dropout_key(seed: jax.Array, done: jax.Array) -> jax.Array:
    """The key of the step that comes after `done` steps."""
    return jax.random.fold_in(jax.random.key(seed), done)


def microbatch_rows(config: Config, model: Model) -> int:
    return padded_rows(config.train, sharding.shard_count(model.runtime.mesh, "row")) // config.train.parts


@dataclasses.dataclass(frozen=True)
class Runner:
    """A procedure that has begun."""

    data: Callable[[int], StepData]
    """Takes the number of steps done. It is called ahead of time, on another thread."""
    step: Callable[[TrainState, Weights, StepData, Any, int], tuple[TrainState, StepMetrics]]
    """Takes `(state, frozen, data, rate, done)`."""
    waits: bool = False
    """Whether `step` returns only once its work is done. Its time would otherwise go to the step before."""


class Procedure(abc.ABC):
    """How a run takes its steps: their loss, their shape and their data. It holds nothing on the devices.

    The `config` that its methods take has `model.remat` and `train.microbatches` chosen.
    """

    accumulates: ClassVar[bool] = True
    """Whether it calls `Step.add` for each microbatch, or `Step.whole` once."""
    stream: Stream | ConstantStream

    @property
    @abc.abstractmethod
    def row_length(self) -> int: ...

    @abc.abstractmethod
    def differentiate(
        self, model: Model, trainable: Weights, frozen: Weights, scale: Any, /, *inputs: Any
    ) -> tuple[Sums, Any]:
        """The `Differentiate` of its steps."""

    @abc.abstractmethod
    def abstract_inputs(self, config: Config, model: Model, room: Room) -> tuple[Any, ...]:
        """The shapes of the `inputs` of `differentiate`."""

    @abc.abstractmethod
    def start(self, config: Config, step: Step, room: Room, reference: Weights) -> Runner:
        """`reference` has the weights that the run began with, if the objective asks for them."""

    def held_bytes(self, config: Config, model: Model, room: Room) -> int:
        """What it holds on each device between steps."""
        return 0

    def reserve(self, config: Config, model: Model, room: Room) -> int:
        """Returns `held_bytes`, and says what they are for."""
        return self.held_bytes(config, model, room)
