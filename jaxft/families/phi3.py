"""Phi-3, 3.5 and 4: Llama with fused projections, an optional window and LongRoPE."""

import dataclasses

from jaxft.families import llama
from jaxft.families.base import Family, ModelSettings
from jaxft.families.rope import read_rope, rope_parameters
from jaxft.models.spec import LayerKind, Spec

MODULES = llama.MODULES | {
    "layers.attention.qkv": "model.layers.{i}.self_attn.qkv_proj",
    "layers.mlp.up": "model.layers.{i}.mlp.gate_up_proj",
}


def read_spec(settings: ModelSettings) -> Spec:
    parameters = rope_parameters(settings)
    if parameters["rope_type"] in ("su", "yarn"):  # What the first checkpoints called LongRoPE.
        settings = settings.changed({"rope_scaling": parameters | {"rope_type": "longrope"}})
    shape = settings.shape()
    rope = read_rope(settings, shape["head_size"], fraction=1.0)
    return Spec(
        **shape,
        norm_epsilon=settings.get("rms_norm_eps", float),
        rope=dataclasses.replace(rope, restarts_decoding=rope.type == "longrope"),
        pattern=(LayerKind(settings.size("sliding_window", None)),),
        qkv="concatenated",
        mlp="gated_fused",
    )


# peft has no default targets for this family; these are the nearest to Llama's.
FAMILY = Family(read_spec, MODULES, lora_targets=("qkv_proj",), rope_types=("default", "longrope"))
