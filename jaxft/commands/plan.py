"""What a run would do and, on a target, whether it fits, how long it takes and what it costs."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax

from jaxft.commands import data_setup, model_setup
from jaxft.commands.data_setup import Job
from jaxft.commands.fitting import Fit, TargetCheck
from jaxft.config import chosen, loading
from jaxft.config.keys import Config, MeshConfig
from jaxft.devices import mesh
from jaxft.devices.memory import in_gib
from jaxft.devices.targets import Target
from jaxft.errors import UserError
from jaxft.planning import work
from jaxft.planning.hours import Seconds
from jaxft.runs import generated
from jaxft.runs.history import History
from jaxft.system import terminal
from jaxft.tracking import summaries
from jaxft.training import sizing

# More chips can be cheaper, by having room to compute nothing twice. So many times the fewest have that.
_MOST_TIMES_THE_FEWEST = 8
# An allowance for loading and compiling, without which many chips would seem cheap for a short run.
_MINUTES_TO_START = 10
_ERROR_OF_ARITHMETIC = 0.15


@dataclasses.dataclass(frozen=True)
class Plan:
    """The figures of `jaxft plan --json`. One that needs a target, or a price, is None without it."""

    steps: int
    tokens: int
    """Of all the examples that the run trains on, counted as if they shared nothing."""
    memory_gib: float | None = None
    """The peak on each chip."""
    fits: bool | None = None
    is_compiled: bool = False
    """Whether the memory comes from the target's compiler, and not from arithmetic."""
    hours: tuple[float, float] | None = None
    dollars: tuple[float, float] | None = None
    cheapest_target: str | None = None
    """The number of the target's chips that fits in the fewest chip-hours."""


class _Offer(NamedTuple):
    target: Target
    fit: Fit
    seconds: Seconds

    @property
    def chip_hours(self) -> float:
        return self.target.chips * (sum(self.seconds.hours) / 2 + _MINUTES_TO_START / 60)


def make_plan(
    config: Config, target: Target | None, price: float | None = None, example: int | None = None
) -> Plan:
    """Prints what the run would do, and returns its figures."""
    job = _read_job(config, example)
    config = chosen.with_values(config, chosen.values(job.config))
    procedure = job.objective.procedure(job.train, job.stream, History(job.metric))
    plan = Plan(job.stream.steps, work.count_tokens(job.objective, job.stream, job.validation))
    if not target:
        return plan
    model = job.adapted.build(job.adapted.base.expected_spec, job.adapted.runtime)
    evaluator = data_setup.make_evaluator(job.config, job.adapted, job.validation, model=model)
    workload = work.count_workload(job.objective, procedure, evaluator)
    check = TargetCheck(job, workload, target, compiles=target.has_compiler)
    with _without_compilation_cache():
        fit = _show_memory(check, config)
        leaner = None if fit.step.fits else _suggest(check, fit)
    seconds = check.seconds(fit)
    _show_time(check, fit, seconds, price)
    cheapest = _cheapest(check, config, leaner or fit)
    _show_cheapest(config, job, target, cheapest, price)
    return dataclasses.replace(
        plan,
        memory_gib=round(fit.peak / 2**30, 2) if math.isfinite(fit.peak) else None,
        fits=fit.fits,
        is_compiled=check.compiles,
        hours=seconds.hours,
        dollars=_dollars(target, seconds, price),
        cheapest_target=str(cheapest.target) if cheapest else None,
    )


def _read_job(config: Config, example: int | None) -> Job:
    # The config's mesh and attention backend are the target's, not this machine's.
    on_xla = dataclasses.replace(config.model, attention="xla")
    here, adapted = model_setup.open_model(dataclasses.replace(config, mesh=MeshConfig(), model=on_xla))
    summaries.describe_base(adapted.base)
    generated.provide(here, None)
    job = data_setup.plan_job(here, adapted, {}, reads_weights=adapted.base.source.has_weights)
    summaries.describe_parameters(adapted.build(adapted.base.expected_spec, adapted.runtime))
    most = max(len(split.corpus()) for _, split in job.train.values())
    if example is not None and not 0 <= example < most:
        raise UserError(f"--example {example}: the training examples are numbered from 0 to {most - 1}.")
    for name, (_, split) in job.train.items():
        summaries.show_split(name, split.corpus(), adapted.base.tokenizer, example)
    summaries.show_epoch(job.stream)
    return job


