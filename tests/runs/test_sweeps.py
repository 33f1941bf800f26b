"""A run never passes for one with other settings."""

import shutil
from pathlib import Path

import pytest
import runs
from runs import LONG

from jaxft import api
from jaxft.commands.train import choose_folder
from jaxft.config import loading
from jaxft.errors import UserError

OTHERS = [
    {"optimizer.learning_rate": 0.003},
    {"optimizer.schedule": "linear"},
    {"optimizer.weight_decay": 0.1},
    {"model.dtype": "bfloat16"},
    {"train.steps": 11},
]
KEYS = {name.replace("__", "."): value for name, value in LONG.items()}


@pytest.fixture
def first(config, unbroken, tmp_path, monkeypatch):
    """A finished run in the config's default folder."""
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(unbroken, folder_for(config)))


def folder_for(config, keys=None):
    return choose_folder(*loading.load_config(config, KEYS | (keys or {}))).path


@pytest.mark.parametrize("change", [*OTHERS, {"train.steps": None}])
def test_with_output_dir_a_finished_run_refuses_other_settings(config, copy, change):
    before = runs.contents(copy)
    with pytest.raises(UserError, match=f"ended at step 12 with other settings.*{min(change).split('.')[1]}"):
        api.train(config, KEYS | {"output_dir": copy} | change)
    assert runs.contents(copy) == before


def test_without_output_dir_other_settings_get_a_folder_each(config, first):
    assert len({first, *(folder_for(config, change) for change in OTHERS)}) == len(OTHERS) + 1
    for same in (
        {},
        {"train.steps": 13},
        {"train.microbatches": 2},
        {"train.log_every": 3},
        {"mesh.data": -1},
    ):
        assert folder_for(config, same) == first


@pytest.mark.slow
def test_each_run_of_a_sweep_trains_and_is_found_again_and_extended(config, first, capsys):
    before, keys = runs.contents(first), KEYS | {"optimizer.learning_rate": 0.003, "train.steps": 2}
    second = api.train(config, keys)
    assert second.folder != first and second.scores["steps"] == 2
    assert api.train(config, keys) == second and "nothing changed" in capsys.readouterr().out
    longer = api.train(config, keys | {"train.steps": 3})
    assert (longer.folder, longer.scores["steps"]) == (second.folder, 3)
    assert api.train(config, keys | {"train.steps": 1}).folder not in (first, second.folder)
    in_epochs = api.train(config, KEYS | {"train.steps": None})
    assert in_epochs.folder != first and in_epochs.scores["steps"] < 12
    assert api.train(config, KEYS | {"train.steps": None}) == in_epochs
    with pytest.raises(UserError, match="could mean any of"):
        folder_for(config, {"optimizer.learning_rate": 0.1, "checkpoint.resume_from": 11})
    assert runs.contents(first) == before


def test_an_unfinished_run_is_not_taken_over_by_the_next_of_a_sweep(config, unbroken, first):
    shutil.rmtree(first / "checkpoints/12")
    (first / "results.json").unlink()
    lower = {"optimizer.learning_rate": 0.003}
    assert folder_for(config, lower) != first
    for same in (lower | {"checkpoint.resume_from": 11}, {"model.dtype": "bfloat16"}):
        assert folder_for(config, same) == first
    assert api.train(config, KEYS).folder == first and runs.log(first) == runs.log(unbroken)
    api.train(config, KEYS | lower | {"output_dir": first, "train.steps": 13})
    assert runs.results(first)["steps"] == 13
