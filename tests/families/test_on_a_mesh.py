"""The families whose layers differ from Llama's, on eight devices."""

import json

import hybrids
import numpy as np
import pytest
import runs
import tiny
from trajectory import trajectory

pytestmark = pytest.mark.slow

MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
MODELS = {
    "gemma2": MIXED | {"attn_logit_softcapping": 2.0},
    "gemma3": MIXED,
    "olmo3": MIXED,
    "granitemoehybrid": {"attention_multiplier": 0.2, "residual_multiplier": 0.7},
    **{
        name: hybrids.OPTIONS[name] for name in hybrids.OPTIONS if name not in ("qwen3_5", "qwen3_5_moe_text")
    },
}
ON_EIGHT_DEVICES = """
import json, sys
from trajectory import trajectory
print(json.dumps([trajectory(folder, "lora", fsdp=2, tensor=2, context=2) for folder in sys.argv[1:]]))
"""


def test_losses_and_greedy_answers_are_those_of_one_device(tmp_path):
    folders = [tiny.save_model(tmp_path / name, name, **options) for name, options in MODELS.items()]
    started = runs.start_python(ON_EIGHT_DEVICES, *folders, with_torch=True, JAX_NUM_CPU_DEVICES="8")
    alone, ended = [trajectory(folder, "lora") for folder in folders], runs.finish(started)
    assert ended.returncode == 0, ended.stderr
    for found, expected in zip(json.loads(ended.stdout.splitlines()[-1]), alone, strict=True):
        np.testing.assert_allclose(found["losses"], expected["losses"], atol=1e-4, rtol=0)
        assert found["answers"] == expected["answers"]
