"""Killed or signalled at any moment, the same command ends as an unbroken run does."""

import shutil
import signal

import numpy as np
import pytest
import runs
from runs import LONG

from jaxft.runs import checkpoints

pytestmark = pytest.mark.slow


def test_after_kill_9_at_a_file_operation_the_same_command_ends_as_an_unbroken_run():
    ended = runs.python("import kills; kills.main()", "--kills", 6)
    assert ended.returncode == 0 and "6 of 6 ended" in ended.stdout, ended.stdout + ended.stderr


def test_killed_in_the_middle_of_epoch_2_a_run_goes_on_as_if_unbroken(config, unbroken, tmp_path, capsys):
    seen = np.cumsum([line["train/examples"] for line in runs.log(unbroken) if "train/loss" in line])
    last = int(np.searchsorted(seen, 24)) + 1
    assert seen[last - 3] >= 12 and seen[last - 1] == 24 and seen[last - 2] > 12
    killed = runs.python(runs.KILL, last + 1, "--config", config, *runs.flags(output_dir=tmp_path, **LONG))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    # It may or may not have been committed.
    shutil.rmtree(tmp_path / f"checkpoints/{last}", ignore_errors=True)
    runs.train(config, tmp_path, **LONG)
    assert f"checkpoints/{last - 1}\n" in capsys.readouterr().out
    assert runs.log(tmp_path) == runs.log(unbroken)
    assert runs.contents(tmp_path / "export") == runs.contents(unbroken / "export")


SIGNAL = """
import os, sys
from jaxft.commands import cli
from jaxft import train
from jaxft.training import loop
number, method, step = sys.argv[1:4]
original = getattr(loop.Loop, method)
def signalled(self, *arguments):
    if self.history.step == int(step):
        os.kill(os.getpid(), int(number))
    original(self, *arguments)
setattr(loop.Loop, method, signalled)
cli.run(train.main, sys.argv[4:])
"""


@pytest.mark.parametrize(
    ("number", "during", "saved"),
    [
        (signal.SIGTERM, ("_record", 4), 6),
        (signal.SIGINT, ("_record", 0), 2),
        (signal.SIGTERM, ("_evaluate", 12), 12),
    ],
)
def test_a_signal_saves_the_running_step_and_the_run_goes_on_as_if_unbroken(
    config, unbroken, tmp_path, number, during, saved
):
    keys = LONG | {"checkpoint__every": 0}
    stopped = runs.python(
        SIGNAL, int(number), *during, "--config", config, *runs.flags(output_dir=tmp_path, **keys)
    )
    assert (stopped.returncode, stopped.stderr) == (128 + number, "interrupted\n")
    assert checkpoints.saved_steps(tmp_path / "checkpoints")[-1] == saved
    assert "train/loss" in runs.log(tmp_path)[-1]
    runs.train(config, tmp_path, **keys)
    assert runs.log(tmp_path) == runs.log(unbroken)
    assert runs.results(tmp_path)["echo/loss"] == runs.results(unbroken)["echo/loss"]
    weights = "export/model.safetensors"
    assert (tmp_path / weights).read_bytes() == (unbroken / weights).read_bytes()
