"""What a run would do, and whether it fits a target's memory, found by compiling its step for that target."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxft.adapters.adapted import AdaptedModel
from jaxft.commands import data_setup, model_setup
from jaxft.config import Config, MeshConfig, loading
from jaxft.data.batch import Batch
from jaxft.data.pack import pack, trim_targets
from jaxft.data.stream import padded_rows
from jaxft.devices import mesh, sharding
from jaxft.devices.targets import Target
from jaxft.errors import UserError, is_out_of_memory
from jaxft.evaluation.evaluator import ranking_metric
from jaxft.models.base import Model
from jaxft.system import terminal
from jaxft.tracking import summaries
from jaxft.training import state
from jaxft.training.optimizer import make_optimizer
from jaxft.training.step import make_step

_MOST_ALTERNATIVES = 6
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def show_plan(config: Config, target_name: str | None, example: int | None = None) -> bool:
    """Prints what the run would do. Returns False if it does not fit the target."""
    target = Target.named(target_name) if target_name else None
    if target:
        target.require_compiler()
    # The config's mesh and attention backend are the target's, not this machine's.
    on_xla = dataclasses.replace(config.model, attention="xla")
    here, adapted = model_setup.open_model(dataclasses.replace(config, mesh=MeshConfig(), model=on_xla))
    summaries.describe_base(adapted.base)
    train, validation = data_setup.read_splits(here, adapted.base, "train", "validation")
    ranking_metric(config.checkpoint.metric, validation, config.evaluation.passkeys)
    stream = data_setup.plan_stream(here, adapted, train)
    summaries.describe_parameters(adapted.build(adapted.base.expected_spec, adapted.runtime))
    if example is not None and not 0 <= example < (
        most := max(len(each.corpus()) for _, each in train.values())
    ):
        raise UserError(f"--example {example}: the training examples are numbered from 0 to {most - 1}.")
    for name, (_, split) in train.items():
        summaries.show_split(name, split.corpus(), adapted.base.tokenizer, example)
    summaries.show_epoch(stream)
    if target:
        jax.config.update("jax_enable_compilation_cache", False)  # It could not be loaded without the chip.
    return not target or Sizer(adapted, target, stream.target_length).report(config)


@dataclasses.dataclass(frozen=True)
class Memory:
    """What a training step needs on one chip, in bytes."""

    state: int
    """Weights and optimizer."""
    peak: int | None
    """None if the step was not compiled, or was refused without a figure."""
    fits: bool
    program: Any = None

    def describe(self, target: Target) -> str:
        peak = f"{self.peak / 2**30:.1f} GiB of" if self.peak else "more than"
        return (
            f"{peak} {target.capacity / 2**30:.1f} GiB per chip, "
            f"{self.state / 2**30:.1f} GiB of it for weights and optimizer"
        )


class Sizer:
    """Measures a step's memory by compiling it for a target."""

    def __init__(self, adapted: AdaptedModel, target: Target, target_length: int) -> None:
        """`target` is the hardware; `target_length` is the length of a batch's list of target tokens."""
        self.adapted, self.target, self.target_length = adapted, target, target_length

    def report(self, config: Config) -> bool:
        """Says whether `config` fits and, if not, looks for a change that makes it."""
        model = self.model(config)
        devices = mesh.describe_mesh(model.runtime.mesh)
        terminal.say(f"\nCompiling the step in {model.runtime.dtype.name} for {devices}")
        summaries.describe_placement(model, config.train)
        memory = self.measure(config)
        verdict = "Fits" if memory.fits else "Does NOT fit"
        terminal.say(f"{verdict} {self.target}: {memory.describe(self.target)}.")
        if memory.fits:
            return True
        for other in itertools.islice(self._alternatives(config), _MOST_ALTERNATIVES):
            memory, change = self.measure(other), _changed_flags(config, other)
            verdict = "This fits" if memory.fits else "Nor does"
            terminal.say(f"{verdict}: {change} ({memory.describe(self.target)})")
            if memory.fits:
                return False
            if memory.state > self.target.capacity:
                break
        lora = " or adapter.kind=lora" if config.adapter.kind == "none" else ""
        ways = f"Try a larger target, or a lower model.max_length{lora}."
        terminal.say(f"No mesh, microbatch count or remat setting was found. {ways}")
        return False

    def model(self, config: Config) -> Model:
        runtime = model_setup.make_runtime(config, self.adapted.base, self.target.devices)
        return self.adapted.build(self.adapted.base.expected_spec, runtime)

    def measure(self, config: Config) -> Memory:
        model, optimizer = self.model(config), make_optimizer(config.optimizer)
        weights = state.abstract_state(model, optimizer), model.abstract_frozen()
        held = sum(
            math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
            for leaf in jax.tree.leaves(weights)
        )
        if held > self.target.capacity:
            return Memory(held, None, fits=False)
        lowered = trace_step(config, model, self.target_length).lower()
        try:
            program = lowered.compile(self.target.compiler_options)
        except jax.errors.JaxRuntimeError as error:  # A TPU's compiler refuses what a GPU's lets through.
            if not is_out_of_memory(error):
                raise
            used = re.search(r"(?:Used|temporaries \()\s*([\d.]+)([KMGT])", str(error))
            return Memory(held, used and int(float(used[1]) * _UNITS[used[2]]), fits=False)
        sizes: Any = program.memory_analysis()
        peak = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
        peak += sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return Memory(held, peak, peak <= self.target.capacity, program)

    def _alternatives(self, config: Config) -> Iterator[Config]:
        """Configs that need less memory, each less than the one before. None changes the run's results."""
        seen = [config]
        for other in self._leaner(config):
            try:
                self.model(other)
            except UserError:  # The mesh does not divide this model.
                continue
            if other not in seen:
                seen.append(other)
                yield other

    def _leaner(self, config: Config) -> Iterator[Config]:
        sizes = dict(self.model(config).runtime.mesh.shape)

        def row_by_row(config: Config) -> Config:
            count = math.ceil(config.train.rows_per_step / (sizes["data"] * sizes["fsdp"]))
            return dataclasses.replace(config, train=dataclasses.replace(config.train, microbatches=count))

        def on_mesh(**changes: int) -> Config:
            sizes.update(changes)
            return row_by_row(dataclasses.replace(config, mesh=MeshConfig(**sizes)))

        yield row_by_row(config)
        config = dataclasses.replace(config, model=dataclasses.replace(config.model, remat="full"))
        yield row_by_row(config)
        if sizes["data"] > 1:
            yield on_mesh(data=1, fsdp=sizes["data"] * sizes["fsdp"])
        while sizes["fsdp"] % 2 == 0:
            yield on_mesh(fsdp=sizes["fsdp"] // 2, context=sizes["context"] * 2)


def trace_step(config: Config, model: Model, target_length: int) -> jax.stages.Traced:
    """Traces the run's training step on shapes alone."""
    optimizer = make_optimizer(config.optimizer)
    weights = state.abstract_state(model, optimizer), model.abstract_frozen()
    scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in (jnp.float32, jnp.uint32, jnp.uint32)]
    batch = _abstract_batch(config, model, target_length)
    return make_step(model, optimizer).trace(*weights, batch, *scalars)


def _abstract_batch(config: Config, model: Model, target_length: int) -> Batch:
    parts, devices = config.train.microbatches, model.runtime.mesh
    rows = padded_rows(config.train, sharding.shard_count(devices, "row")) // parts

    def shaped(array: Any) -> jax.ShapeDtypeStruct:
        shape = (parts, rows, *array.shape[1:])
        return jax.ShapeDtypeStruct(shape, array.dtype, sharding=sharding.row_sharding(devices, shape, None))

    return jax.tree.map(shaped, trim_targets(pack([], [], config.row_length, 1)[0], target_length))


def _changed_flags(config: Config, other: Config) -> str:
    before, after = (loading.flatten(loading.to_json(each)) for each in (config, other))
    return " ".join(f"--config.{name}={value}" for name, value in after.items() if value != before[name])
