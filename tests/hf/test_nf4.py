"""4-bit bases, against bitsandbytes itself."""

import functools
import json
import math
import re
import shutil

import bitsandbytes
import jax
import numpy as np
import peft
import pytest
import qlora
import runs
import tiny
import tiny_t5
import torch
import transformers
from sequences import random_ids, supervised_procedure

from jaxft import api
from jaxft.errors import UserError
from jaxft.exports.merged import export_merged
from jaxft.exports.peft import export_adapter
from jaxft.hf import tensors
from jaxft.training import sizing

IDS = random_ids(30)
WIDE = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 8}
SAVED = {
    "plain": {},
    "nested": {"bnb_4bit_use_double_quant": True},
    "stored as bfloat16": {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": torch.bfloat16},
    "a layer skipped": {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]},
}


def in_4_bits(**options):
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)


def load_4bit(folder, dtype=torch.float32, **options):
    """In training mode, since otherwise bitsandbytes computes in bfloat16 on some CPUs."""
    return tiny.load_torch(folder, dtype, quantization_config=in_4_bits(**options)).train()


def dequantized(model):
    return {
        f"{name}.weight": bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        for name, layer in model.named_modules()
        if isinstance(layer, bitsandbytes.nn.Linear4bit)
    }


def assert_holds(job, expected):
    """On the devices and on the host, which exports them, the values are exactly those expected."""
    frozen, expected = job.adapted.load_frozen(), dict(expected)
    for path in job.model.quantized_paths():
        on_devices = jax.jit(jax.vmap(lambda matrix: matrix.dequantized("float32")))(frozen[path])
        for name, values in zip(job.base.names(path), on_devices, strict=True):
            theirs = expected.pop(name).float().numpy()
            np.testing.assert_array_equal(values, theirs, err_msg=name)
            np.testing.assert_array_equal(np.concatenate([*job.base.quantized(name).blocks()]), theirs)
    return expected


@pytest.fixture(scope="module", autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile for each odd shape.
        yield


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("wide"), "qwen2", dtype=torch.bfloat16, **WIDE)


@pytest.fixture(scope="module")
def saved(wide, tmp_path_factory):
    @functools.cache
    def folder(name):
        out = tmp_path_factory.mktemp("saved")
        load_4bit(wide, torch.bfloat16, **SAVED[name]).save_pretrained(out, max_shard_size="40KB")
        tiny.make_tokenizer().save_pretrained(out)
        return out

    return folder


@pytest.mark.mostly_slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "sizes", [WIDE, {"hidden_size": 24, "intermediate_size": 37}], ids=["whole", "ragged"]
)
def test_weights_quantised_on_load_are_those_of_bitsandbytes(tmp_path, monkeypatch, dtype, sizes):
    monkeypatch.setattr(tensors, "BLOCK_SIZE", 500)
    tiny.save_model(tmp_path, dtype=dtype, **sizes)
    tiny.edit_tensors(tmp_path, lambda stored: stored["model.layers.0.mlp.up_proj.weight"][:9].zero_())
    expected = dequantized(load_4bit(tmp_path))
    assert len(expected) == 14
    assert not assert_holds(tiny.make_job(tmp_path, model__quantize="nf4"), expected)


@pytest.mark.slow
def test_real_weights_are_quantised_as_by_bitsandbytes():
    name = "EleutherAI/pythia-70m"
    assert not assert_holds(tiny.make_job(name, model__quantize="nf4"), dequantized(load_4bit(name)))


