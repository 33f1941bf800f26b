"""`adapter.starts_at` against peft's activated LoRA."""

import gc
import json
import weakref

import activated
import hybrids
import numpy as np
import peft
import pytest
import runs
import tiny
import tiny_t5
import torch
from activated import MARKER_IDS, Questions, Run

from jaxft.errors import UserError
from jaxft.exports.peft import export_adapter
from jaxft.training import constant_prefixes
from jaxft.training.store import Store

LONG = {"model__max_length": 700, "task": Questions(lengths=(0, 40, 300, 600))}


def in_peft(run, folder):
    export_adapter(run.job.tuned(run.trainable), folder)
    return peft.PeftModel.from_pretrained(
        tiny.load_torch(run.job.base.source.folder), folder, is_trainable=True
    )


def peft_loss(model, sequences):
    total = 0
    for ids, trained in sequences:
        ids = torch.tensor(ids, dtype=torch.long)
        logits = model(input_ids=ids[None]).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[
            trained[1:].copy()
        ].sum()
    return total / sum(int(trained.sum()) for _, trained in sequences)


def assert_as_in_peft(run, folder):
    reference = in_peft(run, folder)
    assert reference.peft_config["default"].alora_invocation_tokens == MARKER_IDS
    optimizer = torch.optim.AdamW(reference.parameters(), activated.RATE, weight_decay=0)
    losses, examples = run.train()
    for done, (loss, sequences) in enumerate(zip(losses, examples, strict=True)):
        expected = peft_loss(reference, sequences)
        assert loss == pytest.approx(expected.item(), abs=1e-4), done
        optimizer.zero_grad()
        expected.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
    assert len(losses) == 5
    return reference


def test_five_steps_and_then_the_answers_are_those_of_peft(llama, tmp_path):
    run = Run(llama, **LONG)
    reference = assert_as_in_peft(run, tmp_path / "adapter").eval()
    assert run.constant.row_length < 200 and len(run.constant.prefixes) == 4
    prompts, stops = [*run.prompts, [7, 8, 9]], [1, 2]  # The last lacks the marker.
    answers = run.job.generator(5)(run.frozen | run.trainable, run.marker.mark(prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        found = reference.generate(
            input_ids=torch.tensor([prompt]), max_new_tokens=5, do_sample=False, eos_token_id=stops
        )
        assert answer == [token for token in found[0, len(prompt) :].tolist() if token not in stops]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "keys"),
    [
        ("gemma2", {"sliding_window": 12, "attn_logit_softcapping": 2.0}, {}),
        ("gpt_neox", {}, {"adapter__targets": "dense", "data__packing": "flat"}),
        ("llama", {}, {"data__packing": "none", "train__rows_per_step": 3, "train__microbatches": 2}),
        ("mistral", {"sliding_window": 200}, LONG | {"model__attention": "pallas_gpu"}),
        ("llama", {}, LONG | {"model__attention": "pallas_tpu"}),
        ("qwen3_5_moe", {}, LONG | {"train__prefix_memory": 0, "train__microbatches": 2}),
        ("gemma4", hybrids.OPTIONS["gemma4"], {}),
        ("gpt_oss", {}, {"model__attention": "pallas_gpu"}),
    ],
)
def test_other_families_packings_and_backends(tmp_path, family, options, keys):
    assert_as_in_peft(
        Run(tiny.save_model(tmp_path / "base", family, **options), **keys), tmp_path / "adapter"
    )


