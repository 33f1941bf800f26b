"""Tiny transformers models with every tensor randomised, and jaxft's view of them."""

import re
import string

import jax
import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers
from sequences import VOCABULARY, sequence, supervised_procedure

from jaxft.adapters.peft_names import as_wrapped
from jaxft.commands import model_setup
from jaxft.config import loading
from jaxft.data.pack import pack
from jaxft.exports.tuned import Tuned
from jaxft.models.base import is_stacked
from jaxft.training import settings, step

torch.set_num_threads(1)  # Threads only slow a tiny model down.

CHATML = (
    "{% for m in messages %}{{ '<s>' + m.role + '\n' + m.content + '<end>' + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\n' }}{% endif %}"
)
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
# Without these a family's defaults would make a large model, or one with Mamba layers.
NEEDED = {
    name: {"head_dim": 16}
    for name in ("gemma2", "gemma3_text", "gemma3", "ministral", "ministral3", "mistral3")
} | {
    "granitemoehybrid": {
        "num_local_experts": 0,
        "shared_intermediate_size": 40,
        "mamba_n_heads": 2,
        "position_embedding_type": "rope",
    }
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
DELTA = {
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "full_attention_interval": 2,
}
NEEDED |= {
    "qwen3_moe": EXPERTS | {"num_experts": 6},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 6, "num_experts_per_tok": 3, "head_dim": 16, "sliding_window": 9},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 20},
    "gemma4_text": {
        "head_dim": 8,
        "global_head_dim": 16,
        "sliding_window": 9,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 24,  # Normalising a short vector magnifies rounding, in torch too.
    },
}
NEEDED["gemma4_unified_text"] = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 9}
TOWERS = {"gemma3": "gemma3_text", "mistral3": "ministral3"}
TOWERS |= {name: f"{name}_text" for name in ("gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe")}
BESIDE_TEXT = "vision_tower|multi_modal_projector|visual|embed_vision|vision_embedder|embed_audio"
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "head_dim": 4,
    "image_size": 8,
    "patch_size": 2,
}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
QWEN_VISION |= {"out_hidden_size": 32, "num_position_embeddings": 4}
UNIFIED_VISION = {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}
GEMMA4_VISION = VISION | {"num_key_value_heads": 2, "position_embedding_size": 4, "use_clipped_linears": True}


def auto_class(config):
    if config.model_type in ("mistral3", "qwen3_5", "qwen3_5_moe"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def make_tokenizer(template=CHATML):
    """One token a character. It adds BOS by itself, and pads with EOS."""
    names = ["<s>", "</s>", "<end>", "<unk>", *string.printable]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: i for i, name in enumerate(names)}, [], unk_token="<unk>")
    )
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(names[:4])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def byte_tokenizer(text):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<end>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([text], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHATML
    )


def randomise(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                is_scale = ("norm" in name and name.endswith("weight")) or name.endswith("scale")
                if model.config.model_type.startswith("qwen3_5") and "linear_attn" not in name:
                    is_scale = False  # These are stored less 1.
                mean = -4 if name.endswith("A_log") else is_scale  # So that a state lasts across chunks.
                parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.2 + mean)
                if model.config.model_type.startswith("gemma4") and name.endswith("k_norm.weight"):
                    parameter *= len(parameter) ** -0.5  # Gemma 4 leaves the scores' scale to this weight.
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar") and seed == 0:
                buffer.uniform_(0.6, 1.1, generator=generator)
    return model


