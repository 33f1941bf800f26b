"""jaxft's side of the benchmark."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from benchmarking.work import LEARNING_RATE, Work, product_rate, serve, timed
from jaxft.adapters.adapted import AdaptedModel
from jaxft.commands.data_setup import evaluation_packing, training_packing
from jaxft.commands.model_setup import open_model
from jaxft.config import loading
from jaxft.config.keys import Config
from jaxft.data.batch import Batch
from jaxft.data.corpus import TokenSequence
from jaxft.data.pack import pack, plan_once
from jaxft.data.stream import Stream
from jaxft.decoding.generator import Generator
from jaxft.devices import sharding
from jaxft.models.base import Weights
from jaxft.models.layers import project
from jaxft.models.losses import target_losses
from jaxft.system import terminal
from jaxft.training import state, throughput
from jaxft.training.optimizer import make_optimizer
from jaxft.training.step import make_step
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


def check(work: Work) -> dict[str, Any]:
    """The result on the sample, and what the peer needs to give the same."""
    config, adapted, trainable, frozen = open_work(work)
    (exported,) = adapted.adapter.to_peft(adapted.model, trainable, "float32").values()
    safetensors.numpy.save_file(exported.arrays, work.adapter)
    device, dtype, sample = jax.local_devices()[0], adapted.runtime.dtype, work.corpus("sample")

    def square(size: int) -> Callable[[int], Any]:
        matrix, multiply = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(project)
        return lambda repeats: jax.block_until_ready([multiply(matrix, matrix) for _ in range(repeats)])

    lora = {name: exported.config[name] for name in ("r", "lora_alpha", "lora_dropout", "target_modules")}
    weights = frozen | trainable
    return {
        "result": answer(config, adapted, work)(weights, sample)
        if work.stop_tokens
        else mean_loss(config, adapted, weights, sample),
        "product_rate": product_rate(square, device.platform == "cpu"),
        "rated_peak": throughput.peak_flops(device.device_kind, dtype),
        "version": f"jax {jax.__version__}",
        "device": device.device_kind,
        "devices": adapted.runtime.mesh.size,
        "platform": device.platform,
        "dtype": dtype.name,
        "lora": lora,
    }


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
    generator = Generator(adapted.model, evaluation_packing(config, adapted), limit, work.stop_tokens)
    return lambda weights, prompts: generator(weights, [prompt.ids.tolist() for prompt in prompts])


def generate(work: Work) -> dict[str, Any]:
    config, adapted, trainable, frozen = open_work(work)
    compiling: list[float] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration_secs, **_: compiling.append(duration_secs * ("/core/compile/" in event))
    )
    seconds, answers = timed(answer(config, adapted, work), frozen | trainable, work.corpus("examples"))
    return {
        "start": sum(compiling),
        "seconds": [seconds - sum(compiling)],
        "answers": answers,
        "memory": throughput.peak_memory(jax.local_devices()),
    }


def train(work: Work) -> dict[str, Any]:
    config, adapted, trainable, frozen = open_work(work)
    mesh, corpus = adapted.runtime.mesh, work.corpus("examples")
    stream, shards = (
        Stream(corpus, training_packing(config, adapted), config.train, config.seed),
        sharding.shard_count(mesh, "row"),
    )
    optimizer = make_optimizer(config.optimizer)
    current = state.initial_state(adapted.model, optimizer, trainable)

    def arguments(done: int) -> tuple[Any, ...]:
        batch = sharding.place_rows(stream.step_data(done, shards).batch, mesh, None)
        return current, frozen, batch, np.float32(LEARNING_RATE), np.uint32(config.seed), np.uint32(done)

    start, step = timed(lambda: make_step(adapted.model, optimizer).lower(*arguments(0)).compile())

    def take(done: int) -> None:
        nonlocal current
        current, metrics = step(*arguments(done))
        if not metrics.applied:
            raise SystemExit("jaxft's loss or gradient is not finite.")

    if sharding.platform(mesh) != "cpu":  # There a program's first run is no slower than the next.
        take(0)
    seconds = [timed(take, done)[0] for done in work.numbers]
    memory = throughput.peak_memory(jax.local_devices())

    def unshared(examples: list[int]) -> Batch:
        batch, _ = pack(corpus, [[[index]] for index in examples], config.model.max_length, len(examples))
        return batch

    return {
        "start": start,
        "seconds": seconds,
        "memory": memory,
        "flops": [step_flops(adapted.model, stream.step_data(done, shards).batch) for done in work.numbers],
        "input": sum(timed(arguments, done)[0] for done in work.numbers),
        "unshared_flops": [step_flops(adapted.model, unshared(examples)) for examples in work.steps],
    }


if __name__ == "__main__":
    serve({"check": check, "time": lambda work: (generate if work.stop_tokens else train)(work)})
