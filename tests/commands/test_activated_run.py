"""Whole runs with `adapter.starts_at` and `data.max_examples_per_tree=auto`."""

import json
import signal

import pytest
import runs

from jaxft import api, plan
from jaxft.errors import Interrupted, UserError
from jaxft.training import loop

KEYS = {
    "adapter__starts_at": "more:",
    "train__steps": 8,
    "evaluation__every": 2,
    "checkpoint__keep_latest": 9,
}
QUESTION = "Say this word once more: abc"


def marker_in(folder):
    return json.loads((folder / "adapter_config.json").read_text()).get("alora_invocation_tokens")


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    return runs.train(config, tmp_path_factory.mktemp("unbroken"), **KEYS)


@pytest.mark.slow
def test_a_run_writes_the_adapter_alone_and_says_why(config, tmp_path, capsys):
    run = runs.train(config, tmp_path / "run", **KEYS)
    assert "cannot be merged" in capsys.readouterr().out and not (run / "export").exists()
    assert len(marker_in(run / "adapter")) == len("more:")
    with pytest.raises(UserError, match="acts only from 'more:' on"):
        api.export(run, tmp_path / "merged")
    loss = runs.results(run)["echo/loss"]
    assert loss < runs.log(run)[0]["echo/loss"]
    assert api.evaluate(run=run).scores["echo/loss"] == loss
    loaded = api.evaluate(config, {"adapter.load_from": str(run), "output_dir": str(tmp_path / "scores")})
    assert loaded.scores["echo/loss"] == pytest.approx(loss, abs=1e-6)
    keys = {"evaluation.max_new_tokens": 6}
    assert api.load(run=run).generate(QUESTION) == api.load(run / "adapter", keys).generate(QUESTION)


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 5])
def test_a_run_resumes_exactly(unbroken, config, tmp_path, monkeypatch, step):
    record = loop.Loop._record

    def interrupt(self, *arguments):
        record(self, *arguments)
        if self.history.step == step:
            signal.raise_signal(signal.SIGTERM)

    with (
        monkeypatch.context() as patch,
        pytest.raises(Interrupted),
    ):
        patch.setattr(loop.Loop, "_record", interrupt)
        runs.train(config, tmp_path, **KEYS)
    assert not (tmp_path / "results.json").exists() and (tmp_path / "checkpoints").exists()
    assert runs.log(runs.train(config, tmp_path, **KEYS)) == runs.log(unbroken)


def test_a_missing_marker_is_found_before_anything_is_written(config, tmp_path):
    with pytest.raises(UserError, match="'Question:' is not in the prompt of echo train example 0"):
        runs.train(config, tmp_path / "run", adapter__starts_at="Question:")
    assert not (tmp_path / "run").exists()


def test_plan_counts_the_prefixes_of_each_recipes_own_marker(llama, capsys):
    for recipe, marker, count in (("bird", "Answer with one SQLite query", 3), ("sft", "<s>user", None)):
        keys = runs.flags(model__name=llama, model__max_length=8192, adapter__starts_at="auto")
        plan.main(["--config", recipe, *keys])
        assert f"LoRA starts at {marker!r}. The {count or ''}" in capsys.readouterr().out


@pytest.mark.slow
def test_an_automatic_tree_size_is_recorded_and_a_begun_run_keeps_its_own(config, tmp_path, monkeypatch):
    def size(folder):
        return json.loads((folder / "config.json").read_text())["data"]["max_examples_per_tree"]

    monkeypatch.chdir(tmp_path)
    fixed = api.train(config, {"train.steps": 1}).folder
    keys = {"data.max_examples_per_tree": "auto", "train.steps": 2}
    assert api.train(config, keys | {"output_dir": str(fixed)}).folder == fixed and size(fixed) == 8
    chosen = api.train(config, keys).folder
    assert chosen != fixed and size(chosen) not in (8, "auto")
    with pytest.raises(UserError, match="has no training example"):
        api.train(config, keys | {"model.max_length": 4})
