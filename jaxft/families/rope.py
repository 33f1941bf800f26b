"""RoPE in `config.json`: reading it, and writing `model.rope` into it.

transformers 4 spells it `rope_theta` and `rope_scaling`, and 5 `rope_parameters`. The model is built from the
rewritten values and the export stores them, so the two cannot disagree.
"""

import dataclasses
import math
from typing import Any

from jaxft.config.keys import RopeConfig
from jaxft.errors import UserError
from jaxft.families.base import FULL, SLIDING, Family, ModelSettings
from jaxft.models.rope import TYPES, Rope

_LIMIT, _ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"


def rope_parameters(settings: ModelSettings) -> dict[str, Any]:
    """The RoPE settings in transformers 5's spelling, with its order of precedence.

    Where they are given for each type of layer, these are those of the layers without a window.
    """
    given, scaling = settings.get("rope_parameters", dict, {}), settings.get("rope_scaling", dict, {})
    given = _of_layers(settings, FULL) | scaling if given.keys() & {FULL, SLIDING} else scaling or given
    parameters = {name: value for name, value in given.items() if value is not None}
    parameters.setdefault("rope_type", parameters.pop("type", "default"))
    parameters.setdefault("rope_theta", settings.get("rope_theta", float, 10_000.0))
    return parameters


def _of_layers(settings: ModelSettings, layer_type: str) -> dict[str, Any]:
    return ModelSettings(settings.get("rope_parameters", dict, {}), settings.source).get(layer_type, dict, {})


def _sliding_parameters(settings: ModelSettings, base_key: str) -> dict[str, Any]:
    return {"rope_theta": settings.positive(base_key)} | (
        _of_layers(settings, SLIDING) or {"rope_type": "default"}
    )


def read_sliding_rope(settings: ModelSettings, head_size: int, base_key: str) -> Rope:
    """The RoPE of the layers with a window, in a family where it is their own."""
    parameters = _sliding_parameters(settings, base_key)
    rope = read_rope(settings.changed({"rope_parameters": parameters, "rope_scaling": None}), head_size)
    if rope.type in ("dynamic", "longrope"):
        raise settings.refuse("rope_parameters", "The RoPE of layers with a window cannot depend on length.")
    return rope


