"""Each mistake exits 2 with its cause and fix, before a weight is loaded or the run is written."""

import http.server
import json
import re
import shutil
import socket
import threading

import huggingface_hub
import pytest
import runs

from jaxft import score, train
from jaxft.commands import cli
from jaxft.hf.base_model import BaseModel
from jaxft.tasks.bird.layout import sample_folder

PAIR = '{"prompt": "a", "completion": "b"}\n'


@pytest.fixture
def refusal(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(BaseModel, "load", lambda *_: pytest.fail("weights were loaded"))

    def refusal(recipe, **keys):
        flags = runs.flags(**{"model__name": llama, "output_dir": tmp_path / "run"} | keys)
        with pytest.raises(SystemExit, match="2"):
            cli.run(train.main, ["--config", str(recipe), *flags])
        assert not runs.contents(tmp_path / "run")
        return capsys.readouterr().err

    return refusal


@pytest.mark.parametrize(
    ("recipe", "keys", "message"),
    [
        ("sft", {"train__step": 1}, "Did you mean train.steps?"),
        ("sft", {"train__steps": "ten"}, "train.steps='ten' must be a whole number"),
        ("sft", {"adapter__rank": 0}, "adapter.rank=0 must be at least 1"),
        ("sft", {"optimizer__learning_rate": 1e39}, "must be below"),
        ("sft", {"adapter__targets": "qproj"}, "Did you mean q_proj?"),
        ("sft", {"checkpoint__metric": "sft/los"}, "not produced by any task. Did you mean sft/loss?"),
        ("sft", {"model__max_length": 8}, "no training example (108 dropped: longer than model.max_length=8"),
        ("absent.py", {}, "no file absent.py. The shipped recipes are: bird"),
        ("sft", {"tasks__sft__path": "absent.csv"}, "absent.csv does not exist. Give a file"),
        ("bird", {"tasks__bird__path": "absent"}, "absent does not exist. Name a folder"),
        ("sft", {"model__name": "./absent"}, "./absent is not a folder. Give a model's folder"),
        ("sft", {"adapter__load_from": "absent"}, "absent must be a folder with adapter_config.json"),
        ("sft", {"checkpoint__resume_from": "absent"}, "absent is no checkpoint"),
        ("sft", {"output_dir": f"{__file__}/run"}, "is a file. Name a folder"),
    ],
)
def test_a_bad_key(refusal, recipe, keys, message):
    assert message in refusal(recipe, **keys)


@pytest.mark.parametrize(
    ("task", "text", "message"),
    [
        ("sft", "", "has no record with a prompt and an answer (it is empty)"),
        ("text", "\n", "data.jsonl has no training example (it is empty)"),
        ("sft", PAIR * 2 + '{"prompt": "a",\n', "data.jsonl, line 3 is not JSON"),
        ("text", '{"input_ids": [5, 6]}\n{"input_ids": [5, 112]}', "line 2 gives token id 112"),
        ("sft", PAIR + '{"a": ' + "[" * 65 + "]" * 65 + "}", "line 2 is nested more than 64 levels"),
        (
            "text",
            '{"text": ' + "[" * 10**5 + "]" * 10**5 + "}",
            "line 1 is not JSON (it is nested too deeply)",
        ),
        ("sft", json.dumps({"prompt": "a" * 2**24, "completion": "b"}), "more than 16,777,216 characters"),
        ("text", json.dumps({"text": "a" * (2**24 + 1)}), "line 1 holds more than 16,777,216 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_data_file(refusal, tmp_path, task, text, message):
    (tmp_path / "data.jsonl").write_text(text)
    recipe = "long_context" if task == "text" else task
    assert message in refusal(recipe, **{f"tasks__{task}__path": tmp_path / "data.jsonl"})


@pytest.mark.parametrize(
    ("task", "name"),
    [
        *(
            (task, f"empty.{kind}")
            for task in ("sft", "bird")
            for kind in ("csv", "json", "jsonl", "parquet")
        ),
        *(("text", f"empty.{kind}") for kind in ("txt", "jsonl", "parquet")),
    ],
)
def test_an_empty_data_file_is_named(refusal, tmp_path, task, name):
    (tmp_path / name).touch()
    recipe = "long_context" if task == "text" else task
    assert name in refusal(recipe, **{f"tasks__{task}__path": tmp_path / name})


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def set_db_id(path, db_id):
    path.write_text(json.dumps([json.loads(path.read_text())[0] | {"db_id": db_id}]))


SHOP = "dev/dev_databases/bookshop/bookshop.sqlite"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: (data / SHOP).unlink(), "'bookshop' names no database.*unpack the databases again"),
        (lambda data: cut(data / SHOP), "Cannot read the database .*bookshop.sqlite.*copy it again"),
        (lambda data: (data / SHOP).write_text("<html>" * 99), "not a database.*copy it again"),
        (
            lambda data: set_db_id(data / "dev/dev.json", "../../train/train_databases/bookshop/bookshop"),
            "record 0.*names no database",
        ),
        (lambda data: set_db_id(data / "dev/dev.json", "a" * 2**24), "record 0.*more than 16,777,216"),
    ],
)
def test_a_bad_database(refusal, tmp_path, spoil, message):
    spoil(data := shutil.copytree(sample_folder(), tmp_path / "data"))
    assert re.search(message, refusal("bird", tasks__bird__path=data, tasks__bird__train_fraction=0.02))


def with_remote_code(model):
    (model / "code.py").write_text("raise SystemExit('remote code ran')")
    (model / "tokenizer.json").write_text("{}")
    runs.edit_json(
        model / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["code.Own", None]}
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: cut(model / "model.safetensors"), "truncated or damaged.*Fetch it again"),
        (lambda model: cut(model / "config.json"), "config.json is not valid JSON"),
        (lambda model: cut(model / "tokenizer.json"), "Cannot load the tokenizer"),
        (lambda model: (model / "model.safetensors").rename(model / "pytorch_model.bin"), "never unpickles"),
        (
            lambda model: runs.edit_json(model / "config.json", model_type="own"),
            "Supported: gemma2, gemma3",
        ),
        (with_remote_code, "Cannot load the tokenizer"),
    ],
)
def test_a_bad_model(refusal, llama, tmp_path, spoil, message):
    spoil(model := shutil.copytree(llama, tmp_path / "model"))
    assert re.search(message, refusal("sft", model__name=model))


class Hub(http.server.BaseHTTPRequestHandler):
    """Refuses every model, as the Hub refuses a gated or an unknown one."""

    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gated", "is gated. Accept its terms"),
        ("unknown", "nor a model on the Hub. Check the spelling"),
        ("offline", "cannot be fetched.*Check the name, the network"),
    ],
)
def test_a_model_that_cannot_be_fetched(refusal, monkeypatch, name, message):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub, socket.socket() as deaf:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1] if name == "offline" else hub.server_port
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        shown = refusal("sft", model__name=f"owner/{name}")
        hub.shutdown()
    assert re.search(message, shown), shown


def test_a_prediction_file_of_the_wrong_length(tmp_path, capsys):
    (tmp_path / "short.json").write_text('{"0": "SELECT 1"}')
    with pytest.raises(SystemExit, match="2"):
        cli.run(score.main, ["--data", str(sample_folder()), "--predictions", str(tmp_path / "short.json")])
    assert re.search(
        "holds 1 predictions but .* holds 60 questions. Give one for each", capsys.readouterr().err
    )
