"""GPT-NeoX and Pythia: LayerNorm, a parallel residual, partial rotary, and q, k and v interleaved by head."""

from jaxft.families.base import Family, ModelSettings
from jaxft.families.rope import read_rope
from jaxft.models.spec import Spec

MODULES = {
    "embedding": "gpt_neox.embed_in",
    "layers.attention_norm": "gpt_neox.layers.{i}.input_layernorm",
    "layers.attention.qkv": "gpt_neox.layers.{i}.attention.query_key_value",
    "layers.attention.output": "gpt_neox.layers.{i}.attention.dense",
    "layers.mlp_norm": "gpt_neox.layers.{i}.post_attention_layernorm",
    "layers.mlp.up": "gpt_neox.layers.{i}.mlp.dense_h_to_4h",
    "layers.mlp.down": "gpt_neox.layers.{i}.mlp.dense_4h_to_h",
    "final_norm": "gpt_neox.final_layer_norm",
    "head": "embed_out",
}
OLD_ROPE_KEYS = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def read_spec(settings: ModelSettings) -> Spec:
    # transformers reads none of these for this family, and takes the RoPE keys by their old names only.
    settings = settings.changed(dict.fromkeys(("num_key_value_heads", "head_dim", "pad_token_id")))
    settings = settings.changed({new: settings.values.get(old) for new, old in OLD_ROPE_KEYS.items()})
    shape, bias = settings.shape(), settings.get("attention_bias", bool, True)
    return Spec(
        **shape,
        norm="layer",
        norm_epsilon=settings.get("layer_norm_eps", float),
        rope=read_rope(settings, shape["head_size"], fraction=0.25),
        qkv="interleaved",
        mlp="plain",
        residual="parallel" if settings.get("use_parallel_residual", bool, True) else "serial",
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=True,
    )


# These models were trained in float16, and need its three further bits.
FAMILY = Family(
    read_spec,
    MODULES,
    lora_targets=("query_key_value",),
    old_rope_keys=OLD_ROPE_KEYS,
    unsafe_dtypes=("bfloat16",),
)
