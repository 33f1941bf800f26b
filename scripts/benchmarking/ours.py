"""jaxft's side of the benchmark."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
import safetensors.numpy

from benchmarking.work import LEARNING_RATE, Report, Work, product_rate, serve, timed
from jaxft.adapters.adapted import AdaptedModel
from jaxft.commands.model_setup import open_model
from jaxft.config import loading
from jaxft.config.keys import Config
from jaxft.data.batch import Batch
from jaxft.data.constant import ConstantStream
from jaxft.data.corpus import TokenSequence
from jaxft.data.marker import Marked
from jaxft.data.pack import pack, plan_once
from jaxft.data.stream import Span, StepData, Stream
from jaxft.decoding.generator import Generator
from jaxft.devices import sharding
from jaxft.models.base import Weights
from jaxft.models.decoder import Decoder
from jaxft.models.kv_cache import CacheReads
from jaxft.models.layers import project
from jaxft.models.losses import target_losses
from jaxft.system import terminal
from jaxft.training import sizing, state, throughput
from jaxft.training.constant_prefixes import ConstantProcedure, ConstantStep
from jaxft.training.objectives.supervised import SupervisedProcedure
from jaxft.training.optimizer import make_optimizer
from jaxft.training.settings import evaluation_packing, training_packing
from jaxft.training.store import Store
from jaxft.training.throughput import step_flops


def open_work(work: Work) -> tuple[Config, AdaptedModel, Weights, Weights]:
    """With the trainable and the frozen weights. LoRA's B is random, or no loss would depend on it."""
    terminal.quiet_libraries()
    (config, adapted), generator = open_model(loading.resolve({}, work.keys)), np.random.default_rng(0)
    jax.config.update("jax_enable_compilation_cache", False)
    if config.adapter.kind != "lora" or not all(
        name.startswith("layers.") for name in adapted.adapter.modules
    ):
        raise SystemExit("The benchmark compares LoRA on a decoder's layers.")
    trainable = adapted.initial_trainable(0)
    for path, array in trainable.items():
        if path.endswith(".lora_b"):
            values = generator.normal(0, 0 if work.stop_tokens else 0.003, array.shape).astype(np.float32)
            trainable[path] = sharding.place(values, array.sharding)
    return config, adapted, trainable, adapted.load_frozen()


def check(work: Work) -> Iterator[Report]:
    """The result on the sample, and what the peer needs to give the same."""
    config, adapted, trainable, frozen = open_work(work)
    (exported,) = adapted.adapter.to_peft(adapted.model, trainable, "float32").values()
    safetensors.numpy.save_file(exported.arrays, work.adapter)
    device, dtype, sample = jax.local_devices()[0], adapted.runtime.dtype, work.corpus("sample")

    def square(size: int) -> Callable[[int], Any]:
        matrix, multiply = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(project)
        return lambda repeats: jax.block_until_ready([multiply(matrix, matrix) for _ in range(repeats)])

    names = "r", "lora_alpha", "lora_dropout", "target_modules", "alora_invocation_tokens"
    lora = {name: exported.config[name] for name in names if name in exported.config}
    weights = frozen | trainable
    yield {
        "result": answer(config, adapted, work)(weights, sample)
        if work.stop_tokens
        else mean_loss(
            config, adapted, weights, marked(work, "sample") if adapted.adapter.marker else sample
        ),
        "product_rate": product_rate(square, device.platform == "cpu"),
        "rated_peak": throughput.peak_flops(device.device_kind, dtype),
        "version": f"jax {jax.__version__}",
        "device": device.device_kind,
        "devices": adapted.runtime.mesh.size,
        "platform": device.platform,
        "dtype": dtype.name,
        "lora": lora,
    }


def marked(work: Work, name: str) -> Marked:
    return Marked([Path(work.folder, name)])


def mean_loss(
    config: Config, adapted: AdaptedModel, weights: Weights, examples: Sequence[TokenSequence]
) -> float:
    rows, length = plan_once(examples, training_packing(config, adapted))
    batch, _ = pack(examples, rows, length, len(rows))
    losses = jax.jit(lambda weights, batch: target_losses(adapted.model, weights, batch))(weights, batch)
    return float(np.average(losses, weights=batch.target_weight))


def answer(
    config: Config, adapted: AdaptedModel, work: Work
) -> Callable[[Weights, Sequence[TokenSequence]], list[list[int]]]:
    limit = config.evaluation.max_new_tokens
    packing = dataclasses.replace(evaluation_packing(config, adapted), row_length=config.model.max_length)
    generator = Generator(adapted.model, packing, limit, work.stop_tokens)
    return lambda weights, prompts: generator(weights, [prompt.ids.tolist() for prompt in prompts])


