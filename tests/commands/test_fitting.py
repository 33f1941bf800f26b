"""Choosing microbatches and remat. A CPU stands in for an accelerator by its name and free memory."""

import re

import pytest
import runs
import tiny

from jaxft.commands import fitting
from jaxft.config import default_config, loading
from jaxft.devices.memory import Room

STEP = fitting.OrdinaryStep(1024)
KEYS = {
    "data__row_length": 1024,
    "train__rows_per_step": 4,
    "train__steps": 2,
    "adapter__targets": "all-linear",
}


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(fitting.sharding, "platform", lambda mesh: "gpu")


def choices(job):
    return [
        (each.model.remat, each.train.microbatches)
        for each in fitting.candidates(job.config, job.model, STEP)
    ]


def test_a_cpu_takes_the_least_memory_that_keeps_it_busy(llama):
    assert choices(tiny.make_job(llama, **KEYS)) == [("full", 4)]
    assert choices(tiny.make_job(llama, data__row_length=256)) == [("full", 2)]


def test_what_the_user_set_is_kept(llama, accelerator):
    assert choices(tiny.make_job(llama, model__remat="none", **KEYS)) == [("none", n) for n in (1, 2, 4)]
    assert choices(tiny.make_job(llama, train__microbatches=3, **KEYS)) == [("dots", 3), ("full", 3)]


def test_a_config_file_reads_the_released_defaults_and_setting_them_counts(llama):
    config = default_config()
    config.model.name = str(llama)
    unset = loading.load_config(config, {})[1]
    assert (unset.model.remat, unset.train.microbatches) == ("auto", None)
    config.model.remat = "full"
    config.train.microbatches *= 1
    given = loading.load_config(config, {})[1]
    assert (given.model.remat, given.train.microbatches) == ("full", 1)


@pytest.mark.slow
def test_the_first_choice_that_fits_is_taken_and_none_is_passed_over_unseen(tmp_path, accelerator):
    job = tiny.make_job(tiny.save_model(tmp_path, num_hidden_layers=12, intermediate_size=256), **KEYS)
    options = list(fitting.candidates(job.config, job.model, STEP))
    peaks = [fitting.measure(each, job.model, STEP, Room(2**40)).peak for each in options]
    for option, peak in zip(options, peaks, strict=True):
        assert fitting._kept_for_backward(option, job.model) < peak
    for capacity in (2**40, int(peaks[2] / 0.89), 1000):
        expected = next(
            (each for each, peak in zip(options, peaks, strict=True) if peak <= 0.9 * capacity), options[-1]
        )
        assert fitting.fastest(job.config, job.model, STEP, Room(capacity))[0] == expected


@pytest.mark.slow
def test_a_run_says_what_it_chose_and_has_the_same_losses(config, tmp_path, accelerator, monkeypatch, capsys):
    keys, logs, chosen = KEYS | {"tasks__echo__count": 400}, [], []
    for free in (2**40, 10**6):
        monkeypatch.setattr(fitting, "free_bytes", lambda device, free=free: free)
        run = runs.train(config, tmp_path / str(free), **keys)
        logs.append([line["train/loss"] for line in runs.log(run) if "train/loss" in line])
        chosen.append(
            re.search(
                r"Chose model.remat=(\w+) and train.microbatches=(\d)", capsys.readouterr().out
            ).groups()
        )
    assert chosen == [("dots", "1"), ("full", "4")]
    assert len(logs[0]) == 2 and logs[0] == pytest.approx(logs[1], abs=1e-5)