def save_model(
    folder, model_type="llama", *, dtype=torch.float32, shard="1GB", template=CHATML, fused=False, **options
):
    """With `fused`, a layer's experts are saved as one tensor, as transformers holds them."""
    grouped = {} if model_type == "gpt_neox" else {"num_key_value_heads": 2}
    options = SHAPE | grouped | NEEDED.get(model_type, NEEDED.get(f"{model_type}_text", {})) | options
    if model_type == "granitemoehybrid":
        options["layer_types"] = ["attention"] * options["num_hidden_layers"]
    if model_type in TOWERS:
        options["model_type"] = options.pop("text_type", TOWERS[model_type])
        tied = options.setdefault("tie_word_embeddings", model_type.startswith("gemma"))
        vision = {"gemma4": GEMMA4_VISION, "qwen3_5": QWEN_VISION, "qwen3_5_moe": QWEN_VISION}
        vision["gemma4_unified"] = UNIFIED_VISION
        options = {
            "text_config": options,
            "vision_config": dict(vision.get(model_type, VISION)),
            "tie_word_embeddings": tied,
        }
        options |= {"mm_tokens_per_image": 4} if model_type == "gemma3" else {"image_token_index": VOCABULARY}
        options |= {"audio_config": {"audio_embed_dim": 8}} if model_type == "gemma4_unified" else {}
    config = transformers.AutoConfig.for_model(model_type, **options)
    model = randomise(auto_class(config).from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard, save_original_format=not fused)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def load_torch(folder, dtype=torch.float32, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    attention = "eager" if config.model_type in ("gemma2", "gpt_oss") else "sdpa"  # For the cap and sinks.
    if (
        config.get_text_config().to_dict().keys() & {"num_experts", "num_local_experts"}
        and dtype == torch.float64
    ):
        options["experts_implementation"] = "eager"
    model, report = auto_class(config).from_pretrained(
        folder, dtype=dtype, attn_implementation=attention, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model.eval()


def edit_tensors(folder, edit):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    edit(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def stored(folder):
    return {
        k: v
        for file in folder.glob("model*.safetensors")
        for k, v in safetensors.torch.load_file(file).items()
    }


def assert_identical(first, second):
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert tensor.dtype == second[name].dtype
        assert torch.equal(*(torch.atleast_1d(each).view(torch.uint8) for each in (tensor, second[name]))), (
            name
        )


class Job:
    """The parts that the commands build from one config, held together for a test."""

    def __init__(self, config):
        self.config, self.adapted = model_setup.open_model(config)
        self.base, self.lora = self.adapted.base, self.config.adapter.kind == "lora"

    model = property(lambda self: self.adapted.model)
    encoder = property(lambda self: self.base.example_encoder)
    packing = property(lambda self: settings.training_packing(self.config, self.adapted))

    def initial_trainable(self):
        return self.adapted.initial_trainable(self.config.seed)

    def generator(self, limit):
        return settings.make_generator(self.config, self.adapted, limit)

    def tuned(self, trainable):
        return Tuned(self.base, self.model, self.adapted.adapter, trainable)


def make_job(folder, **keys):
    """Keys are written with two underscores for the dot."""
    values = {"model.name": str(folder), "model.max_length": 128, "adapter.dropout": 0.0, "adapter.rank": 4}
    return Job(loading.resolve(values | {name.replace("__", "."): value for name, value in keys.items()}))


def make_step(model, optimizer):
    """The supervised step, on a batch that has an axis of microbatches."""
    whole = step.make_step(model, optimizer, supervised_procedure(8).differentiate).whole
    return lambda state, frozen, parts, rate, seed, done: whole(state, frozen, rate, parts, seed, done)


def load_weights(job, *, random_adapter=True):
    """Returns the trainable and the frozen weights."""
    trainable = job.initial_trainable()
    if job.config.adapter.kind != "none" and random_adapter:
        generator = np.random.default_rng(1)
        trainable = {
            path: jax.device_put(generator.normal(0, 0.1, value.shape).astype(np.float32), value.sharding)
            for path, value in trainable.items()
        }
    return trainable, job.adapted.load_frozen()


def batch_logits(model, weights, batch):
    @jax.jit
    def forward(weights, batch):
        bound = model.bind(weights)
        return bound.logits(bound(batch.tokens, batch.positions, batch.visible_until)[0])

    return np.asarray(forward(weights, batch))


def target_logits(model, weights, batch):
    @jax.jit
    def forward(weights, batch):
        bound = model.bind(weights)
        return bound.logits(bound.target_states(batch, None))

    return np.asarray(forward(weights, batch))[batch.target_weight > 0]


def jax_logits(job, weights, ids):
    return batch_logits(job.model, weights, pack([sequence(ids)], [[[0]]], len(ids), 1)[0])[0]


def torch_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def torch_loss(model, sequences):
    """The mean over all target tokens, with each sequence run by itself."""
    total = 0
    for ids, trained in sequences:
        ids = torch.tensor(ids, dtype=torch.long)
        losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        total = total + losses[torch.tensor(trained[1:])].sum()
    return total / sum(int(trained[1:].sum()) for _, trained in sequences)


def assert_gradients_match(gradients, names, model):
    """Every trainable tensor of the PyTorch model must have its twin."""
    expected = {
        name.replace(".default", ""): p.grad
        for name, p in model.named_parameters()
        if p.requires_grad and not re.search(BESIDE_TEXT, name)
    }
    found = {
        name.replace("embed_out", "lm_head"): np.asarray(layer)
        for path, gradient in gradients.items()
        for name, layer in zip(names(path), gradient if is_stacked(path) else [gradient], strict=True)
    }
    for name, layer in as_wrapped(found).items():
        layer = layer.swapaxes(1, 2) if model.config.model_type == "gpt_oss" and layer.ndim == 3 else layer
        np.testing.assert_allclose(layer, expected.pop(name), atol=1e-4, rtol=0, err_msg=name)
    assert not expected


def torch_greedy(model, prompt, count, stop=()):
    ids = torch.tensor([prompt])
    config = transformers.GenerationConfig(
        max_new_tokens=count, do_sample=False, eos_token_id=list(stop) or VOCABULARY + 99, pad_token_id=0
    )
    output = model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=config)
    return [token for token in output[0, len(prompt) :].tolist() if token not in stop]


def base_logits(folder, ids, **keys):
    job = make_job(folder, **keys)
    trainable, frozen = load_weights(job, random_adapter=False)
    return jax_logits(job, trainable | frozen, ids)


def microbatches(batch, count=1):
    return jax.tree.map(lambda array: array.reshape(count, -1, *array.shape[1:]), batch)