def generate(work: Work) -> Iterator[Report]:
    config, adapted, trainable, frozen = open_work(work)
    compiling: list[float] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration_secs, **_: compiling.append(duration_secs * ("backend_compile" in event))
    )
    generator = answer(config, adapted, work)
    while True:
        compiling.clear()
        seconds, answers = timed(generator, frozen | trainable, work.corpus("examples"))
        yield {
            "start": sum(compiling),
            "seconds": [seconds - sum(compiling)],
            "answers": answers,
            "memory": throughput.peak_memory(jax.local_devices()),
        }


def time_prefixes(store: Store, constant: ConstantStream, weights: Weights, steps: list[StepData]) -> float:
    """Computes those of these steps, and from that gives the seconds that all of the epoch's take."""
    wanted = list({span.prefix for data in steps for row in data.spans for span in row})

    def compute(prefixes: list[int]) -> None:
        keys = sum(len(constant.prefixes[prefix]) for prefix in prefixes)
        store.fetch(weights, [[Span(prefix, 0, 0) for prefix in prefixes]], CacheReads.empty(1, keys))
        jax.block_until_ready(store.pool)

    compute([len(constant.prefixes) - 1])
    seconds, _ = timed(compute, wanted)
    return seconds * constant.stored_tokens() / sum(len(constant.prefixes[prefix]) for prefix in wanted)


def train(work: Work) -> Iterator[Report]:
    config, adapted, trainable, frozen = open_work(work)
    model, corpus, optimizer = adapted.model, work.corpus("examples"), make_optimizer(config.optimizer)
    mesh, room = model.runtime.mesh, sizing.room_here(model)
    stream, shards = (
        Stream(corpus, training_packing(config, adapted), config.train, config.seed),
        sharding.shard_count(mesh, "row"),
    )
    constant = ConstantStream(stream, marked(work, "examples")) if adapted.adapter.marker else None
    procedure = ConstantProcedure(constant) if constant else SupervisedProcedure(stream)
    start, (config, fitted) = timed(sizing.fastest, config, model, procedure, room)
    current = state.initial_state(model, optimizer, trainable)
    step = sizing.step_of(config, model, procedure, fitted.program)
    take_step = None if constant else procedure.start(config, step, room, {}).step

    def data(done: int) -> StepData:
        return (
            constant.step_data(done, config.train, shards)
            if constant
            else stream.step_data(done, shards, train=config.train)
        )

    def placed(done: int) -> Any:
        return data(done) if constant else sharding.place_rows(data(done).batch, mesh, None)

    def take(done: int, inputs: Any = None) -> None:
        nonlocal current
        assert take_step
        current, metrics = take_step(current, frozen, inputs or data(done), np.float32(LEARNING_RATE), done)
        if not metrics.applied:
            raise SystemExit("jaxft's loss or gradient is not finite.")

    prefixes = 0.0
    if constant:
        constant.prefixes.append(constant.prefixes[0][:1])  # `time_prefixes` compiles on the last.
        needed = constant.stored_tokens([row for done in work.numbers for row in constant.rows(done)])
        size, _ = ConstantProcedure(constant).pool_size(config, model, room)
        store = Store(cast(Decoder, model), constant.prefixes, size, 0)
        if needed > size:
            raise SystemExit("The timed steps' prefixes must fit train.prefix_memory.")
        take_step = ConstantStep(step, store, constant, config.seed)
        prefixes = time_prefixes(store, constant, frozen | current.trainable, [*map(data, work.numbers)])
        take(0, dataclasses.replace(data(0), spans=()))  # With no rows, to compile the update.
    take(work.numbers[0])  # A program's first run is slower than the next.

    def unshared(examples: list[int]) -> Batch:
        batch, _ = pack(corpus, [[[index]] for index in examples], config.model.max_length, len(examples))
        return batch

    facts = {
        "start": start,
        "prefixes": prefixes,
        "flops": [step_flops(model, data(done).batch) for done in work.numbers],
        "input": sum(timed(placed, done)[0] for done in work.numbers),
        "unshared_flops": [step_flops(adapted.model, unshared(examples)) for examples in work.steps],
    }
    while True:
        seconds = [timed(take, done)[0] for done in work.numbers]
        yield facts | {"seconds": seconds, "memory": throughput.peak_memory(jax.local_devices())}


if __name__ == "__main__":
    serve({"check": check, "time": lambda work: (generate if work.stop_tokens else train)(work)})
