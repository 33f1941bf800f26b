"""Models that need no download: a real model's shape, a byte tokenizer and random weights."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import tokenizers
import transformers
from jax.sharding import AbstractMesh

from jaxft.attention.dispatch import xla_kernel
from jaxft.hf import tensors
from jaxft.hf.base_model import BaseModel
from jaxft.hf.hub import find_model
from jaxft.models.decoder import Decoder
from jaxft.models.spec import Runtime
from jaxft.system import storage

_KEYS = (
    "model_type",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES: dict[str, dict[str, Any]] = {
    name: dict(zip(_KEYS, values, strict=True), max_position_embeddings=131072)
    for name, values in {
        "tiny": ("llama", 64, 2, 4, 2, 128, 512, False),
        "smollm2-135m": ("llama", 576, 30, 9, 3, 1536, 49152, True),
        "qwen2.5-1.5b": ("qwen2", 1536, 28, 12, 2, 8960, 151936, True),
        "qwen2.5-7b": ("qwen2", 3584, 28, 28, 4, 18944, 152064, False),
        "qwen2.5-32b": ("qwen2", 5120, 64, 40, 8, 27648, 152064, False),
        "llama-3-8b": ("llama", 4096, 32, 32, 8, 14336, 128256, False),
        "llama-3-70b": ("llama", 8192, 80, 64, 8, 28672, 128256, False),
    }.items()
}


def write_model(folder: Path, config: dict[str, Any]) -> Path:
    """Everything but the weights."""
    storage.write_json(folder / "config.json", config)
    names = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: n for n, name in enumerate(names)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    return folder


def write_random_model(folder: Path, shape: str) -> Path:
    """Its weights are cut from one pool at random places, since drawing billions of numbers takes minutes."""
    base = BaseModel(find_model(str(write_model(folder, SHAPES[shape]))))
    # Only shapes are wanted, and this process must leave the devices to the two sides.
    mesh: Any = AbstractMesh((1, 1, 1, 1), ("data", "fsdp", "context", "tensor"))
    shapes = base.expected_shapes(Decoder(base.declared_spec, Runtime(mesh, None, xla_kernel("cpu"))))
    generator, size = np.random.default_rng(0), tensors.BLOCK_SIZE
    pool = (0.02 * generator.standard_normal(2 * size, np.float32)).astype(jnp.bfloat16)

    def blocks(name: str, count: int) -> Iterator[np.ndarray]:
        for done in range(0, count, size):
            start = generator.integers(size)
            block = pool[start : start + min(size, count - done)]
            yield (block + 1).astype(pool.dtype) if name.endswith("norm.weight") else block

    tensors.write_folder(
        folder,
        (
            tensors.Pending(name, shape, pool.dtype, blocks(name, math.prod(shape)))
            for name, shape in shapes.items()
        ),
    )
    return folder
