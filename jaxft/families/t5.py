"""T5 v1.0, v1.1 and Flan-T5."""

from jaxft.families.architectures import EncoderDecoder
from jaxft.families.base import Family, ModelSettings
from jaxft.models.layers import ACTIVATIONS
from jaxft.models.rope import Rope
from jaxft.models.spec import Spec

_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "output": "o"}
_BIAS = "block.0.layer.0.SelfAttention.relative_attention_bias"


def _modules(mlp: dict[str, str]) -> dict[str, str]:
    modules = {"embedding": "shared", "head": "lm_head"}
    modules |= {"encoder_norm": "encoder.final_layer_norm", "final_norm": "decoder.final_layer_norm"}
    modules |= {"encoder_bias": f"encoder.{_BIAS}", "decoder_bias": f"decoder.{_BIAS}"}
    own, cross = ("attention", "SelfAttention", _PROJECTIONS), ("cross", "EncDecAttention", _PROJECTIONS)
    dense = "mlp", "DenseReluDense", mlp | {"down": "wo"}
    stacks = ("encoder_layers", "encoder", (own, dense)), ("layers", "decoder", (own, cross, dense))
    for stack, name, parts in stacks:
        for number, (part, module, linears) in enumerate(parts):
            start = f"{name}.block.{{i}}.layer.{number}"
            modules[f"{stack}.{part}_norm"] = f"{start}.layer_norm"
            for ours, theirs in linears.items():
                modules[f"{stack}.{part}.{ours}"] = f"{start}.{module}.{theirs}"
    return modules


def _feed_forward(settings: ModelSettings) -> tuple[bool, str]:
    """Whether the MLP is gated, and the name of its activation."""
    kind = settings.get("feed_forward_proj", str)
    implied = "gelu_new" if kind == "gated-gelu" else kind.split("-")[-1]
    activation = settings.get("dense_act_fn", str, implied)
    if activation not in ACTIVATIONS:
        raise settings.refuse("feed_forward_proj", f"Supported, gated or not: {', '.join(ACTIVATIONS)}.")
    return settings.get("is_gated_act", bool, kind.startswith("gated-")), activation


def read_spec(settings: ModelSettings) -> Spec:
    (is_gated, activation), heads = _feed_forward(settings), settings.size("num_heads")
    encoder_layers = settings.size("num_layers")
    buckets = settings.size("relative_attention_num_buckets")
    reach = settings.size("relative_attention_max_distance")
    if not 4 <= buckets < 2 * reach:
        raise settings.refuse("relative_attention_num_buckets", f"It must be from 4 to below {2 * reach}.")
    return Spec(
        vocabulary=settings.size("vocab_size"),
        width=settings.size("d_model"),
        layers=settings.size("num_decoder_layers", encoder_layers),
        encoder_layers=encoder_layers,
        heads=heads,
        key_value_heads=heads,
        head_size=settings.size("d_kv"),
        mlp_width=settings.size("d_ff"),
        mlp="gated" if is_gated else "plain",
        activation=activation,
        norm_epsilon=settings.get("layer_norm_epsilon", float),
        rope=Rope(size=0, base=1, original_length=2**31 - 1),
        # transformers writes the flag as true for every T5, so a stored head of its own is what unties it.
        tied=True,
        scales_output=settings.get(
            "scale_decoder_outputs", bool, settings.get("tie_word_embeddings", bool, True)
        ),
        buckets=buckets,
        bucket_reach=reach,
        start_token=settings.get("decoder_start_token_id", int, settings.get("pad_token_id", int, 0)),
    )


def _modules_for(settings: ModelSettings) -> dict[str, str]:
    return _modules({"gate": "wi_0", "up": "wi_1"} if _feed_forward(settings)[0] else {"up": "wi"})


# Its activations overflow float16.
FAMILY = Family(
    read_spec,
    {},
    architecture=EncoderDecoder(),
    lora_targets=("q", "v"),
    rope_types=(),
    unsafe_dtypes=("float16",),
    modules_for=_modules_for,
    never_quantized=("encoder_layers.mlp.down", "layers.mlp.down"),
)
