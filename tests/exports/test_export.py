import dataclasses
import json

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from sequences import random_ids

from jaxft.errors import UserError
from jaxft.exports.merged import export_merged
from jaxft.exports.peft import export_adapter
from jaxft.hf import tensors

IDS = random_ids(60)
pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")


@pytest.mark.parametrize("kind", ["lora", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_load_then_export_is_bit_identical(tmp_path, dtype, kind):
    base = tiny.save_model(tmp_path / "base", dtype=dtype, shard="20KB", tie_word_embeddings=kind == "none")
    job = tiny.make_job(base, adapter__kind=kind, model__dtype="bfloat16")
    drift = export_merged(job.tuned(tiny.load_weights(job, random_adapter=False)[0]), tmp_path / "out")
    tiny.assert_identical(tiny.stored(tmp_path / "out"), tiny.stored(base))
    assert drift.largest == 0


@pytest.mark.parametrize(
    ("targets", "tied"),
    [("", True), ("all-linear", True), ("lm_head", False), ("embed_tokens,k_proj", False)],
)
def test_both_exports_give_jaxfts_logits_and_the_tie_flag_agrees_with_the_tensors(
    llama, tmp_path, targets, tied
):
    job = tiny.make_job(llama, adapter__targets=targets)
    trainable, frozen = tiny.load_weights(job)
    export_merged(job.tuned(trainable), tmp_path / "merged")
    export_adapter(job.tuned(trainable), tmp_path / "adapter")
    expected = tiny.jax_logits(job, trainable | frozen, IDS)
    assert np.abs(expected - tiny.torch_logits(tiny.load_torch(llama), IDS)).max() > 0.1
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    for model in (tiny.load_torch(tmp_path / "merged"), adapted):
        np.testing.assert_allclose(tiny.torch_logits(model, IDS), expected, atol=1e-4)
    assert json.loads((tmp_path / "merged/config.json").read_text())["tie_word_embeddings"] is tied
    assert ("lm_head.weight" not in tiny.stored(tmp_path / "merged")) is tied


def test_lora_is_merged_in_float32_and_rounded_once_and_the_drift_is_reported(tmp_path):
    base = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16)
    job = tiny.make_job(base, model__dtype="bfloat16")
    # Multiples of 2**-9 multiply exactly in float32, so every correct merge has the same bits.
    trainable = {path: np.round(value * 64) / 512 for path, value in tiny.load_weights(job)[0].items()}
    drift = export_merged(job.tuned(trainable), tmp_path / "merged", "bfloat16")
    export_adapter(job.tuned(trainable), tmp_path / "adapter")
    exact = (
        peft.PeftModel.from_pretrained(tiny.load_torch(base), tmp_path / "adapter")
        .merge_and_unload()
        .state_dict()
    )
    tiny.assert_identical(
        tiny.stored(tmp_path / "merged"), {name: value.bfloat16() for name, value in exact.items()}
    )
    error = torch.cat([(value.bfloat16() - value).ravel() for value in exact.values()])
    update = torch.cat([(exact[name] - value).ravel() for name, value in tiny.stored(base).items()])
    assert drift.largest == error.abs().max().item() > 0
    assert drift.share == pytest.approx((error.norm() / update.norm()).item(), rel=1e-4)
    assert export_merged(job.tuned(trainable), tmp_path / "exact", "float32").largest == 0
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exact").dtype == torch.float32


def test_an_update_that_rounding_largely_loses_is_kept_in_float32_or_warned_of(tmp_path, capsys):
    job = tiny.make_job(tiny.save_model(tmp_path / "base", dtype=torch.bfloat16))
    tuned = job.tuned({path: value / 30 for path, value in tiny.load_weights(job)[0].items()})
    for dtype, warns in ((None, False), ("bfloat16", True), ("float32", False)):
        drift = export_merged(tuned, tmp_path / "out", dtype)
        said, loaded = (
            capsys.readouterr().out,
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
        )
        assert ("warning: Rounding changed" in said) == warns == (drift.share > 0)
        assert ("The export is in float32" in said) == (dtype is None)
        assert loaded.dtype == (torch.bfloat16 if warns else torch.float32)
    assert 0 < export_merged(job.tuned(tiny.load_weights(job)[0]), tmp_path / "large").share < 0.1
    assert {each.dtype for each in tiny.stored(tmp_path / "large").values()} == {torch.bfloat16}


def test_a_folder_has_what_servers_read(tmp_path):
    base = tiny.save_model(tmp_path / "base")
    sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}
    (base / "generation_config.json").write_text(json.dumps(sampling))
    (base / "added_tokens.json").write_text("{}")
    job = tiny.make_job(base, model__special_tokens="<sql>", model__rope__type="yarn", model__rope__factor=4)
    tuned = job.tuned(tiny.load_weights(job)[0])
    export_merged(tuned, tmp_path / "out")

    def read(name):
        return json.loads((tmp_path / "out" / name).read_text())

    assert {name: value for name, value in read("generation_config.json").items() if name in sampling} == {
        "do_sample": False
    }
    assert read("config.json")["rope_scaling"]["type"] == "yarn"
    assert read("tokenizer_config.json")["chat_template"] == tiny.CHATML
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert read("added_tokens.json")["<sql>"] == tokenizer.convert_tokens_to_ids("<sql>")
    tiny.load_torch(tmp_path / "out").save_pretrained(tmp_path / "again")
    export_adapter(tuned, tmp_path / "adapter")
    card = (tmp_path / "adapter/README.md").read_text()
    assert "vLLM refuses" in card and "No licence was found" in card and str(tmp_path) not in card


