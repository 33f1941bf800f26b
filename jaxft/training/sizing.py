"""Measures a training step's memory by compiling it, and chooses any unset microbatches and remat."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxft.config.keys import Config
from jaxft.devices import hosts, sharding
from jaxft.devices.memory import Room, free_bytes, in_gib
from jaxft.models.base import Model
from jaxft.system import terminal
from jaxft.training.optimizer import make_optimizer
from jaxft.training.state import abstract_state
from jaxft.training.step import Procedure, Step, abstract_sums, make_step, microbatch_rows

# A faster setting must leave some memory, since what the allocator has free is not all in one piece.
_SHARE_FOR_SPEED = 0.9
# A CPU's memory is the machine's, which other programs need too.
_SHARE_OF_A_HOST = 0.5
# A CPU spends next to no time on a model with fewer bytes than this, whatever it computes twice.
_TINY_STATE = 2**26
# With fewer tokens on a device, a microbatch waits for the weights more than it computes.
_FEWEST_TOKENS = 1024


@dataclasses.dataclass(frozen=True)
class Memory:
    """What a training step needs on one chip, in bytes."""

    state: int
    """Weights and optimizer."""
    peak: int | None
    """None if the step was not compiled, or was refused without a figure."""
    capacity: int
    program: Any = None
    is_estimate: bool = False
    """Whether `peak` comes from arithmetic, and not from a compiler."""

    def is_within(self, share: float) -> bool:
        can_run = self.is_estimate or self.program is not None
        return can_run and (self.peak or 0) <= share * self.capacity

    @property
    def fits(self) -> bool:
        return self.is_within(1)

    def __str__(self) -> str:
        peak = f"{in_gib(self.peak)} of" if self.peak else "more than"
        return (
            f"{peak} {in_gib(self.capacity)} per chip, {in_gib(self.state)} of it for weights and optimizer"
        )


Measure = Callable[[Config, Model, Procedure, Room], Memory]


def room_here(model: Model) -> Room:
    """Every host must call it, before any weight is loaded."""
    return Room(min(hosts.gather(min(map(free_bytes, model.runtime.mesh.local_devices)))))


def fit_here(config: Config, model: Model, procedure: Procedure, room: Room) -> tuple[Config, Step]:
    """Returns the config with its unset keys chosen, and the procedure's step under it."""
    options = list(candidates(config, model, procedure))
    settled, memory = (options[0], None) if len(options) == 1 else fastest(config, model, procedure, room)
    if settled != config:
        terminal.say(f"Chose {chosen_keys(config, settled)}" + (f": {memory}" if memory else ""))
    if memory and not memory.fits:
        terminal.warn("Even so the step may not fit. `jaxft plan --target` looks for other changes.")
    return settled, step_of(settled, model, procedure, memory and memory.program)


def fastest(
    config: Config, model: Model, procedure: Procedure, room: Room, estimate: Measure | None = None
) -> tuple[Config, Memory]:
    """The first of the `candidates` that fits, or else the last, which needs the least."""
    *faster, leanest = candidates(config, model, procedure)
    find = estimate or measure
    held = 0 if estimate else state_bytes(config, model)
    share = _SHARE_OF_A_HOST if sharding.platform(model.runtime.mesh) == "cpu" else _SHARE_FOR_SPEED
    for option in faster:
        if held + _kept_for_backward(option, model, procedure) <= share * room.capacity:
            memory = find(option, model, procedure, room)
            if all(hosts.gather(memory.is_within(share))):
                return option, memory
    return leanest, find(leanest, model, procedure, room)


