"""Killed or signalled at any moment, the same command ends as an unbroken run does."""

import json
import shutil
import signal

import numpy as np
import pytest
import runs
from runs import LONG

from jaxft.runs import checkpoints

pytestmark = pytest.mark.slow

PHASES = ("step", "save", "clean-up", "evaluation", "export")
# A moment is an operation on the run's files, in any thread, or a step that is under way on the device.
KILL_AT_A_MOMENT = """
import collections, json, os, signal, sys, threading
from jaxft import train
from jaxft.commands import train as trainer
from jaxft.runs import checkpoints
from jaxft.training import loop
folder, phase, number = sys.argv[1:4]
counts, phases = collections.Counter(), collections.defaultdict(lambda: [None])

def current():  # By thread, or a save in the background would count towards whatever it overlaps.
    return phases[threading.get_ident()]

def moment(kind):
    if (kind, counts[kind]) == (phase, int(number)):
        os.kill(os.getpid(), signal.SIGKILL)
    counts[kind] += 1

def mark(owner, name, kind):
    original = getattr(owner, name)
    def marked(*arguments):
        current().append(kind)
        if kind == "step":
            moment(kind)
        result = original(*arguments)
        current().pop()
        return result
    setattr(owner, name, marked)

def on_event(event, arguments):
    if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
        path = str(arguments[0])
        if path.startswith(f"{folder}/checkpoints/") and current()[-1] is None:
            moment("save")
        elif current()[-1] and (path.startswith(folder) or event in ("os.remove", "os.rmdir")):
            moment(current()[-1])

mark(loop.Loop, "_record", "step"), mark(checkpoints, "remove", "clean-up")
mark(loop.Loop, "_evaluate", "evaluation"), mark(loop.CheckpointWriter, "add_scores", "evaluation")
mark(trainer, "_finish", "export")
sys.addaudithook(on_event)
train.main(sys.argv[4:])
print(json.dumps(counts))
"""


def killed(config, folder, phase, number):
    flags = runs.flags(output_dir=folder, **LONG)
    return runs.python(KILL_AT_A_MOMENT, folder, phase, number, "--config", config, *flags)


@pytest.fixture(scope="module")
def moments(config, tmp_path_factory):
    """How many each phase has."""
    counted = killed(config, tmp_path_factory.mktemp("counted"), "none", 0)
    assert counted.returncode == 0, counted.stderr
    return json.loads(counted.stdout.splitlines()[-1])


def pytest_generate_tests(metafunc):
    if "kill" in metafunc.fixturenames:
        metafunc.parametrize("kill", range(metafunc.config.getoption("--kills")))


def test_after_kill_9_the_same_command_ends_as_an_unbroken_run(config, unbroken, moments, tmp_path, kill):
    phase = PHASES[kill % len(PHASES)]
    number = np.random.default_rng(kill).integers(moments[phase])
    ended = killed(config, tmp_path, phase, number)
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    left = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("checkpoints/*"))
    print(f"killed in the {phase} at moment {number} of {moments[phase]}, leaving {left}")
    runs.train(config, tmp_path, **LONG)
    assert runs.log(tmp_path) == runs.log(unbroken)
    assert runs.results(tmp_path)["step"] == runs.results(unbroken)["step"]
    for name in ("export", "adapter", "predictions"):
        assert runs.contents(tmp_path / name) == runs.contents(unbroken / name)
    sums = [
        {path.name: (path / "checksums/metadata").read_text() for path in folder.glob("checkpoints/*")}
        for folder in (tmp_path, unbroken)
    ]
    assert sums[0] == sums[1] != {}
    assert not [*tmp_path.rglob("*.partial"), *tmp_path.rglob("*orbax-checkpoint-tmp*")]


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