def test_generation_config_lists_the_trained_terminator(llama, tmp_path):
    job = tiny.make_job(llama)
    export_merged(
        dataclasses.replace(job.tuned(tiny.load_weights(job)[0]), terminators=[job.encoder.chat.terminator]),
        tmp_path / "out",
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    stops = tiny.load_torch(tmp_path / "out").generation_config.eos_token_id
    assert tokenizer.convert_ids_to_tokens(stops) == ["<end>", "</s>"]
    assert tokenizer.chat_template == tiny.CHATML


def test_sharded_output_loads_in_transformers(llama, tmp_path):
    job = tiny.make_job(llama, adapter__kind="none")
    export_merged(job.tuned(tiny.load_weights(job)[0]), tmp_path / "out", shard_bytes=20_000)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    tiny.assert_identical(tiny.load_torch(tmp_path / "out").state_dict(), tiny.load_torch(llama).state_dict())


@pytest.mark.parametrize("export", [export_merged, export_adapter])
def test_an_export_that_reads_back_wrong_fails_and_leaves_the_earlier_one(
    llama, tmp_path, monkeypatch, export
):
    job = tiny.make_job(llama)
    tuned, write = job.tuned(tiny.load_weights(job)[0]), tensors.write_file
    export(tuned, tmp_path / "out")
    before = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}

    def flip_a_bit(path, arrays):
        write(path, arrays)
        data = path.read_bytes()
        path.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])

    monkeypatch.setattr(tensors, "write_file", flip_a_bit)
    with pytest.raises(RuntimeError, match="did not read back"):
        export(tuned, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()} == before


def test_a_weight_that_overflows_the_dtype_is_refused(llama, tmp_path):
    job = tiny.make_job(llama)
    huge = {path: value * 1e4 for path, value in tiny.load_weights(job)[0].items()}
    with pytest.raises(UserError, match="not finite in float16"):
        export_merged(job.tuned(huge), tmp_path / "out", "float16")


@pytest.mark.parametrize(
    "keys",
    [
        {"adapter__kind": "none"},
        {"adapter__targets": "all-linear,embed_tokens,lm_head"},
        {"model__special_tokens": [f"<{number}>" for number in range(20)]},
    ],
)
def test_loading_and_exporting_in_small_blocks_changes_nothing(llama, tmp_path, monkeypatch, keys):
    weights = {}
    for name, size in (("whole", tensors.BLOCK_SIZE), ("blocks", 350)):
        monkeypatch.setattr(tensors, "BLOCK_SIZE", size)
        job = tiny.make_job(llama, **keys)
        trainable, frozen = tiny.load_weights(job)
        export_merged(job.tuned(trainable), tmp_path / name, shard_bytes=20_000)
        weights[name] = trainable | frozen | {k: v.numpy() for k, v in tiny.stored(tmp_path / name).items()}
    assert weights["blocks"].keys() == weights["whole"].keys()
    for name, array in weights["whole"].items():
        np.testing.assert_allclose(weights["blocks"][name], array, atol=1e-7, err_msg=name)
