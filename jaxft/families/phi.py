"""Phi-1, 1.5 and 2: one LayerNorm feeds both attention and the MLP, and every projection has a bias."""

from jaxft.families import llama
from jaxft.families.base import Family, ModelSettings
from jaxft.families.rope import read_rope
from jaxft.models.spec import Spec

MODULES = llama.MODULES | {
    "layers.attention.query_norm": "model.layers.{i}.self_attn.q_layernorm",
    "layers.attention.key_norm": "model.layers.{i}.self_attn.k_layernorm",
    "layers.attention.output": "model.layers.{i}.self_attn.dense",
    "layers.mlp.up": "model.layers.{i}.mlp.fc1",
    "layers.mlp.down": "model.layers.{i}.mlp.fc2",
    "final_norm": "model.final_layernorm",
}


def read_spec(settings: ModelSettings) -> Spec:
    shape = settings.shape()
    return Spec(
        **shape,
        norm="layer",
        norm_epsilon=settings.get("layer_norm_eps", float),
        rope=read_rope(settings, shape["head_size"], fraction=0.5),
        head_norm="each" if settings.get("qk_layernorm", bool, False) else "none",
        mlp="plain",
        residual="parallel_one_norm",
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        head_bias=True,
    )


FAMILY = Family(read_spec, MODULES, lora_targets=("q_proj", "v_proj", "fc1", "fc2"))
