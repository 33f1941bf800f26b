"""`plan` with the real TPU compiler. Only `.ci/run` collects this, inside scripts/with_compiler.sh."""

import re
from pathlib import Path

import pytest
from benchmarking.shapes import write_model
from plan_large_runs import compile_case
from test_lowering import KEYS, SMALL

from jaxft import plan


@pytest.fixture(autouse=True)
def without_a_network():
    assert len(Path("/proc/self/net/route").read_text().splitlines()) <= 1, "use scripts/with_compiler.sh"


def test_weights_are_gathered_a_layer_at_a_time(tmp_path):
    memory, stacks, layers = compile_case(tmp_path, "bird", SMALL, "v5e-8", KEYS)
    assert memory.fits and memory.state < memory.peak
    assert layers and not stacks


def test_a_step_that_the_compiler_refuses_exits_1_with_a_change_that_fits(tmp_path, capsys):
    model = write_model(tmp_path, SMALL)
    keys = (
        f"--config.model.name={model}",
        "--config.train.rows_per_step=256",
        "--config.model.remat=none",
        "--config.train.microbatches=1",
    )
    with pytest.raises(SystemExit, match="1"):
        plan.main(["--config", "bird", "--target", "v5e-4", *keys])
    shown = capsys.readouterr().out
    assert float(re.search(r"Does NOT fit v5e-4: ([\d.]+) GiB", shown)[1]) > 15
    assert "This fits: --config.train.microbatches=64" in shown
