"""Runs on gs:// paths, with the real clients. test_bucket.py starts this without a network."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import runs
from bucket_server import NAME, Bucket
from runs import LONG

from jaxft import api, evaluate, export
from jaxft.errors import UserError
from jaxft.runs import checkpoints, lock
from jaxft.system import cache, storage

ROOT = f"gs://{NAME}"


@pytest.fixture(scope="module")
def server():
    assert len(Path("/proc/self/net/route").read_text().splitlines()) <= 1, "run it through test_bucket.py"
    with Bucket() as server:
        os.environ.update(server.environment)
        yield server


@pytest.fixture(autouse=True)
def bucket(server, tmp_path, monkeypatch):
    """Nothing may be left in the working folder, nor in the one for uploads."""
    server.objects.clear()
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.1)
    monkeypatch.chdir(tmp_path)
    yield server
    assert not [*tmp_path.iterdir(), *cache.cache_folder("uploads").iterdir()]


def log(bucket, run):
    return runs.without_measures(map(json.loads, bucket.under(run)["metrics.jsonl"].splitlines()))


def saved(folder):
    return checkpoints.saved_steps(storage.locate(f"{ROOT}/{folder}"))


def test_a_run_is_killed_resumes_rewinds_evaluates_and_exports(config, unbroken, bucket):
    run = f"{ROOT}/run"
    killed = runs.python(runs.KILL, 7, "--config", config, *runs.flags(output_dir=run, **LONG))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert saved("run/checkpoints")[-1] in (5, 6) and "results.json" not in bucket.under("run")
    runs.train(config, run, **LONG)
    assert log(bucket, "run") == runs.log(unbroken)

    del bucket.objects[f"run/checkpoints/12/{storage.COMMIT_MARKER}"]  # As after a kill during that save.
    del bucket.objects["run/results.json"]
    assert saved("run/checkpoints")[-1] == 11
    runs.train(config, run, **LONG)
    runs.train(config, run, checkpoint__resume_from=11, **LONG)
    assert saved("run/rewound/1") == [12]
    assert saved("run/checkpoints") == checkpoints.saved_steps(unbroken / "checkpoints")
    assert log(bucket, "run") == runs.log(unbroken)
    for name in ("export", "adapter", "predictions"):
        assert bucket.under(f"run/{name}") == runs.contents(unbroken / name)
    assert b"<title>run" in bucket.under("run")["report.html"] and bucket.under("run/tensorboard")

    export.main(["--run", run, "--out", f"{ROOT}/out"])
    assert bucket.under("out") == runs.contents(unbroken / "export")
    with pytest.raises(UserError, match=f"{ROOT}/out is not empty"):
        export.main(["--run", run, "--out", f"{ROOT}/out"])
    evaluate.main(["--run", run, "--checkpoint", "12"])
    assert json.loads(bucket.under("run/evaluations/validation-12")["results.json"]) == runs.log(unbroken)[-1]

    with pytest.raises(UserError, match=r"alpha: 32\.0 -> 8\.0"):
        runs.train(config, f"{ROOT}/fork", checkpoint__resume_from=f"{run}/checkpoints/11", adapter__alpha=8)
    runs.train(config, f"{ROOT}/fork", checkpoint__resume_from=f"{run}/checkpoints/11", **LONG)
    assert log(bucket, "fork") == runs.log(unbroken)[-2:]
    runs.train(config, run, overwrite=True, train__steps=1)
    assert saved("run/checkpoints") == [1] and not bucket.under("run/rewound")


def test_an_empty_folder_marker_is_no_file(config, unbroken, bucket):
    """The console and gcsfuse make a folder by storing an empty object whose name ends in a slash."""
    for name in ("new run/", "out/", "taken/", "taken/notes.txt"):
        bucket.put(name, b"")
    assert api.train(config, {"output_dir": f"{ROOT}/new run/", "train.steps": 1}).scores["steps"] == 1
    bucket.put("new run/checkpoints/", b"")
    api.export(f"{ROOT}/new run", f"{ROOT}/out", format="peft")
    assert bucket.under("out") == bucket.under("new run/adapter") != {}
    with pytest.raises(UserError, match=r"holds files \(notes.txt\)"):
        runs.train(config, f"{ROOT}/taken")


def test_a_model_is_scored_into_a_bucket(config, unbroken, bucket):
    assert api.evaluate(config, {"output_dir": f"{ROOT}/base"}).scores == runs.log(unbroken)[0]
    assert bucket.under("base/predictions")


@pytest.mark.parametrize("name", ["absent", "forbidden"])
def test_a_bucket_that_cannot_be_used_is_named_before_any_work(config, unbroken, name):
    for command in (
        lambda: runs.train(config, f"gs://{name}/run"),
        lambda: api.export(unbroken, f"gs://{name}/a"),
    ):
        with pytest.raises(UserError, match=f"Cannot use gs://{name}/.*Check the bucket's name"):
            command()
    with pytest.raises(UserError, match=f"gs://{name}/run"):
        api.evaluate(run=f"gs://{name}/run")


def test_a_live_run_is_refused_and_a_dead_ones_lease_is_taken_over():
    folder = storage.locate(f"{ROOT}/run")
    with lock.locked(folder), pytest.raises(UserError, match="Another process"), lock.locked(folder):
        pass
    assert not (folder / lock.NAME).exists()
    (folder / lock.NAME).write_text("left by a kill")
    with lock.locked(folder):
        time.sleep(0.2)
        assert (folder / lock.NAME).read_text() != "left by a kill"
