"""Qwen2 and Qwen2.5: Llama with biases on the query, key and value, but none on the output."""

from jaxft.families import llama
from jaxft.families.base import Family, ModelSettings
from jaxft.families.rope import read_rope
from jaxft.models.spec import Spec


def read_window(settings: ModelSettings) -> int | None:
    """The sliding window's size, or None. Most checkpoints name a window and switch it off."""
    if not settings.get("use_sliding_window", bool, False):
        return None
    first, layers = settings.get("max_window_layers", int), settings.size("num_hidden_layers")
    sliding = {index >= first for index in range(layers)}
    if kinds := settings.get("layer_types", list, None):
        sliding = {kind == "sliding_attention" for kind in kinds}
    if len(sliding) > 1:
        raise settings.refuse("use_sliding_window", "Supported: a window in all layers, or in none.")
    return settings.size("sliding_window", None) if True in sliding else None


def read_spec(settings: ModelSettings) -> Spec:
    shape = settings.shape()
    return Spec(
        **shape,
        norm_epsilon=settings.get("rms_norm_eps", float),
        rope=read_rope(settings, shape["head_size"]),
        window=read_window(settings),
        qkv_bias=True,
    )


FAMILY = Family(read_spec, llama.MODULES, lora_targets=("q_proj", "v_proj"))
