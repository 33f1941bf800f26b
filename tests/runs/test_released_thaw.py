"""A run that 6cd3aeb wrote with `adapter.thaw`: its LoRA is activated up to step 2, and ordinary after it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import runs
import safetensors.numpy

from jaxft import api
from jaxft.errors import UserError
from jaxft.runs.history import History

LOG = json.loads((runs.RELEASED / "6cd3aeb/thawed.json").read_text())["log_of_5_steps"]
LOSSES = {line["step"]: line["words/loss"] for line in LOG if "words/loss" in line}


@pytest.fixture
def run(tmp_path, monkeypatch):
    shutil.copy(runs.RELEASED / "words.jsonl", tmp_path)
    monkeypatch.chdir(shutil.copytree(runs.RELEASED / "6cd3aeb", tmp_path / "stored"))
    return Path("runs/thawed")


def go_on(run, keys):
    return api.train(run / "config.json", {"output_dir": run} | keys)


def marker_in(folder):
    return json.loads(Path(folder, "adapter_config.json").read_text()).get("alora_invocation_tokens")


def test_each_checkpoint_exports_as_it_was_trained(run):
    api.export(run, "early", checkpoint=2, format="peft")
    api.export(run, "late", format="peft")
    assert marker_in("early") and not marker_in("late")
    api.export(run, "merged")
    found = safetensors.numpy.load_file("merged/model.safetensors")
    for name, tensor in safetensors.numpy.load_file(run / "export/model.safetensors").items():
        np.testing.assert_allclose(found[name], tensor, atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 3])
def test_each_checkpoint_scores_as_it_did(run, step):
    loss = api.evaluate(run=run, checkpoint=step).scores["words/loss"]
    assert loss == pytest.approx(LOSSES[step], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"checkpoint.resume_from": "2"}])
def test_it_goes_on_as_it_would_have_from_its_thaw_or_later(run, keys):
    go_on(run, keys | {"train.steps": 4})
    go_on(run, {"train.steps": 5})
    for found, expected in zip(runs.log(run), LOG, strict=True):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5, abs=1e-5)
    assert (run / "export").is_dir() and not marker_in(run / "adapter")


@pytest.mark.slow
def test_from_before_its_thaw_it_thaws_at_once_and_says_so(run, capsys):
    scores = go_on(run, {"checkpoint.resume_from": "1"}).scores
    said = "".join(capsys.readouterr())
    assert "every token after step 1, and not after step 2" in said and "3 steps of 2 x" in said
    merged = api.evaluate("recipes.py:thawed", {"model.name": run / "export"})
    assert merged.scores["words/loss"] == pytest.approx(scores["words/loss"], abs=1e-5)
    for step, is_activated in ((1, True), (2, False)):
        api.export(run, f"out-{step}", checkpoint=step, format="peft")
        assert bool(marker_in(f"out-{step}")) == is_activated


@pytest.mark.slow
def test_it_goes_on_in_another_folder(run):
    keys = {"output_dir": "new", "checkpoint.resume_from": str(run / "checkpoints/3"), "train.steps": 4}
    go_on(run, keys)
    assert runs.log(Path("new"))[-1]["words/loss"] == pytest.approx(LOSSES[4], abs=1e-5)
    assert Path("new/export").is_dir() and not marker_in("new/adapter")


def test_a_copy_of_its_config_goes_on_with_it(run):
    assert api.train(shutil.copy(run / "config.json", "copy.json")).scores == runs.results(run)


def test_a_checkpoint_without_its_run_is_not_taken_for_an_activated_one(run):
    lone = shutil.copytree(run / "checkpoints/3", "lone")
    keys = {"adapter.starts_at": "more:", "checkpoint.resume_from": lone, "train.steps": 4}
    with pytest.raises(UserError, match=r"lone was trained with adapter\.thaw"):
        api.train("recipes.py:thawed", keys | {"output_dir": "new"})


def test_it_does_not_replace_a_run_without_a_thaw(run):
    other = shutil.copytree(run, Path("other"))
    adapter = json.loads((run / "config.json").read_text())["adapter"]
    runs.edit_json(other / "config.json", adapter=adapter | {"thaw": 0.0})
    with pytest.raises(UserError, match=r"different job.*adapter\.thaw"):
        go_on(other, {"checkpoint.resume_from": str(run / "checkpoints/2")})


def test_one_that_stopped_before_its_first_checkpoint_is_a_new_run(run):
    for name in ("checkpoints/1", "checkpoints/2", "checkpoints/3", "export", "adapter"):
        shutil.rmtree(run / name)
    (run / "results.json").unlink()
    with pytest.raises(UserError, match=r"began with adapter\.thaw"):
        go_on(run, {})


@pytest.mark.parametrize("keys", [{"output_dir": "new"}, {"output_dir": ""}, {"overwrite": True}])
def test_a_new_run_is_not_left_without_its_merged_export(run, keys):
    before = runs.contents(run)
    with pytest.raises(UserError, match=r"began with adapter\.thaw"):
        go_on(run, keys)
    assert runs.contents(run) == before


def test_scores_before_a_thaw_neither_stop_the_run_nor_outrank_later_ones():
    history = History("a/loss", scores={step: {"a/loss": float(step)} for step in (1, 2, 3)}, thaws_after=3)
    assert history.ranked() == [1, 2, 3] and not history.out_of_patience(1)
    history.scores |= {4: {"a/loss": 9.0}, 5: {"a/loss": 10.0}}
    assert history.ranked() == [4, 5] and history.out_of_patience(1)
