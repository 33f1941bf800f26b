"""A run of each kind that 6cd3aeb wrote must open, score, export and resume in this jaxft."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import runs
import safetensors.numpy
from bird_folders import make_database

from jaxft import api
from jaxft.errors import UserError

STORED = runs.RELEASED / "6cd3aeb"
EXPECTED = json.loads((STORED / "expected.json").read_text())
EXPORTS = [(kind, part) for kind in EXPECTED for part in EXPECTED[kind]["answers"]]


@pytest.fixture
def run(kind, tmp_path, monkeypatch):
    shutil.copy(runs.RELEASED / "words.jsonl", tmp_path)
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return Path("runs", kind)


def stored_scores(kind):
    return next(line for line in EXPECTED[kind]["log_of_4_steps"][3:] if line["step"] == 2)


def assert_holds(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("kind", EXPECTED)
@pytest.mark.parametrize("source", ["recipes.py:{}", "runs/{}/config.json"])
def test_it_is_known_to_be_finished(run, kind, source, capsys):
    before = runs.contents(run)
    assert api.train(source.format(kind), {"output_dir": run}).scores["steps"] == 2
    assert runs.contents(run) == before
    assert "Changed since" not in capsys.readouterr().out


@pytest.mark.parametrize(("kind", "part"), EXPORTS)
def test_it_exports_what_it_did(run, part):
    api.export(run, "out", format="merged" if part == "export" else "peft")
    assert {path.name for path in Path("out").iterdir()} >= {path.name for path in (run / part).iterdir()}
    (file,) = (run / part).glob("*.safetensors")
    found = safetensors.numpy.load_file(Path("out", file.name))
    stored = safetensors.numpy.load_file(file)
    assert found.keys() == stored.keys()
    for name, tensor in stored.items():  # Merging multiplies, and machines round products differently.
        np.testing.assert_allclose(found[name], tensor, atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", EXPECTED)
def test_it_scores_as_it_did(run, kind):
    predictions = {path.name: path.read_text() for path in run.glob("predictions/*-2.bird.json")}
    found = api.evaluate(run=run)
    assert_holds(found.scores, stored_scores(kind))
    assert {name: (found.folder / "predictions" / name).read_text() for name in predictions} == predictions


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "part"), EXPORTS)
def test_its_export_loads_and_predicts_the_same(run, kind, part):
    loaded = api.load(run / part, {"evaluation.max_new_tokens": 8, "model.max_length": 64})
    assert loaded.generate(EXPECTED[kind]["prompt"]) == EXPECTED[kind]["answers"][part]
    keys = {
        "model.name": run / part,
        "model.quantize": "none",
        "model.characters": "",
        "adapter.load_from": "",
    }
    scores = api.evaluate(f"recipes.py:{kind}", keys).scores
    loss = "bird/loss" if kind == "bird" else "words/loss"
    assert scores[loss] == pytest.approx(stored_scores(kind)[loss], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", EXPECTED)
def test_it_goes_on_as_it_would_have_without_a_break(run, kind):
    stored = (run / "metrics.jsonl").read_text()
    api.train(f"recipes.py:{kind}", {"output_dir": run, "train.steps": 4})
    assert (run / "metrics.jsonl").read_text().startswith(stored)
    for found, expected in zip(runs.log(run), EXPECTED[kind]["log_of_4_steps"], strict=True):
        assert_holds(found, expected)
    results = runs.results(run)
    assert any(name.endswith("/change/loss/low") for name in results) == (results["step"] == 4)


@pytest.mark.parametrize("kind", ["nf4"])
def test_a_finished_run_does_not_pass_for_one_with_a_metric_that_it_lacks(run):
    with pytest.raises(UserError, match="jaxft evaluate --run"):
        api.train("recipes.py:nf4", {"output_dir": run, "tasks.words.exact_match": True})


@pytest.mark.parametrize("kind", ["bird"])
def test_a_run_and_its_exports_go_on_matching_a_value_in_every_column(run):
    def values(**source):
        (message,) = api.prompt("a.sqlite", "Who?", "b = 'Oslo'", **source)
        return message["content"].partition("Values: ")[2].partition("\n")[0]

    make_database(Path("a.sqlite"), "CREATE TABLE t (a, b); INSERT INTO t VALUES ('Oslo', 'Oslo');")
    api.export(run, "again")
    for source in ({"run": run}, {"model": run / "export"}, {"model": "again"}):
        assert values(**source) == "t.a = 'Oslo', t.b = 'Oslo'"
    assert values(model="models/llama", keys={"tasks.bird.matched_values": 2}) == "t.b = 'Oslo'"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bird"])
def test_a_run_that_listed_its_tables_first_opens_but_is_no_recipe(run):
    task = json.loads((run / "config.json").read_text())["tasks"]["bird"]
    runs.edit_json(run / "config.json", tasks={"bird": task | {"tables_first": True}})
    answers = (run / "predictions/bird-2.bird.json").read_text()
    assert (api.evaluate(run=run).folder / "predictions/bird-2.bird.json").read_text() == answers
    api.export(run, "out")
    assert Path("out/jaxft_prompt.json").is_file()
    with pytest.raises(UserError, match=r"sets tables_first.*use --run"):
        api.train(run / "config.json", {"output_dir": "again"})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bird"])
def test_a_run_from_before_values_were_narrowed_resumes_on_its_tokens(run):
    questions = Path("data/bird/train.json")
    stated = [each | {"evidence": "city = 'Oslo'"} for each in json.loads(questions.read_text())]
    questions.write_text(json.dumps(stated))
    make_database(Path("data/bird/train_databases/shop/shop.sqlite"), "UPDATE customer SET name = city")

    def digests(keys):
        api.train("recipes.py:bird", {"output_dir": "old", "train.steps": 1} | keys)
        return json.loads(Path("old/config.json").read_text())["run"]["data_digests"]

    earlier = digests({"tasks.bird.narrow_values": False})
    task = json.loads(Path("old/config.json").read_text())["tasks"]["bird"]
    del task["narrow_values"]
    runs.edit_json("old/config.json", tasks={"bird": task})
    assert digests({"train.steps": 2}) == earlier != digests({"overwrite": True})
