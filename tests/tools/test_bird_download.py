import http.server
import io
import json
import threading
import zipfile

import pytest
from bird_folders import load, make_database, questions, record

from jaxft.errors import UserError
from jaxft.tools import download_bird


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, wanted = self.server, self.headers["Range"]
        server.requests.append((self.path, wanted))
        if self.path not in server.files:
            return self.send_error(404)
        data = server.files[self.path]
        start = int(wanted[6:-1]) if wanted and server.ranges else 0
        if start >= len(data):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(data) - start))
        self.end_headers()
        self.wfile.write(data[start:][: server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    database = make_database(tmp_path / "shop.sqlite").read_bytes()
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.cuts, server.ranges, server.files = [], [], True, {}
        for split, top in (("train", "train"), ("dev", "dev_20240627")):
            server.files[f"/{split}.zip"] = zipped(
                {
                    f"{top}/{split}.json": json.dumps([record()]),
                    f"{top}/{split}_databases.zip": zipped({f"{split}_databases/shop/shop.sqlite": database}),
                    f"__MACOSX/{top}/._{split}_databases.zip": "not a zip",
                }
            )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(download_bird, "RETRY_SECONDS", 0)
    return download_bird


@pytest.fixture
def root(tmp_path):
    return tmp_path / "bird"


@pytest.fixture
def download(script, server, root, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    address = f"http://127.0.0.1:{server.server_port}"
    return lambda *splits: script.main([str(root), "--base-url", address, "--splits", *splits])


def assert_only_dev_is_installed(root):
    files = {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}
    assert files == {"dev/dev.json", "dev/dev_databases/shop/shop.sqlite"}
    assert len(load(root, "validation")[0]) == 1


def test_each_split_is_fetched_once(download, server, root):
    download("dev")
    assert_only_dev_is_installed(root)
    download("dev", "train")
    assert server.requests == [("/dev.zip", None), ("/train.zip", None)]
    assert len(load(root, "train")[0]) == 1


def test_mini_dev_is_fetched_and_does_not_stand_in_for_dev(download, server, root, tmp_path):
    server.files["/minidev.zip"] = zipped(
        {
            "minidev/MINIDEV/mini_dev_sqlite.json": json.dumps([record(question="mini")]),
            "minidev/MINIDEV/dev_databases/shop/shop.sqlite": (tmp_path / "shop.sqlite").read_bytes(),
        }
    )
    download("minidev", "dev")
    assert questions(root / "minidev", "validation") == ["mini"]
    assert questions(root, "validation") == ["Who buys?"]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_download_goes_on(download, server, root, ranges):
    server.ranges, server.cuts = ranges, [1000]
    download("dev")
    assert server.requests == [("/dev.zip", None), ("/dev.zip", "bytes=1000-")]
    assert_only_dev_is_installed(root)


def test_a_stalled_download_gives_up_and_the_next_run_resumes(download, script, server, root):
    server.cuts = [700] + [0] * script.FRUITLESS_ATTEMPTS
    with pytest.raises(UserError, match="Run this again"):
        download("dev")
    server.cuts = [300]
    download("dev")
    assert [wanted for _, wanted in server.requests[-2:]] == ["bytes=700-", "bytes=1000-"]
    assert_only_dev_is_installed(root)


def test_a_whole_archive_from_an_earlier_run_is_used(download, server, root):
    root.mkdir()
    (root / ".dev.zip").write_bytes(server.files["/dev.zip"])
    server.files["/dev.zip"] = bytes(len(server.files["/dev.zip"]))
    download("dev")
    assert_only_dev_is_installed(root)


def test_interrupted_unpacking_goes_on_without_fetching(download, script, server, root, monkeypatch):
    def copy(source, target, _):
        target.write(source.read(100 if "sqlite" in target.name else None))
        if "sqlite" in target.name:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(script.shutil, "copyfileobj", copy)
        download("dev")
    with pytest.raises(UserError, match="Found no dev"):
        load(root, "validation")
    download("dev")
    assert len(server.requests) == 1
    assert_only_dev_is_installed(root)


@pytest.mark.parametrize("name", ["../../escaped", "..\\..\\escaped", "{folder}/escaped"])
@pytest.mark.parametrize("nested", [False, True])
def test_an_archive_cannot_write_outside_its_folder(download, server, tmp_path, name, nested):
    archive = zipped({name.format(folder=tmp_path): "x"})
    server.files["/dev.zip"] = zipped({"inner.zip": archive}) if nested else archive
    with pytest.raises(UserError, match="leads outside"):
        download("dev")
    assert not list(tmp_path.rglob("*escaped*"))


def test_a_corrupt_archive_is_discarded_and_a_missing_one_is_named(download, server, root):
    sound = server.files.pop("/dev.zip")
    with pytest.raises(UserError, match=r"dev\.zip answered 404"):
        download("dev")
    server.files["/dev.zip"] = sound.replace(b"Who buys", b"Who byus")
    with pytest.raises(UserError, match="not a sound archive"):
        download("dev")
    server.files["/dev.zip"] = sound
    download("dev")
    assert_only_dev_is_installed(root)
