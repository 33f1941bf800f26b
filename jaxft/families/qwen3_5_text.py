"""Qwen3.5's text model: three gated delta layers to each one of gated attention."""

from jaxft.families import qwen3
from jaxft.families.base import FULL, Family, ModelSettings
from jaxft.families.rope import read_rope
from jaxft.models.spec import Delta, LayerKind, Spec

_LINEAR, _DELTA = "linear_attention", "model.layers.{i}.linear_attn"
MODULES = qwen3.MODULES | {
    "layers.delta": _DELTA,
    "layers.delta.qkv": f"{_DELTA}.in_proj_qkv",
    "layers.delta.gate": f"{_DELTA}.in_proj_z",
    "layers.delta.strength": f"{_DELTA}.in_proj_b",
    "layers.delta.step": f"{_DELTA}.in_proj_a",
    "layers.delta.convolution": f"{_DELTA}.conv1d",
    "layers.delta.norm": f"{_DELTA}.norm",
    "layers.delta.output": f"{_DELTA}.out_proj",
}


def read_spec(settings: ModelSettings) -> Spec:
    delta = Delta(
        key_heads=settings.size("linear_num_key_heads"),
        value_heads=settings.size("linear_num_value_heads"),
        key_size=settings.size("linear_key_head_dim"),
        value_size=settings.size("linear_value_head_dim"),
        taps=settings.size("linear_conv_kernel_dim"),
    )
    if delta.value_heads % delta.key_heads:
        raise settings.refuse("linear_num_key_heads", f"It must divide the {delta.value_heads} value heads.")
    if delta.taps < 2:
        raise settings.refuse("linear_conv_kernel_dim", "It must be at least 2.")
    shape, period = settings.shape(), settings.size("full_attention_interval", 4)
    types = settings.each_layer(
        "layer_types", (FULL, _LINEAR), lambda n: _LINEAR if (n + 1) % period else FULL
    )
    bias = settings.get("attention_bias", bool, False)
    return Spec(
        **shape,
        norm="rms_plus_one",
        norm_epsilon=settings.get("rms_norm_eps", float),
        # Its RoPE has three axes for images. Text moves along all of them at once, which is the usual one.
        rope=read_rope(settings, shape["head_size"], fraction=0.25),
        pattern=tuple(LayerKind().having(delta=delta if each == _LINEAR else None) for each in types),
        head_norm="each",
        gates_attention=True,
        qkv_bias=bias,
        output_bias=bias,
    )


# peft has no default targets for this family; these reach every layer.
FAMILY = Family(
    read_spec,
    MODULES,
    lora_targets=("q_proj", "v_proj", "in_proj_qkv"),
    old_prefixes={"model.language_model.": "model."},
    untouched=("visual", "mtp"),
)
