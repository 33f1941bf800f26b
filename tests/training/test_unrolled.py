"""Layers that are compiled one by one, against the loop that the other tests compare with transformers."""

import functools

import hybrids
import jax
import numpy as np
import pytest
import tiny
import tiny_t5
from sequences import random_ids, sequence, supervised_procedure

from jaxft.data.pack import pack
from jaxft.devices.memory import Room
from jaxft.models.base import ByLayer
from jaxft.training import sizing, state
from jaxft.training.optimizer import make_optimizer

KEYS = {"adapter__targets": "all-linear", "adapter__dropout": 0.2, "optimizer__name": "sgd"}


def one_step(folder, unroll):
    job = tiny.make_job(folder, model__unroll=unroll, **KEYS)
    trainable, frozen = tiny.load_weights(job)
    assert any(map(ByLayer.stands_at, frozen.values())) == (unroll == "always")
    optimizer = make_optimizer(job.config.optimizer)
    sequences = [sequence([*random_ids(20), *random_ids(9, seed)], 22) for seed in (1, 2)]
    batch = tiny.microbatches(pack(sequences, [[[0, 1]]], 48, 1)[0])
    current = state.initial_state(job.model, optimizer, trainable)
    current, metrics = tiny.make_step(job.model, optimizer)(current, frozen, batch, 0.5, 0, 0)
    return metrics.loss, metrics.gradient_norm, current.trainable


@pytest.mark.mostly_slow
@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3_5_moe_text"])
def test_a_step_is_the_same_unrolled(llama, tmp_path, family):
    folder = llama if family == "llama" else hybrids.save(tmp_path, family)
    close = functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-5)
    jax.tree.map(close, one_step(folder, "always"), one_step(folder, "never"))


@pytest.mark.slow
def test_unrolled_layers_are_really_computed_again(tmp_path):
    """A CPU's compiler would by itself give all three settings the memory of `none`."""
    folder = tiny.save_model(tmp_path, num_hidden_layers=6, intermediate_size=512)
    keys = {"model__unroll": "always", "train__rows_per_step": 1, "train__microbatches": 1}
    peaks = {}
    for remat in ("full", "dots", "none"):
        job = tiny.make_job(folder, model__remat=remat, **keys)
        peaks[remat] = sizing.measure(job.config, job.model, supervised_procedure(1024), Room(2**40)).peak
    assert peaks["full"] < 0.6 * peaks["dots"]
    assert peaks["dots"] < 0.8 * peaks["none"]


def test_4_bit_models_and_t5_stay_in_the_loop(llama, tmp_path):
    assert tiny.make_job(llama, model__unroll="always").model.runtime.unrolls
    assert not tiny.make_job(llama, model__unroll="always", model__quantize="nf4").model.runtime.unrolls
    assert not tiny.make_job(tiny_t5.save_model(tmp_path), model__unroll="always").model.runtime.unrolls
