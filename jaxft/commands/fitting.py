"""Whether a run fits a target's memory, by arithmetic or by its compiler, and what would make it."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from jaxft.commands import data_setup, model_setup
from jaxft.commands.data_setup import Job
from jaxft.config.keys import Config, MeshConfig
from jaxft.decoding.placement import WeightPlacement
from jaxft.devices import sharding
from jaxft.devices.memory import Room
from jaxft.devices.targets import Target
from jaxft.errors import UserError
from jaxft.models.base import Model
from jaxft.planning.hours import Clock, Seconds
from jaxft.planning.memory import Footprint
from jaxft.planning.work import Workload
from jaxft.training import sizing
from jaxft.training.sizing import Memory

_MOST_ALTERNATIVES = 6


@dataclasses.dataclass(frozen=True)
class Fit:
    """A config on a target."""

    config: Config
    settled: Config
    """With the remat and microbatches that training would choose."""
    step: Memory
    scoring: float
    """The bytes on a chip while it evaluates or samples. 0 if it does neither, or if a step does not fit."""

    @property
    def fits(self) -> bool:
        return self.step.fits and self.scoring <= self.step.capacity

    @property
    def peak(self) -> float:
        """Infinite if the compiler refused a program without a figure."""
        return max(self.step.peak or math.inf, self.scoring)


class TargetCheck:
    """Tries a job's configs on one target. They may differ in the mesh, the remat and the microbatches."""

    def __init__(self, job: Job, workload: Workload, target: Target, *, compiles: bool) -> None:
        self.job = job
        self.workload = workload
        self.target = target
        self.compiles = compiles
        self.room = Room(target.capacity, target.compiler_options)
        self._footprints: dict[MeshConfig, Footprint] = {}

    def model(self, config: Config) -> Model:
        return self._footprint(config).model

    def suits(self, config: Config) -> bool:
        """Whether the config's mesh divides the target's chips and the model."""
        try:
            self.model(config)
        except UserError:
            return False
        return True

    def fit(self, config: Config) -> Fit:
        footprint = self._footprint(config)
        estimate = None if self.compiles else footprint.measure
        procedure = self.workload.training.procedure
        fit = Fit(config, *sizing.fastest(config, footprint.model, procedure, self.room, estimate), scoring=0)
        if not fit.fits:
            return fit
        reserved = procedure.held_bytes(fit.settled, footprint.model, self.room)
        score = self._compiled_scoring if self.compiles else self._estimated_scoring
        return dataclasses.replace(fit, scoring=float(score(config, footprint.state + reserved)))

    def clock(self, config: Config) -> Clock:
        return Clock(self.target, self._footprint(config))

    def seconds(self, fit: Fit) -> Seconds:
        return self.clock(fit.config).run(self.workload, fit.settled)

    def leaner_fits(self, refused: Fit) -> Iterator[Fit]:
        """Configs that need less memory, up to the first that fits. None changes the run's results."""
        for other in itertools.islice(self._alternatives(refused.settled), _MOST_ALTERNATIVES):
            fit = self.fit(other)
            yield fit
            is_split = self.model(other).runtime.mesh.shape["data"] == 1
            if fit.fits or (is_split and fit.step.state > self.room.capacity):
                return

    def _footprint(self, config: Config) -> Footprint:
        if config.mesh not in self._footprints:
            adapted = self.job.adapted
            devices = self.target.devices if self.compiles else self.target.absent_devices
            # Arithmetic needs no kernel. Only one that the user named is checked against the target.
            is_unused = not self.compiles and config.model.attention == "auto"
            keys = dataclasses.replace(config.model, attention="xla") if is_unused else config.model
            runtime = model_setup.make_runtime(dataclasses.replace(config, model=keys), adapted.base, devices)
            self._footprints[config.mesh] = Footprint(
                config, adapted.build(adapted.base.expected_spec, runtime)
            )
        return self._footprints[config.mesh]

    def _estimated_scoring(self, config: Config, held: int) -> float:
        """`held` is what training leaves on a chip meanwhile."""
        footprint = self._footprint(config)
        workload = self.workload
        needs = [footprint.held_out_loss(rows.length) for rows in workload.held_out]
        for decoding in filter(None, (*workload.decodings, workload.training.sampling)):
            size = dataclasses.replace(decoding.generator, model=footprint.model).size_for(decoding.prompts)
            needs.append(footprint.decoding(size, self.room.capacity - held))
        return held + max(needs) if needs else 0

    def _compiled_scoring(self, config: Config, held: int) -> float:
        model = self.model(config)
        weights = model.abstract_frozen() | model.abstract_trainable()
        to_decode, copy = WeightPlacement(model).planned(weights, self.room.capacity - held)
        evaluator = data_setup.make_evaluator(config, self.job.adapted, self.job.validation, model=model)
        programs = list(evaluator.lower(weights, to_decode))
        if sampling := self.workload.training.sampling:
            generator = dataclasses.replace(sampling.generator, model=model)
            programs += [(lowered, True) for lowered in generator.lower(to_decode, sampling.prompts)]
        peaks = [0.0]
        for lowered, decodes in programs:
            program, peak = self.room.compile(lowered)
            own = 0 if decodes and copy else sharding.bytes_on_a_device(weights)  # In `held` as well.
            peaks.append(held + (peak or 0) - own if program else math.inf)
        return max(peaks)

    def _alternatives(self, config: Config) -> Iterator[Config]:
        seen = [config]
        for other in filter(self.suits, self._leaner(config)):
            if other not in seen:
                seen.append(other)
                yield other

    def _leaner(self, config: Config) -> Iterator[Config]:
        sizes = dict(self.model(config).runtime.mesh.shape)

        def row_by_row(config: Config) -> Config:
            count = math.ceil(config.train.rows / (sizes["data"] * sizes["fsdp"]))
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