@pytest.mark.slow
def test_a_rope_that_depends_on_length_leaves_nothing_to_store(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    run = Run(tiny.save_model(tmp_path / "base", rope_parameters=rope, max_position_embeddings=32))
    export_adapter(run.job.tuned(run.trainable), tmp_path / "adapter")
    (loss, *_), (sequences, *_) = run.train()
    total = 0
    for sequence in sequences:  # transformers remembers the longest input, so each gets a new model.
        reference = peft.PeftModel.from_pretrained(tiny.load_torch(tmp_path / "base"), tmp_path / "adapter")
        total += peft_loss(reference, [sequence]).item() * sequence.trained.sum()
    assert loss == pytest.approx(total / sum(each.trained.sum() for each in sequences), abs=1e-4)
    assert run.constant.stored_tokens() == 0


@pytest.mark.slow
def test_no_bit_depends_on_where_the_prefixes_are_kept(llama, monkeypatch):
    computed, compute, losses, counts = [], Store._compute, [], []

    def counting(self, weights, prefixes):
        computed.extend(prefixes)
        compute(self, weights, prefixes)

    monkeypatch.setattr(Store, "_compute", counting)
    keys = {
        "task": Questions(lengths=tuple(range(260, 272))),
        "model__max_length": 300,
        "adapter__dropout": 0.1,
    }
    for memory, on_host in ((None, 2**30), (0, 2**30), (0, 0)):
        monkeypatch.setattr(constant_prefixes, "host_bytes", lambda on_host=on_host: on_host)
        run = Run(llama, train__prefix_memory=memory, train__microbatches=2, train__steps=30, **keys)
        losses.append(run.train()[0])
        counts.append((len(computed), len(set(computed)), bool(run.runner.step.store._on_host)))
        computed.clear()
    assert losses[0] == losses[1] == losses[2]
    assert counts[:2] == [(12, 12, False), (12, 12, True)] and counts[2][0] > 12


def test_the_pool_is_freed_with_its_runner_and_waits_for_no_garbage_collection(llama):
    run = Run(llama)
    run.train()
    store = weakref.ref(run.runner.step.store)
    gc.disable()
    try:
        del run.runner
        assert store() is None
    finally:
        gc.enable()


ON_A_MESH = """
import json, sys, activated
def result(**mesh):
    run = activated.Run(sys.argv[1], adapter__dropout=0.1, train__rows_per_step=4, **mesh)
    return run.train()[0], run.answers()
meshes = [
    {"mesh__fsdp": 8},
    {"mesh__fsdp": 2, "mesh__tensor": 2, "mesh__context": 2}
    | {"train__prefix_memory": 0, "train__microbatches": 2},
]
print(json.dumps([result(**mesh) for mesh in meshes]))
"""


@pytest.mark.slow
def test_a_mesh_gives_the_losses_and_answers_of_one_device(llama):
    ended = runs.python(ON_A_MESH, llama, with_torch=True, JAX_NUM_CPU_DEVICES="8")
    assert ended.returncode == 0, ended.stderr
    run = Run(llama, adapter__dropout=0.1, train__rows_per_step=4)
    expected = run.train()[0]
    for losses, answers in json.loads(ended.stdout.splitlines()[-1]):
        np.testing.assert_allclose(losses, expected, atol=1e-5, rtol=0)
        assert answers == run.answers()


def test_an_adapter_from_peft_brings_its_marker(llama, tmp_path):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", alora_invocation_tokens=MARKER_IDS, init_lora_weights=False
    )
    peft.get_peft_model(tiny.load_torch(llama), config).save_pretrained(tmp_path)
    job = tiny.make_job(tmp_path)
    assert (job.config.adapter.starts_at, job.adapted.adapter.marker.tokens) == ("Q:", tuple(MARKER_IDS))
    with pytest.raises(UserError, match="the adapter that is loaded starts at 'Q:'"):
        tiny.make_job(tmp_path, adapter__starts_at="A:")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"adapter__kind": "prefix"}, "is for LoRA"),
        ({"adapter__kind": "none"}, "is for LoRA"),
        ({"adapter__targets": "embed_tokens,q_proj"}, "the embedding in adapter.targets would change"),
        ({"adapter__targets": "lm_head"}, "Take the head out"),
        ({"adapter__modules_to_save": "input_layernorm"}, "modules_to_save .* would change"),
        ({"model__special_tokens": "<new>"}, "rows of tokens would change"),
    ],
)
def test_what_would_change_the_prefix_is_refused(llama, keys, message):
    with pytest.raises(UserError, match=message):
        tiny.make_job(llama, **{"adapter__starts_at": "Q:"} | keys)


def test_a_t5_is_refused(tmp_path):
    with pytest.raises(UserError, match="is for decoders"):
        tiny.make_job(tiny_t5.save_model(tmp_path), adapter__starts_at="Q:")