def read_rope_of(settings: ModelSettings, layer_type: str, head_size: int) -> Rope:
    """The RoPE of one type of layer, in a family whose files always give one for each."""
    parameters = ModelSettings(_of_layers(settings, layer_type), f"{settings.source}, RoPE of {layer_type}")
    base, kind = parameters.positive("rope_theta"), parameters.get("rope_type", str, "default")
    rope = Rope(size=head_size, base=base, original_length=settings.size(_LIMIT))
    if kind == "default":
        return rope
    if kind != "proportional":
        raise parameters.refuse("rope_type", "Supported in this family: default, proportional.")
    turning = int(parameters.positive("partial_rotary_factor", 1.0) * head_size // 2)
    return dataclasses.replace(rope, type=kind, factor=parameters.positive("factor", 1.0), turning=turning)


def read_rope(settings: ModelSettings, head_size: int, fraction: float | None = None) -> Rope:
    """Reads the model's RoPE from its settings.

    `fraction` is the default share of a head that rotates; None in families that always rotate all.
    """
    parameters = ModelSettings(rope_parameters(settings), f"{settings.source}, RoPE")
    kind = parameters.get("rope_type", str)
    if kind not in TYPES:
        raise parameters.refuse("rope_type", f"Supported: {', '.join(TYPES)}.")
    share = settings.get("partial_rotary_factor", float, fraction or 1.0)
    share = parameters.get("partial_rotary_factor", float, share)
    size = int(head_size * share)
    if size % 2 or not 0 < size <= head_size or (fraction is None and share != 1):
        raise UserError(
            f"{settings.source}: this family cannot rotate {share} of a head of size {head_size}."
        )
    limit = original = settings.size(_LIMIT)
    if kind in ("yarn", "llama3", "longrope"):
        original = settings.size(_ORIGINAL, parameters.size(_ORIGINAL, limit))
    fields: dict[str, Any] = {}
    if kind in ("yarn", "longrope"):
        fields["factor"] = parameters.get("factor", float, limit / original)
        scale = _attention_factor(parameters, fields["factor"], original)
        fields["attention_factor"] = parameters.get("attention_factor", float, scale)
    elif kind != "default":
        fields["factor"] = parameters.get("factor", float)
    if kind == "yarn":
        fields["beta_fast"] = parameters.get("beta_fast", float, 0) or 32.0
        fields["beta_slow"] = parameters.get("beta_slow", float, 0) or 1.0
        fields["truncate"] = parameters.get("truncate", bool, True)
    if kind == "llama3":
        fields |= {name: parameters.get(name, float) for name in ("low_freq_factor", "high_freq_factor")}
    for name in ("short_factor", "long_factor") if kind == "longrope" else ():
        fields[name] = tuple(parameters.get(name, list))
        if len(fields[name]) != size // 2:
            raise parameters.refuse(name, f"It must hold {size // 2} numbers.")
    base = parameters.get("rope_theta", float)
    return Rope(size=size, base=base, original_length=original, type=kind, **fields)


def _attention_factor(parameters: ModelSettings, factor: float, original_length: int) -> float:
    if factor <= 1:
        return 1.0
    if parameters.values["rope_type"] == "longrope":
        return math.sqrt(1 + math.log(factor) / math.log(original_length))
    above, below = (parameters.get(name, float, 0) for name in ("mscale", "mscale_all_dim"))
    above, below = (above, below) if above and below else (1, 0)
    return (1 + above * math.log(factor) / 10) / (1 + below * math.log(factor) / 10)


def apply_rope(family: Family, settings: ModelSettings, config: RopeConfig, length: int) -> ModelSettings:
    """Rewrites the settings to reach `length` by `config`, in the spellings of both transformers 4 and 5."""
    spec, values = family.read_spec(settings), dict(settings.values)
    if not (spec.rope.size and family.rope_types):
        if config != RopeConfig():
            cause = (
                "'s RoPE cannot be changed"
                if spec.rope.size
                else " has no RoPE. It takes any length as it is"
            )
            raise UserError(f"model.rope is set, but this model{cause}.")
        return settings
    rope, limit = spec.rope, settings.size(_LIMIT)
    scaling = rope_parameters(settings) | {"rope_type": rope.type}
    share_key = family.old_rope_keys.get("partial_rotary_factor", "partial_rotary_factor")
    share = scaling.pop("partial_rotary_factor", None) or values.get(share_key)
    del scaling["rope_theta"]
    if config.type in ("", "none"):
        if config.factor or config.long_factor:
            raise UserError(
                "model.rope.factor and long_factor need a model.rope.type that scales, such as yarn."
            )
        if (config.type or config.base) and length > limit and rope.type != "dynamic":
            limit = length
            if rope.type in ("yarn", "longrope"):  # Left out, these would follow the new limit.
                scaling |= {"factor": rope.factor, _ORIGINAL: rope.original_length}
    else:
        if config.type not in family.rope_types:
            choices = ", ".join(kind.replace("default", "none") for kind in family.rope_types)
            raise UserError(
                f"transformers cannot run this family with model.rope.type={config.type}. Use: {choices}."
            )
        original = round(limit / rope.factor) if rope.type == "linear" else rope.original_length
        kept = {name: scaling[name] for name in scaling if rope.type == config.type or "mrope" in name}
        scaling = _scaling(config, rope, kept, original, length)
        # Dynamic scaling starts at the limit, so that must stay. Past it transformers runs all the same.
        limit = original if config.type == "dynamic" else max(length, round(original * scaling["factor"]))
        if _ORIGINAL in values or config.type == "longrope":
            values[_ORIGINAL] = original
    values[_LIMIT] = limit
    if spec.experts:  # Mixtral leaves this null, and transformers then cannot scale its RoPE.
        values["head_dim"] = spec.head_size
    shared = {"rope_theta": config.base or rope.base} | ({"partial_rotary_factor": share} if share else {})
    old_keys = family.old_rope_keys
    values |= shared | {old_keys[name]: shared[name] for name in shared.keys() & old_keys}
    values |= {"rope_parameters": scaling | shared, "rope_scaling": _old_spelling(scaling, values)}
    if base_key := family.sliding_base_key:
        sliding = _sliding_parameters(settings, base_key)
        if base_key == "rope_theta" and config.base:  # transformers 4 has one base for both kinds of layers.
            sliding["rope_theta"] = config.base
        values.setdefault(base_key, sliding["rope_theta"])
        values["rope_parameters"] = {FULL: values["rope_parameters"], SLIDING: sliding}
    return settings.changed(values)


def trained_length(settings: ModelSettings, rope: Rope) -> int:
    """The length up to which the settings are meant to work."""
    reach = rope.original_length * rope.factor if rope.type in ("dynamic", "yarn") else 0
    return max(settings.size(_LIMIT), round(reach)) if rope.size else rope.original_length


def _scaling(
    config: RopeConfig, rope: Rope, own: dict[str, Any], original: int, length: int
) -> dict[str, Any]:
    """The parameters for `config.type`. `own` holds the checkpoint's, if it already has this type."""
    factor = config.factor or length / original
    if factor <= 1:
        raise UserError(
            f"model.rope.type={config.type} has nothing to extend: model.max_length={length} is within the "
            f"{original} tokens that the model was trained at. Raise it, or set model.rope.factor."
        )
    defaults: dict[str, Any] = {}
    if config.type == "llama3":
        defaults = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    if config.type == "longrope":
        if length > original * factor:
            raise UserError(f"LongRoPE reaches {original} x model.rope.factor={factor} tokens, not {length}.")
        # LongRoPE's factors come from a search. Without one, they are those of NTK-aware scaling.
        count = rope.size // 2
        long = [factor ** (index / max(count - 1, 1)) for index in range(count)]
        defaults = {"short_factor": [1.0] * count, "long_factor": long}
    scaling = defaults | own | {"rope_type": config.type, "factor": factor}
    if config.long_factor:
        if config.type != "longrope" or len(config.long_factor) != rope.size // 2:
            raise UserError(
                f"model.rope.long_factor needs model.rope.type=longrope, and {rope.size // 2} numbers."
            )
        scaling["long_factor"] = list(config.long_factor)
    return scaling | ({_ORIGINAL: original} if config.type in ("yarn", "llama3", "longrope") else {})


def _old_spelling(scaling: dict[str, Any], values: dict[str, Any]) -> dict[str, Any] | None:
    """The value of transformers 4's `rope_scaling`. Where both spellings stand, 5 reads this one too."""
    if scaling["rope_type"] == "default":
        return None
    if scaling["rope_type"] == "longrope" and _ORIGINAL in values:
        # Phi-3 in transformers 4 accepts exactly these keys, and the two limits imply the rest.
        original = values[_ORIGINAL]
        implied = {"rope_type": "longrope", "factor": values[_LIMIT] / original, _ORIGINAL: original}
        rest = {name: value for name, value in scaling.items() if implied.get(name) != value}
        return rest | {"type": "longrope"}
    return scaling | {"type": scaling["rope_type"]}  # Ollama reads only this name for it.
