"""Qwen3.5's text model with experts, beside one that all tokens share."""

import dataclasses

from jaxft.families import qwen3_5_text, qwen3_moe
from jaxft.families.base import ModelSettings
from jaxft.models.spec import Spec

MODULES = (qwen3_5_text.MODULES | qwen3_moe.EXPERT_MODULES) | {
    "layers.mlp.gate": "model.layers.{i}.mlp.shared_expert.gate_proj",
    "layers.mlp.up": "model.layers.{i}.mlp.shared_expert.up_proj",
    "layers.mlp.down": "model.layers.{i}.mlp.shared_expert.down_proj",
    "layers.mixture.shared_gate": "model.layers.{i}.mlp.shared_expert_gate",
}


def read_spec(settings: ModelSettings) -> Spec:
    shared = settings.changed({"intermediate_size": settings.size("shared_expert_intermediate_size")})
    experts = settings.experts("moe_intermediate_size", beside="gated")
    return dataclasses.replace(qwen3_5_text.read_spec(shared), experts=experts)


FAMILY = dataclasses.replace(qwen3_5_text.FAMILY, read_spec=read_spec, modules=MODULES)
