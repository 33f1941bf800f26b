"""The whole training step, lowered for hardware that is not here. That needs no compiler, unlike
compiled_for_tpu.py, which compiles the same step."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from benchmarking.shapes import SHAPES, write_model
from compile_attention import abstract_mesh, count_kernels
from sequences import supervised_procedure

from jaxft.attention.pallas_gpu import gpu_kernel
from jaxft.attention.pallas_tpu import TpuKernel
from jaxft.commands.model_setup import open_model
from jaxft.config import loading
from jaxft.config.keys import MeshConfig
from jaxft.models.spec import Runtime
from jaxft.training import sizing

SMALL = SHAPES["llama-3-8b"] | {
    "hidden_size": 1024,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "intermediate_size": 4096,
    "vocab_size": 4096,
}
KEYS = {"mesh.context": "2", "model.max_length": "1024"}
SWEEPS = ["attention_Output", "attention_QueryGradient", "attention_KeyGradients"]
SPLASH = ["splash_mha_fwd", "splash_mha_dq", "splash_mha_dkv"]


@pytest.mark.parametrize(
    ("target", "platform", "kernel", "names"),
    [("v5e", "tpu", TpuKernel(), SWEEPS + SPLASH), ("h100", "cuda", gpu_kernel(128, "bfloat16", 9), SWEEPS)],
    ids=["tpu", "gpu"],
)
@pytest.mark.parametrize(("adapter", "unrolls"), [("none", False), ("lora", True)])
def test_the_step_lowers_with_the_devices_kernels_in_it(
    tmp_path, target, platform, kernel, names, adapter, unrolls
):
    keys = KEYS | {"adapter.kind": adapter, "model.name": write_model(tmp_path, SMALL)}
    _, config = loading.load_config("bird", keys)
    _, adapted = open_model(dataclasses.replace(config, mesh=MeshConfig()))
    mesh = abstract_mesh(target, {"data": 1, "fsdp": 4, "context": 2, "tensor": 1})
    runtime = Runtime(mesh, jnp.bfloat16, kernel, config.model.remat, unrolls=unrolls)
    model = adapted.build(adapted.base.expected_spec, runtime)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = sizing.trace(config, model, supervised_procedure(config.row_length), None)
        lowered = traced.lower(lowering_platforms=(platform,))
    calls = [line for line in lowered.as_text().splitlines() if count_kernels(line)]
    assert [name for name in names if any(name in call for call in calls)] == names
