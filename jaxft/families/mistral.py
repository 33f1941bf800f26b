"""Mistral: Llama without biases, with a sliding window."""

from jaxft.families import llama
from jaxft.families.base import Family, ModelSettings
from jaxft.families.rope import read_rope
from jaxft.models.spec import Spec


def read_spec(settings: ModelSettings) -> Spec:
    if settings.get("layer_types", list, None):
        raise settings.refuse("layer_types", "Supported: one kind of attention in all layers.")
    shape = settings.shape()
    return Spec(
        **shape,
        norm_epsilon=settings.get("rms_norm_eps", float),
        rope=read_rope(settings, shape["head_size"]),
        window=settings.size("sliding_window", None),
    )


FAMILY = Family(read_spec, llama.MODULES, lora_targets=("q_proj", "v_proj"))