def test_a_t5_quantises_the_layers_that_transformers_does(tmp_path):
    tiny_t5.save_model(tmp_path, "1.1")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, quantization_config=in_4_bits())
    assert not assert_holds(tiny.make_job(tmp_path, model__quantize="nf4"), dequantized(model))


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", SAVED)
def test_a_checkpoint_of_bitsandbytes_loads_and_exports_dequantised(saved, tmp_path, monkeypatch, name):
    monkeypatch.setattr(tensors, "BLOCK_SIZE", 5000)
    job, model = tiny.make_job(saved(name)), tiny.load_torch(saved(name), torch.bfloat16)
    expected = dequantized(model)
    held_whole = assert_holds(job, expected)
    assert {*held_whole} == {each for each in expected if ".mlp." in each and name == "a layer skipped"}
    export_merged(job.tuned(job.initial_trainable()), tmp_path / "out")
    tiny.assert_identical(tiny.stored(tmp_path / "out"), dict(model.named_parameters()) | expected)
    exported = tiny.torch_logits(tiny.load_torch(tmp_path / "out"), IDS)
    np.testing.assert_allclose(tiny.base_logits(saved(name), IDS), exported, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def theirs(wide, tmp_path_factory):
    """The starting adapter, and the losses and answers of transformers, peft and bitsandbytes."""
    folder = tmp_path_factory.mktemp("adapter")
    config = peft.LoraConfig(r=8, lora_alpha=4, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(load_4bit(wide), config)
    tiny.randomise(model, seed=1).save_pretrained(folder)
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer, losses = torch.optim.AdamW(parameters, lr=qlora.RATE, weight_decay=0), []
    for _ in range(5):
        loss = tiny.torch_loss(model, qlora.SEQUENCES)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step(), optimizer.zero_grad()
        losses.append(loss.item())
    return folder, {
        "losses": losses,
        "answers": [tiny.torch_greedy(model, each, 8) for each in qlora.PROMPTS],
    }


def assert_same_steps(found, expected):
    print(f"losses differ by {np.abs(np.subtract(found['losses'], expected['losses'])).max():.1e}")
    np.testing.assert_allclose(found["losses"], expected["losses"], atol=1e-4, rtol=0)
    assert found["answers"] == expected["answers"]


@pytest.mark.slow
def test_five_steps_match_transformers_peft_and_bitsandbytes(wide, theirs):
    adapter, expected = theirs
    assert_same_steps(qlora.five_steps(wide, adapter, model__quantize="nf4"), expected)
    assert abs(qlora.five_steps(wide, adapter)["losses"][0] - expected["losses"][0]) > 1e-2


ON_EIGHT_DEVICES = """
import json, sys, qlora
meshes = {"mesh__fsdp": 8}, {"mesh__fsdp": 2, "mesh__tensor": 2, "mesh__context": 2}
print(json.dumps([qlora.five_steps(*sys.argv[1:], model__quantize="nf4", **mesh) for mesh in meshes]))
"""


@pytest.mark.slow
def test_five_steps_match_on_a_mesh_which_splits_the_codes(wide, theirs):
    adapter, expected = theirs
    ended = runs.python(ON_EIGHT_DEVICES, wide, adapter, with_torch=True, JAX_NUM_CPU_DEVICES="8")
    assert ended.returncode == 0, ended.stderr
    whole = sum(
        leaf.nbytes
        for leaf in jax.tree.leaves(tiny.make_job(wide, model__quantize="nf4").adapted.load_frozen())
    )
    for found in json.loads(ended.stdout.splitlines()[-1]):
        assert_same_steps(found, expected)
        assert found["bytes"] < whole / 4


@pytest.mark.slow
@pytest.mark.parametrize("remat", ["full", "dots", "none"])
def test_only_one_layer_is_ever_held_dequantised(tmp_path, remat):
    layers, sizes = 7, {"hidden_size": 256, "intermediate_size": 768}
    (tmp_path / "config.json").write_text(
        json.dumps(tiny.SHAPE | sizes | {"model_type": "llama", "num_hidden_layers": layers})
    )
    keys = {"model__max_length": 8, "train__rows_per_step": 2, "train__microbatches": 2}
    job = tiny.make_job(tmp_path, model__quantize="nf4", model__remat=remat, **keys)
    model = job.adapted.build(job.base.expected_spec, job.adapted.runtime)
    program = (
        sizing.trace(job.config, model, supervised_procedure(job.config.row_length, 8), None)
        .lower()
        .compile()
    )
    shapes = re.findall(r"f32\[([\d,]+)\]", program.as_text())
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) == 256 * 768


@pytest.mark.mostly_slow
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize(
    ("family", "keys"),
    [("llama", {}), ("llama", {"adapter__modules_to_save": "down_proj"}), ("gemma3", {})],
    ids=["lora", "a module trained whole", "with a vision tower"],
)
def test_both_exports_give_the_model_that_was_trained(tmp_path, capsys, family, keys):
    base = tiny.save_model(tmp_path / "base", family)
    job = tiny.make_job(base, model__quantize="nf4", adapter__targets="all-linear", **keys)
    trainable, frozen = tiny.load_weights(job)
    logits = tiny.jax_logits(job, trainable | frozen, IDS)
    export_adapter(job.tuned(trainable), tmp_path / "adapter")
    drift = export_merged(job.tuned(trainable), tmp_path / "merged")
    names = {"adapter": str(tmp_path / "adapter")}
    exec(re.search(r"(?s)```python\n(.*?)```", (tmp_path / "adapter/README.md").read_text())[1], names)
    for layer in names["model"].modules():
        layer.training |= isinstance(layer, bitsandbytes.nn.Linear4bit)
    for model in (names["model"], tiny.load_torch(tmp_path / "merged")):
        np.testing.assert_allclose(tiny.torch_logits(model, IDS), logits, atol=1e-4, rtol=0)
    np.testing.assert_allclose(tiny.base_logits(tmp_path / "adapter", IDS), logits, atol=1e-5, rtol=0)

    original, quantized = dict(tiny.load_torch(base).named_parameters()), dequantized(names["model"].unload())
    gap, size = (
        sum((original[name] - k * each).square().sum().item() for name, each in quantized.items())
        for k in (1, 0)
    )
    assert drift.gap == pytest.approx((gap / size) ** 0.5, rel=1e-3)
    assert f"differ from the original ones by {drift.gap:.1%}" in capsys.readouterr().out
    tiny.make_job(base, adapter__load_from=tmp_path / "adapter")
    assert "was trained on a 4-bit base" in capsys.readouterr().out


@pytest.mark.slow
def test_a_quantised_run_reopens_and_is_another_job_than_a_released_one(config, tmp_path):
    run = runs.train(config, tmp_path / "run", model__quantize="nf4")
    results = runs.results(run)
    assert 0.05 < results["export/quantization_gap"] < 0.15
    assert api.evaluate(run=run).scores["echo/loss"] == pytest.approx(results["echo/loss"], abs=1e-6)
    record = json.loads((run / "config.json").read_text())
    del record["model"]["quantize"]  # As a run from before that key has it.
    runs.edit_json(run / "config.json", **record)
    with pytest.raises(UserError, match=r"different job.*model\.quantize: 'none' -> 'nf4'"):
        runs.train(config, run, model__quantize="nf4", train__steps=6)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "compressed-tensors"}, "for compressed-tensors.*unquantised weights"),
        ({"quant_method": "gptq", "bits": 4}, "for gptq"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes int8"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes fp4"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "is not quantised, though"),
    ],
)
def test_other_quantised_checkpoints_are_refused(wide, tmp_path, quantization, message):
    folder = shutil.copytree(wide, tmp_path / "model")
    runs.edit_json(folder / "config.json", quantization_config=quantization)
    with pytest.raises(UserError, match=message):
        tiny.make_job(folder).adapted.load_frozen()


@pytest.mark.parametrize(
    "end", ["", ".absmax", ".nested_absmax", ".nested_quant_map", ".quant_state.bitsandbytes__nf4"]
)
@pytest.mark.parametrize("is_missing", [True, False])
def test_a_damaged_4_bit_matrix_is_refused_by_name(saved, tmp_path, end, is_missing):
    stored, name = tiny.stored(saved("nested")), "model.layers.1.mlp.up_proj.weight"
    cut = stored.pop(name + end)[1:].clone()
    shutil.copy(saved("nested") / "config.json", tmp_path)
    tiny.safetensors.torch.save_file(
        stored | ({} if is_missing else {name + end: cut}), tmp_path / "model.safetensors"
    )
    with pytest.raises(UserError, match=re.escape(name)):
        tiny.make_job(tmp_path).adapted.load_frozen()


def test_full_tuning_cannot_be_quantised(wide):
    with pytest.raises(UserError, match="is for frozen weights"):
        tiny.make_job(wide, model__quantize="nf4", adapter__kind="none")
