"""An unset learning rate, batch and warm-up follow the job, and a run keeps what it chose."""

import dataclasses
import json
import random
import shutil
import string
from pathlib import Path

import numpy as np
import pytest
import runs
import safetensors.numpy
from benchmarking.shapes import SHAPES, write_model
from bird_folders import make_database, make_table

from jaxft import api
from jaxft.commands import data_setup, model_setup
from jaxft.config import chosen, loading
from jaxft.config.keys import AdapterConfig
from jaxft.data.corpus import TokenSequence
from jaxft.data.rows import Packing
from jaxft.errors import UserError
from jaxft.hf import tensors
from jaxft.runs.folder import RunFolder
from jaxft.runs.identity import choose_folder, job_folder
from jaxft.training import defaults, optimizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{{ 'assistant:' * add_generation_prompt }}"
)
UNSET = dict.fromkeys((chosen.RATE, chosen.WARMUP, chosen.ROWS))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Real shapes without weights, for which a letter is a token."""
    folder = tmp_path_factory.mktemp("shapes")
    for size in ("7b", "32b"):
        (folder / size).mkdir()
        write_model(folder / size, SHAPES[f"qwen2.5-{size}"] | {"max_position_embeddings": 32768})
        (folder / size / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def plan(models, tmp_path):
    def job(recipe, size="7b", count=0, length=0, answers=("completion",), **keys):
        keys = {name.replace("__", "."): value for name, value in keys.items()}
        keys |= {"model.name": models / size, "model.attention": "xla"}
        if count:
            generator = random.Random(0)
            records = (
                {
                    name: "".join(generator.choices(string.ascii_letters, k=length // 2))
                    for name in ("prompt", *answers)
                }
                for _ in range(count)
            )
            (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
            keys |= {"tasks.sft.path": tmp_path / "data.jsonl", "tasks.sft.holdout": 0}
        opened = model_setup.open_model(loading.load_config(recipe, keys)[1])
        return data_setup.plan_job(*opened, {}, reads_weights=False)

    return job


def rates(job):
    steps = job.stream.steps
    return [optimizer.learning_rate(job.config.optimizer, done, steps) for done in range(steps)]


def rate(width=2000, weights=0.02, **adapter):
    return defaults.learning_rate(width, weights, AdapterConfig(**adapter), 1)


def test_full_tuning_of_granite_in_small_steps_takes_the_rate_that_was_best():
    assert (
        defaults.learning_rate(1024, 0.02, AdapterConfig(kind="none"), defaults.share_for_batch(13)) == 9.9e-6
    )


def test_the_rate_is_the_published_formulas():
    assert (rate(), rate(width=4096)) == (5e-4, 2.9e-4)
    assert (rate(rank=256), rate(alpha=16), rate(alpha=64)) == (5e-4, 1e-3, 2.5e-4)
    assert (rate(kind="prefix"), rate(kind="prefix", prefix_hidden=512)) == (1e-2, 5e-4)
    assert (rate(width=32), rate(alpha=1)) == (rate(width=512), rate(alpha=8))


def test_large_weights_raise_the_rate_and_a_small_batch_lowers_it():
    assert [rate(weights=size) for size in (0.005, 0.08, 0.2, 3)] == [5e-4, 2e-3, 5e-3, 5e-3]
    assert (rate(weights=0.08, kind="none"), rate(weights=0.08, kind="prefix")) == (6.7e-5, 1e-2)
    assert [defaults.share_for_batch(count) ** 2 for count in (1, 32, 999)] == pytest.approx(
        [1 / 8, 1 / 4, 1]
    )


def test_the_weights_size_passes_over_what_is_no_usable_matrix(tmp_path):
    def size(**arrays):
        safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
        return tensors.usual_size(tensors.list_folder(tmp_path))

    odd = {"ids": np.ones((1, 4), int), "empty": np.ones((0, 4)), "nan": np.full((2, 2), np.nan)}
    assert size(**odd, norm=np.ones(4)) == 0
    assert size(**odd, matrix=np.full((3, 4), -0.5, np.float16)) == 0.5


@pytest.mark.parametrize("kind", ["lora", "prefix"])
def test_a_plan_without_weights_says_so_only_where_they_count(plan, kind, capsys):
    plan("sft", count=4, length=30, adapter__kind=kind)
    assert ("training raises that rate" in capsys.readouterr().out) == (kind == "lora")


@pytest.mark.parametrize(("size", "expected"), [("7b", 1.1e-4), ("32b", 8.5e-5)])
def test_sft_on_a_large_model_gets_its_rate_and_a_batch_for_its_data(plan, size, expected, capsys):
    job = plan("sft", size, 300, 900, train__epochs=8)
    assert chosen.values(job.config) == {
        chosen.RATE: expected,
        chosen.WARMUP: 16,
        chosen.ROWS: 8,
        chosen.ROW_LENGTH: None,
    }
    said = capsys.readouterr().out
    assert (
        f"Chose optimizer.learning_rate={expected}, optimizer.warmup_steps=16, train.rows_per_step=8" in said
    )


def test_much_data_gives_about_128_examples_in_a_step(plan):
    job = plan("sft", count=200, length=100, train__epochs=1000, train__steps=1, data__packing="none")
    assert (job.config.train.rows_per_step, job.config.data.row_length) == (128, 1024)


def test_the_rate_follows_the_examples_in_a_step(plan):
    keys = {"data__packing": "none", "count": 200, "length": 30}
    jobs = (plan("sft", train__rows_per_step=rows, **keys) for rows in (4, 32, 512))
    assert [job.config.optimizer.learning_rate for job in jobs] == [1.1e-4, 1.6e-4, 3.2e-4]


def test_dpo_on_a_large_model_is_near_trls_advice(plan):
    job = plan("dpo", count=200, length=300, answers=("chosen", "rejected"))
    assert job.stream.steps >= 100 and 5e-6 <= job.config.optimizer.learning_rate <= 1e-5


def test_little_data_at_a_long_context_gets_shorter_rows_and_enough_steps(plan):
    job = plan("sft:32b", "32b", 100, 900, model__max_length=32768)
    assert (job.stream.packing.row_length, job.stream.steps) == (2048, 150)
    assert data_setup.evaluation_packing(job.config, job.adapted).row_length >= 32768


def test_40_short_chats_make_many_steps(plan):
    job = plan("sft", count=40, length=30)
    assert job.stream.steps >= 30 and max(rates(job)) == job.config.optimizer.learning_rate


def test_60_questions_get_past_the_warm_up(plan, tmp_path):
    make_database(tmp_path / "shop.sqlite")
    table = make_table(tmp_path / "q.csv", [(f"Who is {n}?", f"SELECT {n}") for n in range(60)])
    job = plan("bird:small", tasks__bird__path=table, tasks__bird__holdout_databases=0)
    assert 1 < job.stream.steps < 10 and rates(job)[0] == job.config.optimizer.learning_rate


@pytest.mark.parametrize(("schema", "steps"), [(400, 100), (1000, 100), (3000, 67)])
def test_one_copy_of_a_schema_serves_a_row_and_leaves_half_of_it_to_the_questions(schema, steps):
    generator = np.random.default_rng(0)
    ids = (np.r_[np.zeros(schema, int), generator.integers(1, 999, 100)] for _ in range(2000))
    sample = [TokenSequence(each, each > 0) for each in ids]
    length = defaults.row_length(sample, Packing(4096, 256), 2000, schema + 100)
    assert 2000 / ((length - schema) // 100) == pytest.approx(steps, rel=0.12)
    assert length - schema > 0.95 * schema and length % 256 == 0


def test_one_step_trains_unless_the_user_asks_for_a_warm_up(plan, capsys):
    assert rates(plan("sft", count=4, length=30, train__steps=1)) == [1.1e-4]
    assert rates(plan("sft", count=4, length=30, train__steps=1, optimizer__warmup_steps=1)) == [0]
    assert "reaches only 0% of its peak" in capsys.readouterr().out


def test_what_the_user_sets_wins(plan, capsys):
    keys = {"optimizer__learning_rate": 0.5, "optimizer__warmup_steps": 1, "train__rows_per_step": 3}
    job = plan("sft", count=40, length=30, **keys)
    assert [*chosen.values(job.config).values()] == [0.5, 1, 3, None]
    assert "Chose" not in capsys.readouterr().out
    assert plan("sft", count=40, length=30, data__row_length=512).stream.packing.row_length == 512
    with pytest.raises(UserError, match="row_length=16 cannot hold the longest training example"):
        plan("sft", count=40, length=30, data__row_length=16)


@pytest.mark.parametrize(("stored_rate", "is_found"), [(2e-4, True), (1e-3, False)])
def test_an_earlier_releases_run_is_found_if_it_had_the_default(tmp_path, monkeypatch, stored_rate, is_found):
    monkeypatch.chdir(tmp_path)
    recipe, config = loading.load_config("bird:full", {chosen.ROWS: None})
    stored = json.loads((runs.RELEASED / "6cd3aeb/runs/bird/config.json").read_text())
    stored["optimizer"] = dataclasses.asdict(config.optimizer) | {
        "learning_rate": stored_rate,
        "warmup_steps": 10,
    }
    stored["train"] |= {"rows_per_step": 8, "steps": None, "epochs": 3}
    folder = Path(job_folder(*loading.load_config("bird:full", {})))
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(stored))
    assert (choose_folder(recipe, config).path == folder) == is_found


@pytest.mark.slow
def test_a_run_stores_its_choices_keeps_them_and_is_told_from_a_sweeps_others(
    config, tmp_path, monkeypatch, capsys
):
    def folder_for(changes):
        return choose_folder(*loading.load_config(config, keys | changes)).path

    monkeypatch.chdir(tmp_path)
    keys = UNSET | {"model.max_length": 512, "train.steps": 2}
    run = api.train(config, keys).folder
    record = RunFolder(run).existing_record()
    values = chosen.values(record.config)
    assert [*values.values()] == [5.1e-3, 0, 1, 128] and record.run.chosen == [*values]
    assert api.train(config, keys | {"train.steps": 10}).folder == run
    assert "Keeping optimizer.learning_rate=0.0051, optimizer.warmup_steps=0" in capsys.readouterr().out
    assert RunFolder(run).existing_record().run.chosen == [*values]
    assert api.evaluate(run=run).scores["echo/loss"] == pytest.approx(runs.results(run)["echo/loss"])
    keys["train.steps"] = 10
    assert folder_for({chosen.RATE: 5.1e-3}) == run
    assert len({run, folder_for({chosen.RATE: 2e-4}), folder_for({chosen.ROWS: 8})}) == 3
    sibling = shutil.copytree(run, f"{run}-0123abcd")
    runs.edit_json(run / "config.json", run=dataclasses.asdict(record.run) | {"chosen": []})
    assert (folder_for({}), folder_for({"output_dir": run})) == (Path(sibling), run)
