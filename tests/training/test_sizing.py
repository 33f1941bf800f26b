"""Choosing microbatches and remat. A CPU stands in for an accelerator by its name and free memory."""

import re

import pytest
import runs
import tiny
from sequences import supervised_procedure

from jaxft.devices.memory import Room
from jaxft.training import sizing

PROCEDURE = supervised_procedure(1024)
KEYS = {
    "data__row_length": 1024,
    "train__rows_per_step": 4,
    "train__steps": 2,
    "adapter__targets": "all-linear",
}


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(sizing.sharding, "platform", lambda mesh: "gpu")


def choices(job):
    return [
        (each.model.remat, each.train.microbatches)
        for each in sizing.candidates(job.config, job.model, supervised_procedure(job.config.row_length))
    ]


def test_a_tiny_model_on_a_cpu_takes_the_least_memory_that_keeps_it_busy(llama):
    assert choices(tiny.make_job(llama, **KEYS)) == [("full", 4)]
    assert choices(tiny.make_job(llama, data__row_length=256)) == [("full", 2)]


def test_what_the_user_set_is_kept(llama, accelerator):
    assert choices(tiny.make_job(llama, model__remat="none", **KEYS)) == [("none", n) for n in (1, 2, 4)]
    assert choices(tiny.make_job(llama, train__microbatches=3, **KEYS)) == [("dots", 3), ("full", 3)]


@pytest.mark.slow
def test_the_first_choice_that_fits_is_taken_and_none_is_passed_over_unseen(tmp_path, accelerator):
    job = tiny.make_job(tiny.save_model(tmp_path, num_hidden_layers=12, intermediate_size=256), **KEYS)
    options = list(sizing.candidates(job.config, job.model, PROCEDURE))
    peaks = [sizing.measure(each, job.model, PROCEDURE, Room(2**40)).peak for each in options]
    for option, peak in zip(options, peaks, strict=True):
        assert sizing._kept_for_backward(option, job.model, PROCEDURE) < peak
    for capacity in (2**40, int(peaks[2] / 0.89), 1000):
        expected = next(
            (each for each, peak in zip(options, peaks, strict=True) if peak <= 0.9 * capacity), options[-1]
        )
        assert sizing.fastest(job.config, job.model, PROCEDURE, Room(capacity))[0] == expected


@pytest.mark.slow
def test_a_run_says_what_it_chose_and_has_the_same_losses(config, tmp_path, accelerator, monkeypatch, capsys):
    keys, logs, chosen = KEYS | {"tasks__echo__count": 400}, [], []
    for free in (2**40, 10**6):
        monkeypatch.setattr(sizing, "free_bytes", lambda device, free=free: free)
        run = runs.train(config, tmp_path / str(free), **keys)
        logs.append([line["train/loss"] for line in runs.log(run) if "train/loss" in line])
        chosen.append(
            re.search(
                r"Chose model.remat=(\w+) and train.microbatches=(\d)", capsys.readouterr().out
            ).groups()
        )
    assert chosen == [("dots", "1"), ("full", "4")]
    assert len(logs[0]) == 2 and logs[0] == pytest.approx(logs[1], abs=1e-5)


@pytest.mark.slow
def test_a_cpu_computes_no_product_twice_if_half_its_memory_is_enough(config, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sizing, "_TINY_STATE", 0)
    peaks = []
    measure = sizing.measure

    def watched(*arguments):
        memory = measure(*arguments)
        peaks.append(memory.peak)
        return memory

    def train(free):
        monkeypatch.setattr(sizing, "free_bytes", lambda device: free)
        run = runs.train(config, tmp_path / str(free), train__steps=2, model__unroll="always")
        remat = re.search(r"Chose model.remat=(\w+)", capsys.readouterr().out)[1]
        return remat, [line["train/loss"] for line in runs.log(run) if "train/loss" in line]

    monkeypatch.setattr(sizing, "measure", watched)
    roomy = train(2**40)
    tight = train(int(1.9 * peaks[0]))
    assert (roomy[0], tight[0]) == ("dots", "full")
    assert len(roomy[1]) == 2 and roomy[1] == pytest.approx(tight[1], abs=1e-5)