def candidates(config: Config, model: Model, procedure: Procedure) -> Iterator[Config]:
    """The config with each choice for `model.remat` and `train.microbatches`, the fastest first.

    An accelerator gains most from computing no matrix product twice, and then from large microbatches.
    `none` saves no product beyond `dots`. A CPU gains nothing from large microbatches.
    """
    mesh = model.runtime.mesh
    given = config.train.microbatches
    rows = math.ceil(config.train.rows / sharding.shard_count(mesh, "row"))
    tokens = rows * procedure.row_length // sharding.shard_count(mesh, "token")
    counts = [given] if given else [count for count in range(1, rows + 1) if rows % count == 0]
    busy = [count for count in counts if tokens // count >= _FEWEST_TOKENS] or counts[:1]
    remat = config.model.remat
    if sharding.platform(mesh) == "cpu":
        is_tiny = state_bytes(config, model) < _TINY_STATE
        remats = [remat] if remat != "auto" else ["full"] if is_tiny else ["dots", "full"]
        pairs = [(each, busy[-1]) for each in remats]
    elif remat == "auto":
        pairs = [("dots", count) for count in busy] + [("full", count) for count in counts]
    else:
        pairs = [(remat, count) for count in counts]
    for each, count in pairs:
        yield with_choice(config, each, count)


def with_choice(config: Config, remat: Any, microbatches: int) -> Config:
    model = dataclasses.replace(config.model, remat=remat)
    return dataclasses.replace(
        config, model=model, train=dataclasses.replace(config.train, microbatches=microbatches)
    )


def chosen_keys(config: Config, settled: Config) -> str:
    keys = [f"model.remat={settled.model.remat}"] * (config.model.remat == "auto")
    keys += [f"train.microbatches={settled.train.microbatches}"] * (not config.train.microbatches)
    return " and ".join(keys)


def measure(config: Config, model: Model, procedure: Procedure, room: Room) -> Memory:
    held = state_bytes(config, model)
    if held > room.capacity:
        return Memory(held, None, room.capacity)
    program, peak = room.compile(trace(config, model, procedure, room).lower())
    return Memory(held, peak, room.capacity, program)


def trace(config: Config, model: Model, procedure: Procedure, room: Room) -> jax.stages.Traced:
    """Traces the procedure's largest program on shapes alone."""
    step = step_of(config, model, procedure)
    weights = abstract_state(model, make_optimizer(config.optimizer)), model.abstract_frozen()
    inputs = procedure.abstract_inputs(config, model, room)
    if procedure.accumulates:
        return step.add.trace(abstract_sums(model), *weights, *inputs)
    return step.whole.trace(*weights, jax.ShapeDtypeStruct((), jnp.float32), *inputs)


def step_of(config: Config, model: Model, procedure: Procedure, program: Any = None) -> Step:
    """`program` is what `measure` compiled for the same arguments, which need not be compiled again."""
    changed = nnx.clone(model)
    changed.runtime = dataclasses.replace(model.runtime, remat=config.model.remat)
    step = make_step(changed, make_optimizer(config.optimizer), procedure.differentiate)
    part = "add" if procedure.accumulates else "whole"
    return dataclasses.replace(step, **{part: program}) if program else step


def state_bytes(config: Config, model: Model) -> int:
    return sharding.bytes_on_a_device(
        (abstract_state(model, make_optimizer(config.optimizer)), model.abstract_frozen())
    )


def _kept_for_backward(config: Config, model: Model, procedure: Procedure) -> int:
    """A lower bound on the bytes of activations on a device, which spares compiling what cannot fit."""
    numbers = 0
    for stack in model.spec.stacks.values():
        spec, attended = stack.spec, 0 if stack.spec.delta else stack.spec.heads * stack.spec.head_size
        own = spec.width + attended  # A layer's input, and its attention's output.
        if config.model.remat != "full":
            own += attended + (0 if spec.experts else spec.mlp_width * (1 if spec.mlp == "plain" else 2))
        numbers += own * (spec.encoder_layers or len(stack.layers))
    tokens = microbatch_rows(config, model) * procedure.row_length
    return tokens * numbers * model.runtime.dtype.itemsize // model.runtime.mesh.size
