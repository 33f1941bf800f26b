"""Experts through `ragged_dot`, as a TPU runs them. test_experts.py has uneven picks."""

import functools

import hybrids
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
import tiny
from compile_attention import abstract_mesh
from sequences import random_ids, sequence, supervised_procedure

from jaxft.attention.dispatch import xla_kernel
from jaxft.data.pack import pack
from jaxft.devices import grouped
from jaxft.models.spec import Runtime
from jaxft.training import sizing
from jaxft.training.gradients import mean_loss_and_gradients

SEQUENCES = [sequence(random_ids(count, count), 3) for count in (30, 17)]


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return hybrids.save(tmp_path_factory.mktemp("gpt_oss"), "gpt_oss", num_hidden_layers=1)


@pytest.mark.slow
def test_the_loss_and_all_gradients_are_those_of_transformers(gpt_oss, monkeypatch):
    monkeypatch.setattr(grouped, "RAGGED_PLATFORMS", {"cpu"})
    job, reference = tiny.make_job(gpt_oss, adapter__kind="none"), tiny.load_torch(gpt_oss)
    batch = tiny.microbatches(pack(SEQUENCES, [[[0]], [[1]]], 32, 2)[0])
    arguments = *tiny.load_weights(job), batch, jax.random.key(0)
    traced = jax.jit(functools.partial(mean_loss_and_gradients, job.model)).trace(*arguments)
    assert "ragged_dot" in str(traced.jaxpr)
    loss, gradients = traced.lower().compile()(*arguments)
    expected = tiny.torch_loss(reference, SEQUENCES)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
    tiny.assert_gradients_match(gradients, job.base.names, reference)


ON_A_MESH = """
import functools, sys, jax, numpy as np
from jaxft.commands.model_setup import open_model
from jaxft.config import loading
from jaxft.devices import grouped
from jaxft.models.routing import routed

keys = {"model.name": sys.argv[1], "model.quantize": "nf4", "adapter.targets": "all-linear"}
keys |= {"model.attention": "xla", "mesh.fsdp": 2, "mesh.tensor": 2}
adapted, generator = open_model(loading.resolve(keys))[1], np.random.default_rng(0)
model, frozen = adapted.model, adapted.load_frozen()
trainable = {path: generator.normal(0, 0.1, like.shape) for path, like in model.abstract_trainable().items()}
inputs, weights = generator.normal(size=(2, 20, 32)), generator.random((2, 20, 3))
picked = generator.random((2, 20, 6)).argsort(-1)[..., :3]
picked[1, 15:] = -1

def loss(trainable, inputs, weights):
    experts = jax.tree.map(lambda array: array[0], model.bind(trainable | frozen).layers.mixture.experts)
    return jax.numpy.sin(routed(experts, inputs, picked, weights, model.runtime.mesh)).sum()

found = []
for grouped.RAGGED_PLATFORMS in (set(), {"cpu"}):
    traced = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).trace(trainable, inputs, weights)
    assert ("ragged_dot" in str(traced.jaxpr)) == bool(grouped.RAGGED_PLATFORMS)
    found.append(traced.lower().compile()(trainable, inputs, weights))
assert all(np.abs(each).max() > 0.1 for path, each in found[0][1][0].items() if ".experts." in path)
jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0), *found)
"""


@pytest.mark.slow
def test_lora_on_experts_in_nf4_on_a_mesh_is_as_in_the_loop(tmp_path):
    base = hybrids.save(tmp_path, "qwen3_moe", num_hidden_layers=1)
    ended = runs.python(ON_A_MESH, base, JAX_NUM_CPU_DEVICES="4")
    assert ended.returncode == 0, ended.stderr


def test_what_a_kernel_leaves_in_the_rows_of_no_group_goes_nowhere(monkeypatch):
    original = jax.lax.ragged_dot

    @jax.custom_vjp
    def with_spoiled_gradient(rows):
        return rows

    with_spoiled_gradient.defvjp(lambda rows: (rows, None), lambda _, rows: (rows.at[3:].set(jnp.nan),))

    def careless(rows, *others, **options):
        return original(with_spoiled_gradient(rows), *others, **options).at[3:].set(jnp.nan)

    monkeypatch.setattr(jax.lax, "ragged_dot", careless)
    groups = grouped.Groups(jnp.array([1, 2]), jnp.array([0, 1, 1, 2, 2]))

    @jax.jit
    def product_and_gradient(rows):
        product, pull_back = jax.vjp(lambda rows: groups.multiply(rows, jnp.ones((2, 4, 4))), rows)
        return product, *pull_back(rows)

    for each in product_and_gradient(jnp.ones((5, 4))):
        np.testing.assert_array_equal(each, [[4] * 4] * 3 + [[0] * 4] * 2)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "platform"), [("v5e", "tpu"), ("h100", "cuda")])
def test_the_step_lowers_with_ragged_dot_for_a_tpu_and_with_the_loop_for_a_gpu(gpt_oss, target, platform):
    job = tiny.make_job(gpt_oss, model__quantize="nf4", train__rows_per_step=2, adapter__targets="all-linear")
    mesh = abstract_mesh(target, {"data": 1, "fsdp": 2, "context": 1, "tensor": 2})
    model = job.adapted.build(job.base.spec, Runtime(mesh, jnp.bfloat16, xla_kernel("cpu")))
    with jax.sharding.use_abstract_mesh(mesh):
        traced = sizing.trace(job.config, model, supervised_procedure(job.config.row_length), None)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("chlo.ragged_dot" in text) == (platform == "tpu")
