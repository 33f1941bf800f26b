import contextlib
import importlib.metadata
import os
import shutil
import tempfile
from pathlib import Path

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["JAXFT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_data():
    folder = os.environ.get("JAXFT_TEST_DATA")
    if not folder:
        pytest.skip("set JAXFT_TEST_DATA to the folder of real BIRD data and texts")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """`tiny.save_model(tie_word_embeddings=True)`, stored, so that tests without torch can use it."""
    import runs

    return shutil.copytree(runs.RELEASED / "model", tmp_path_factory.mktemp("llama"), dirs_exist_ok=True)


@pytest.fixture(scope="session")
def config(llama, tmp_path_factory):
    import runs

    return runs.write_config(tmp_path_factory.mktemp("config"), llama)


@pytest.fixture(scope="session")
def unbroken(config, tmp_path_factory):
    """A finished run on one device. Tests only read it."""
    import runs

    return runs.train(config, tmp_path_factory.mktemp("unbroken"), **runs.LONG)


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


@pytest.fixture(scope="session")
def server():
    import servers

    with contextlib.closing(servers.Server()) as started:
        yield started


@pytest.fixture(scope="session")
def clubs(server, shared_data, tmp_path_factory):
    """BIRD's student_club in each engine but SQLite, by the engine's name."""
    import servers

    folder, url = tmp_path_factory.mktemp("clubs"), servers.club_in_postgres(server, shared_data)
    (folder / "club.sql").write_text(server.dump("club", "--schema-only"))
    duck = servers.club_in_duckdb(folder / "club.duckdb", shared_data)
    return {"postgres": url, "duck": duck, "dump": str(folder / "club.sql")}


def pytest_configure(config):
    """Most of a test's time is compilation, so workers and subprocesses share programs, compiled quickly.

    With XLA_FLAGS set, even to nothing, they are compiled as users' are.
    """
    old_emitters = importlib.metadata.version("jaxlib").startswith("0.10.")
    flags = "--xla_backend_optimization_level=0" + " --xla_cpu_use_fusion_emitters=false" * old_emitters
    os.environ.setdefault("XLA_FLAGS", flags)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ.update(
            JAX_COMPILATION_CACHE_DIR=folder.name, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"
        )


def pytest_addoption(parser):
    parser.addoption("--gold-every", type=int, default=10, help="hold every Nth gold query to the constraint")
    parser.addoption("--every-family", action="store_true", help="run each with experts or states on a mesh")
