"""The arithmetic against the compilers' figures in docs/results.md. Only shapes are involved."""

import dataclasses
import re
import types
from pathlib import Path

import pytest
from benchmarking.prefixes import over_prefixes
from benchmarking.shapes import SHAPES, write_model
from sequences import supervised_procedure

from jaxft.commands.model_setup import make_runtime, open_model
from jaxft.config import loading
from jaxft.config.keys import MeshConfig
from jaxft.devices.memory import Room
from jaxft.devices.targets import Target
from jaxft.planning.memory import Footprint
from jaxft.training import sizing

NF4 = {"model.quantize": "nf4"}
ONE_ROW = {"train.rows_per_step": 1}
FULL = {"model.remat": "full", "train.microbatches": 1}
# In the table's order. What is not set here is chosen, and must come out as the compiler had it chosen.
CASES = [
    ("qwen2.5-7b", {}),
    ("qwen2.5-7b", {"model.unroll": "always", "model.remat": "dots", "train.microbatches": 4}),
    ("qwen3.5-9b", {}),
    ("qwen2.5-7b", NF4),
    ("qwen2.5-32b", NF4),
    ("qwen2.5-7b", NF4 | {"prefixes": 69}),
    ("qwen2.5-7b", {"prefixes": 69, "train.microbatches": 8}),
    ("qwen3-30b-a3b", ONE_ROW | {"adapter.expert_rank": 4, "model.remat": "full"}),
    ("qwen3-30b-a3b", ONE_ROW | NF4),
    ("qwen2.5-7b", FULL),
    ("llama-3-8b", FULL | {"adapter.kind": "none"}),
    ("llama-3-8b", FULL | ONE_ROW | {"model.max_length": 131072, "mesh.context": 8}),
    ("llama-3-70b", FULL | {"model.max_length": 4096, "train.rows_per_step": 16, "mesh.context": 4}),
]
ROWS = re.findall(
    r"(?m)^\|.*\| `([\w-]+)` \| (.*?) \| ([\d.]+) of [\d.]+ \| ([\d.]+) \|$",
    (Path(__file__).parents[2] / "docs/results.md").read_text().partition("\n## Memory")[2],
)


def estimate(folder, shape, target, keys):
    keys = keys | {"model.name": str(write_model(folder, SHAPES[shape]))}
    prefixes = keys.pop("prefixes", 0)
    _, config = loading.load_config("bird:full", keys)
    on_xla = dataclasses.replace(config.model, attention="xla")
    _, adapted = open_model(dataclasses.replace(config, mesh=MeshConfig(), model=on_xla))
    target = Target.named(target)
    runtime = make_runtime(config, adapted.base, target.absent_devices)
    model = adapted.build(adapted.base.expected_spec, runtime)
    procedure = over_prefixes(prefixes) if prefixes else supervised_procedure(config.row_length)
    settled, memory = sizing.fastest(
        config, model, procedure, Room(target.capacity), Footprint(config, model).measure
    )
    choice = f"`{settled.model.remat}`, {settled.train.microbatches}"
    return types.SimpleNamespace(choice=choice, gib=memory.peak / 2**30)


def test_every_figure_in_the_manual_has_a_case():
    assert len(ROWS) == len(CASES)


@pytest.mark.parametrize("number", range(len(CASES)))
def test_the_estimate_is_within_15_percent_of_the_compiled_figure(tmp_path, number):
    target, choice, compiled, printed = ROWS[number]
    shape, keys = CASES[number]
    found = estimate(tmp_path, shape, target, keys)
    assert abs(found.gib / float(compiled) - 1) <= 0.15, found
    assert found.gib == pytest.approx(float(printed), abs=0.06), "Update the table in docs/results.md."
    assert choice in (found.choice, "not recorded")
