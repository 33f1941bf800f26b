"""jaxft's side of the benchmark."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from benchmarking.work import LEARNING_RATE, Work, product_rate, serve, timed
from jaxft import settings, sharding, terminal
from jaxft.batch import Batch
from jaxft.data.corpus import TokenSequence
from jaxft.data.pack import pack, plan_once
from jaxft.data.stream import Stream
from jaxft.decoding.generator import Generator
from jaxft.families import weight_map
from jaxft.hf.peft import peft_arrays
from jaxft.job import Job
from jaxft.models.base import Weights
from jaxft.models.layers import project
from jaxft.training import state, throughput
from jaxft.training.flops import step_flops
from jaxft.training.loss import target_losses
from jaxft.training.optimizer import make_optimizer
from jaxft.training.step import make_step


def open_job(work: Work) -> tuple[Job, Weights, Weights]:
    """With the trainable and the frozen weights. LoRA's B is random, or no loss would depend on it."""
    terminal.quiet_libraries()
    job, generator = Job(settings.resolve({}, work.keys)), np.random.default_rng(0)
    jax.config.update("jax_enable_compilation_cache", False)
    if job.lora is None or not all(module.startswith("layers.") for module in job.lora.modules):
        raise SystemExit("The benchmark compares LoRA on a decoder's layers.")
    loaded = {
        path: generator.normal(0, 0 if work.stop_tokens else 0.003, array.shape).astype(np.float32)
        for path, array in state.abstract_trainable(job.model).items()
        if path.endswith(".lora_b")
    }
    trainable = state.initial_trainable(job.base, job.model, 0, loaded)
    return job, trainable, state.load_frozen(job.base, job.model)


def check(work: Work) -> dict[str, Any]:
    """The result on the sample, and what the peer needs to give the same."""
    job, trainable, frozen = open_job(work)
    assert job.lora
    safetensors.numpy.save_file(peft_arrays(job.base, trainable), work.adapter)
    device, dtype, sample = jax.local_devices()[0], job.runtime.dtype, work.corpus("sample")

    def square(size: int) -> Callable[[int], Any]:
        matrix, multiply = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(project)
        return lambda repeats: jax.block_until_ready([multiply(matrix, matrix) for _ in range(repeats)])

    lora = {
        "r": job.lora.rank,
        "lora_alpha": job.lora.alpha,
        "lora_dropout": job.lora.dropout,
        "target_modules": [weight_map.target_name(job.base.family, each) for each in job.lora.modules],
    }
    weights = frozen | trainable
    return {
        "result": answer(job, work)(weights, sample) if work.stop_tokens else mean_loss(job, weights, sample),
        "product_rate": product_rate(square, device.platform == "cpu"),
        "rated_peak": throughput.peak_flops(device.device_kind, dtype),
        "version": f"jax {jax.__version__}",
        "device": device.device_kind,
        "devices": job.runtime.mesh.size,
        "platform": device.platform,
        "dtype": dtype.name,
        "lora": lora,
    }


def mean_loss(job: Job, weights: Weights, examples: Sequence[TokenSequence]) -> float:
    rows, length = plan_once(examples, job.packing)
    batch, _ = pack(examples, rows, length, len(rows))
    losses = jax.jit(lambda weights, batch: target_losses(job.model, weights, batch))(weights, batch)
    return float(np.average(losses, weights=batch.target_weight))


def answer(job: Job, work: Work) -> Callable[[Weights, Sequence[TokenSequence]], list[list[int]]]:
    limit = job.config.evaluation.max_new_tokens
    generator = Generator(job.model, job.evaluation_packing, limit, work.stop_tokens)
    return lambda weights, prompts: generator(weights, [prompt.ids.tolist() for prompt in prompts])


def generate(work: Work) -> dict[str, Any]:
    job, trainable, frozen = open_job(work)
    compiling: list[float] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration_secs, **_: compiling.append(duration_secs * ("/core/compile/" in event))
    )
    seconds, answers = timed(answer(job, work), frozen | trainable, work.corpus("examples"))
    return {
        "start": sum(compiling),
        "seconds": [seconds - sum(compiling)],
        "answers": answers,
        "memory": throughput.peak_memory(jax.local_devices()),
    }


def train(work: Work) -> dict[str, Any]:
    job, trainable, frozen = open_job(work)
    config, mesh, corpus = job.config, job.runtime.mesh, work.corpus("examples")
    stream, shards = Stream(corpus, job.packing, config.train, config.seed), sharding.shard_count(mesh, "row")
    optimizer = make_optimizer(config.optimizer)
    current = state.initial_state(job.model, optimizer, trainable)

    def arguments(done: int) -> tuple[Any, ...]:
        batch = sharding.place_rows(stream.step_data(done, shards).batch, mesh, None)
        return current, frozen, batch, np.float32(LEARNING_RATE), np.uint32(config.seed), np.uint32(done)

    start, step = timed(lambda: make_step(job.model, optimizer).lower(*arguments(0)).compile())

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
        "flops": [step_flops(job.model, stream.step_data(done, shards).batch) for done in work.numbers],
        "input": sum(timed(arguments, done)[0] for done in work.numbers),
        "unshared_flops": [step_flops(job.model, unshared(examples)) for examples in work.steps],
    }


if __name__ == "__main__":
    serve({"check": check, "time": lambda work: (generate if work.stop_tokens else train)(work)})
