"""Runs in a bucket: on gs:// paths, and on a mount that cannot rename folders."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import runs
from runs import LONG

from jaxft import api
from jaxft.errors import UserError
from jaxft.runs import checkpoints
from jaxft.system import storage

pytestmark = pytest.mark.slow


def test_runs_on_gs_paths():
    """In a network namespace, since the clients ask a cloud metadata address unless told not to."""
    private = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'PATH=$PATH:/sbin; ip link set lo up && exec "$@"',
        "sh",
    ]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("running without a network needs `unshare`, `ip` and user namespaces")
    tests = Path(__file__).with_name("in_a_bucket.py")
    command = [*private, sys.executable, "-m", "pytest", "-p", "no:cacheprovider", tests]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stdout + ended.stderr


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENOTSUP])
def test_a_run_on_a_mount_that_cannot_rename_folders(config, unbroken, tmp_path, code):
    is_mounted = [True]

    def refuse(event, arguments):
        if is_mounted and event == "os.rename" and str(arguments[0]).startswith(str(tmp_path)):  # noqa: SIM102
            if os.path.isdir(arguments[0]):
                raise OSError(code, os.strerror(code))

    sys.addaudithook(refuse)
    try:
        run = runs.train(config, tmp_path / "run", **LONG)
        runs.train(config, run, checkpoint__resume_from=11, **LONG)
        api.export(run, tmp_path / "out")
    finally:
        is_mounted.clear()
    assert runs.log(run) == runs.log(unbroken)
    assert checkpoints.saved_steps(run / "rewound/1") == [12]
    assert (
        runs.contents(tmp_path / "out") == runs.contents(run / "export") == runs.contents(unbroken / "export")
    )
    assert not list(tmp_path.rglob("*.partial"))


def test_bucket_paths_are_told_from_folders_without_being_opened(monkeypatch):
    with pytest.raises(UserError, match="no gs:// path"):
        storage.locate("s3://name/run")
    monkeypatch.setattr(storage.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="`gcs` extra"):
        storage.locate("gs://name/run")
    monkeypatch.setattr(storage.importlib.util, "find_spec", lambda name: True)
    place = storage.locate("gs://name/run") / "checkpoints"
    assert storage.is_bucket(place) and str(place) == "gs://name/run/checkpoints"
    assert storage.absolute(place) == place
    assert not storage.is_bucket(storage.locate("runs/gs"))
