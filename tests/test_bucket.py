"""Runs in a stand-in for a bucket: a folder, reached through epath, that cannot rename, append or lock."""

import sys
import time

import pytest
import runs
from etils import epath
from runs import LONG

from jaxft import cache, evaluate, export, storage
from jaxft.errors import UserError
from jaxft.training import checkpoints, lock


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    folder, locate, is_watching = tmp_path / "bucket", storage.locate, [True]

    def refuse(event, arguments):
        if is_watching and event in ("os.rename", "open") and str(arguments[0]).startswith(str(folder)):
            assert event == "open" and "a" not in (arguments[1] or ""), f"a bucket cannot {event} {arguments}"

    sys.addaudithook(refuse)
    monkeypatch.setattr(lock.filelock, "FileLock", None)
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(
        storage, "locate", lambda name: epath.Path(name) if "bucket/" in name else locate(name)
    )
    yield folder
    is_watching.clear()


def test_a_run_in_a_bucket_trains_resumes_rewinds_evaluates_and_exports(config, unbroken, bucket, tmp_path):
    run = runs.train(config, bucket / "run", **LONG)
    (run / "checkpoints/12" / storage.COMMIT_MARKER).unlink()  # As after a kill during that save.
    (run / "results.json").unlink()
    assert checkpoints.saved_steps(epath.Path(run) / "checkpoints")[-1] == 11
    runs.train(config, run, **LONG)
    runs.train(config, run, checkpoint__resume_from=11, **LONG)
    assert checkpoints.saved_steps(run / "rewound/1") == [12]
    assert checkpoints.saved_steps(run / "checkpoints") == checkpoints.saved_steps(unbroken / "checkpoints")
    assert runs.log(run) == runs.log(unbroken)
    for name in ("export", "adapter", "predictions"):
        assert runs.contents(run / name) == runs.contents(unbroken / name)
    export.main(["--run", str(run), "--out", str(bucket / "out")])
    assert runs.contents(bucket / "out") == runs.contents(unbroken / "export")
    evaluate.main(["--run", str(run), "--checkpoint", "12"])
    assert runs.results(run / "evaluations/validation-12") == runs.log(unbroken)[-1]
    runs.train(config, run, overwrite=True, train__steps=1)
    assert checkpoints.saved_steps(run / "checkpoints") == [1]
    assert not list(cache.cache_folder("uploads").iterdir())


def test_a_live_run_in_a_bucket_is_refused_and_a_dead_ones_lease_is_taken_over(bucket):
    folder = epath.Path(bucket)
    with lock.locked(folder), pytest.raises(UserError, match="Another process"), lock.locked(folder):
        pass
    assert not (folder / lock.NAME).exists()
    (folder / lock.NAME).write_text("left by a kill")
    with lock.locked(folder):
        time.sleep(0.2)
        assert (folder / lock.NAME).read_text() != "left by a kill"


def test_bucket_paths_are_told_from_folders_without_being_opened(monkeypatch):
    with pytest.raises(UserError, match="no gs:// path"):
        storage.locate("s3://name/run")
    monkeypatch.setattr(storage.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="`gcs` extra"):
        storage.locate("gs://name/run")
    monkeypatch.setattr(storage.importlib.util, "find_spec", lambda name: True)
    place = storage.locate("gs://name/run") / "checkpoints"
    assert storage.is_bucket(place) and str(place) == "gs://name/run/checkpoints"
    assert not storage.is_bucket(storage.locate("runs/gs"))