@contextlib.contextmanager
def _without_compilation_cache() -> Iterator[None]:
    """A program for an absent chip could not be loaded from it."""
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)


def _show_memory(check: TargetCheck, config: Config) -> Fit:
    target = check.target
    model = check.model(config)
    where = f"in {model.runtime.dtype.name} for {mesh.describe_mesh(model.runtime.mesh)}"
    if check.compiles:
        terminal.say(f"\nCompiling {where}")
    else:
        terminal.say(
            f"\nMemory by arithmetic, {where}. With the `{target.extra}` extra, it is compiled instead."
        )
    summaries.describe_placement(model, config.train)
    fit = check.fit(config)
    if fit.settled != config:
        terminal.say(f"Training would choose {sizing.chosen_keys(config, fit.settled)}.")
    terminal.say(f"{'Fits' if fit.step.fits else 'Does NOT fit'} {target}: {fit.step}.")
    procedure = check.workload.training.procedure
    if fit.step.fits and (reserved := procedure.reserve(fit.settled, model, check.room)):
        terminal.say(f"That counts {in_gib(reserved)} that it holds between steps.")
    if fit.scoring > check.room.capacity:
        fix = "Lower evaluation.max_new_tokens, model.max_length or data.row_length."
        terminal.say(f"Evaluation does NOT fit: {_scoring_needs(fit)}. {fix}")
    elif fit.scoring:
        terminal.say(f"Evaluation fits too: {in_gib(fit.scoring)}, with its cache of keys and values.")
    if not check.compiles and abs(fit.peak / check.room.capacity - 1) < _ERROR_OF_ARITHMETIC:
        terminal.say(f"That is close: the arithmetic can be off by {_ERROR_OF_ARITHMETIC:.0%}.")
    return fit


def _scoring_needs(fit: Fit) -> str:
    needs = f"{in_gib(fit.scoring)} per chip" if math.isfinite(fit.scoring) else "more than a chip has"
    return f"with its cache of keys and values it needs {needs}"


def _suggest(check: TargetCheck, refused: Fit) -> Fit | None:
    for fit in check.leaner_fits(refused):
        change = _changed_flags(refused.config, fit.config)
        if fit.fits:
            terminal.say(f"This fits: {change} ({fit.step})")
            return fit
        if fit.step.fits:
            terminal.say(f"With {change} a step fits, but not evaluation: {_scoring_needs(fit)}.")
        else:
            terminal.say(f"Nor does: {change} ({fit.step})")
    ways = ", or ".join(["a larger target", *_ways_to_shrink(refused.config, check.job)])
    terminal.say(f"No mesh, microbatch count or remat setting was found. Try {ways}.")
    return None


def _ways_to_shrink(config: Config, job: Job) -> list[str]:
    ways = ["a lower model.max_length"]
    if config.adapter.kind == "none":
        ways.append("adapter.kind=lora")
    elif not job.adapted.base.declared_spec.quantization:
        ways.append("model.quantize=nf4")
    return ways


def _show_time(check: TargetCheck, fit: Fit, seconds: Seconds, price: float | None) -> None:
    target = check.target
    terminal.say(
        f"\nOn {target}{'' if fit.fits else ', if it had the memory'}: {_bill(target, seconds, price)}"
    )
    titles = "training", f"{check.workload.evaluations:,} evaluations' losses", "decoding answers"
    for title, (low, high) in zip(titles, seconds, strict=True):
        if high:
            terminal.say(f"  - {title}: {_duration(low, high)}")
    terminal.say(check.clock(fit.config).basis())
    terminal.say("It leaves out downloading, loading, compiling, saving, and scoring answers on the host.")
    if price:
        cost = target.chips * price * _MINUTES_TO_START / 60
        terminal.say(f"Every {_MINUTES_TO_START} minutes of those add ${cost:,.2f}.")


