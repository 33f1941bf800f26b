"""The record of an earlier release reads as one of this release, and that of a later one is refused."""

import json

import pytest
import runs

from jaxft.config import loading
from jaxft.config.keys import Config
from jaxft.devices import hosts
from jaxft.errors import UserError
from jaxft.runs import identity, resuming
from jaxft.runs.folder import RunFolder
from jaxft.runs.record import load_config

OLDEST = runs.RELEASED / "format-1/run"
STORED = [OLDEST, *sorted(runs.RELEASED.glob("6cd3aeb/runs/*"))]


def edited(tmp_path, run=OLDEST, /, **sections):
    """A folder with the run's record, in whose sections these keys are set, or deleted by `...`."""
    values = json.loads((run / "config.json").read_text())
    for name, changes in sections.items():
        is_section = isinstance(changes, dict)
        values[name] = (
            {k: v for k, v in (values[name] | changes).items() if v is not ...} if is_section else changes
        )
    (tmp_path / "config.json").write_text(json.dumps(values))
    return RunFolder(tmp_path)


@pytest.mark.parametrize("run", STORED, ids=lambda run: run.name)
def test_an_upgrade_adds_every_key_and_keeps_what_was_recorded(run, tmp_path):
    stored = loading.flatten(json.loads((run / "config.json").read_text()))
    for key in ("grpo.scale_rewards", "tasks.bird.tables_first", "adapter.thaw"):
        stored.pop(key, None)
    record = RunFolder(run).existing_record()
    assert stored.items() <= loading.flatten(record.to_json()).items()
    own = {"output_dir": str(run)}
    config = load_config(run / "config.json", own)[1]
    assert loading.flatten(loading.to_json(config)) == loading.flatten(record.config_json()) | own
    RunFolder(tmp_path).write_record(record)
    assert loading.flatten(RunFolder(tmp_path).settings()) == loading.flatten(record.to_json())


def test_a_run_keeps_the_data_rules_of_its_release():
    assert [RunFolder(run).existing_record().run.data_rules for run in STORED] == [1, 2, 2, 2, 2, 2, 2, 2]


@pytest.mark.parametrize(("objective", "scale"), [("grpo", "group"), ("dpo", Config().grpo.scale_rewards)])
def test_the_old_scale_of_rewards_stays_only_with_a_run_that_used_it(tmp_path, objective, scale):
    folder = edited(tmp_path, STORED[2], train={"objective": objective})
    assert folder.existing_record().config.grpo.scale_rewards == scale


def test_a_requeued_job_does_not_overwrite_a_run_that_may_be_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert resuming.overwrites(edited(tmp_path))
    with pytest.raises(UserError, match="does not say which job began it"):
        resuming.overwrites(edited(tmp_path, overwrite=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": {"novelty": 1}}, r"has train\.novelty, which this jaxft does not know"),
        ({"run": {"novelty": 1}}, r"has run\.novelty, which this jaxft does not know"),
        ({"run": {"base_model": ...}}, r"lacks run\.base_model"),
        ({"train": {"steps": "many"}}, r"config\.json.*train\.steps='many' must be a whole number"),
        ({"train": 3}, r"config\.json is damaged"),
        ({"run": None}, r"config\.json is damaged"),
    ],
)
def test_a_record_that_cannot_be_read_whole_is_refused(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        edited(tmp_path, **change).record()


def test_reading_a_record_runs_no_code_of_its_task(tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit")
    task = {"task": f"{tmp_path}/own.py:Own"}
    assert edited(tmp_path, tasks={"words": task}).existing_record().tasks == {"words": task}


def test_hosts_that_start_from_different_adapters_are_refused(tmp_path, monkeypatch):
    record = edited(tmp_path, run={"start_digest": "ours"}).existing_record()
    monkeypatch.setattr(hosts, "gather", lambda value: [value, "theirs" if value == "ours" else value])
    with pytest.raises(UserError, match="adapter to start from on process 1 differs"):
        identity.check_hosts_agree(record, "")