def _cheapest(asked: TargetCheck, config: Config, fit: Fit) -> _Offer | None:
    """By arithmetic. Only the size that was asked for is taken from `fit`, if a compiler has judged that."""
    offers: list[_Offer] = []
    for target in sorted({*asked.target.usual_sizes(), asked.target}, key=lambda each: each.size):
        if offers and (
            target.size > _MOST_TIMES_THE_FEWEST * offers[0].target.size
            or target.chips * _MINUTES_TO_START / 60 >= min(offer.chip_hours for offer in offers)
        ):
            break
        if target != asked.target:
            offers += _offers(TargetCheck(asked.job, asked.workload, target, compiles=False), config)
        elif not asked.compiles:
            offers += _offers(asked, config)
        elif fit.fits:
            offers.append(_Offer(target, fit, asked.seconds(fit)))
    return min(offers, key=lambda offer: offer.chip_hours, default=None)


def _offers(check: TargetCheck, config: Config) -> Iterator[_Offer]:
    """The config, made leaner if need be. With more chips than rows, also one that splits each row."""
    if not check.suits(config):  # Its mesh is for another number of chips.
        config = dataclasses.replace(config, mesh=MeshConfig())
    configs = [config]
    rows = config.train.rows
    if config.mesh == MeshConfig() and check.target.chips > rows:
        split = MeshConfig(fsdp=math.gcd(rows, check.target.chips), context=-1)
        configs.append(dataclasses.replace(config, mesh=split))
    for each in filter(check.suits, configs):
        fit = check.fit(each)
        if not fit.fits:
            fit = next((other for other in check.leaner_fits(fit) if other.fits), fit)
        if fit.fits:
            yield _Offer(check.target, fit, check.seconds(fit))


def _show_cheapest(
    config: Config, job: Job, target: Target, offer: _Offer | None, price: float | None
) -> None:
    if not offer:
        most = target.usual_sizes()[-1]
        ways = ", or ".join(["a chip with more memory", "a smaller model", *_ways_to_shrink(config, job)])
        terminal.say(f"\nBy arithmetic, it fits on no number of these chips, up to {most}. Try {ways}.")
        return
    flags = _changed_flags(config, offer.fit.config)
    change = f", with {flags}" if flags else ""
    bill = _bill(offer.target, offer.seconds, price)
    terminal.say(f"\nThe cheapest that fits is {offer.target}{change}: {bill}")
    terminal.say(f"Sizes are compared as if each took {_MINUTES_TO_START} more minutes to start.")


def _dollars(target: Target, seconds: Seconds, price: float | None) -> tuple[float, float] | None:
    if price is None:
        return None
    low, high = seconds.hours
    return low * target.chips * price, high * target.chips * price


def _bill(target: Target, seconds: Seconds, price: float | None) -> str:
    low, high = seconds.hours
    dollars = _dollars(target, seconds, price)
    cost = f", or ${dollars[0]:,.2f} to ${dollars[1]:,.2f} for {target.chips:,} chip(s)" if dollars else ""
    return f"{_duration(3600 * low, 3600 * high)}{cost}."


def _duration(low: float, high: float) -> str:
    """A range of seconds, in the unit that suits it."""
    name, unit = ("hours", 3600) if high >= 3600 else ("minutes", 60) if high >= 60 else ("seconds", 1)
    return f"{low / unit:,.1f} to {high / unit:,.1f} {name}"


def _changed_flags(config: Config, other: Config) -> str:
    before, after = (loading.flatten(loading.to_json(each)) for each in (config, other))
    return " ".join(f"--config.{name}={value}" for name, value in after.items() if value != before[name])
