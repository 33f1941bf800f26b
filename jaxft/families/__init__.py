"""One small file for each `model_type`: how to read its `config.json`, and its tensors' names."""

import dataclasses
from pathlib import Path
from typing import Any

from jaxft.families import (
    gemma2,
    gemma3,
    gemma3_text,
    gemma4,
    gemma4_text,
    gpt_neox,
    gpt_oss,
    granite,
    granitemoehybrid,
    llama,
    ministral3,
    mistral,
    mistral3,
    mixtral,
    olmo2,
    olmo3,
    phi,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe_text,
    qwen3_5_text,
    qwen3_moe,
    smollm3,
    t5,
)
from jaxft.families.base import Family, ModelSettings
from jaxft.families.tower import WithTower, with_sizes

FAMILIES: dict[str, Any] = {
    "gemma2": gemma2.FAMILY,
    "gemma3": gemma3.FAMILY,
    "gemma3_text": gemma3_text.FAMILY,
    "gemma4": gemma4.FAMILY,
    "gemma4_text": gemma4_text.FAMILY,
    "gpt_neox": gpt_neox.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "granite": granite.FAMILY,
    "granitemoehybrid": granitemoehybrid.FAMILY,
    "llama": llama.FAMILY,
    "ministral": mistral.FAMILY,  # What transformers calls a Mistral with `layer_types`.
    "ministral3": ministral3.FAMILY,
    "mistral": mistral.FAMILY,
    "mistral3": mistral3.FAMILY,
    "mixtral": mixtral.FAMILY,
    "olmo2": olmo2.FAMILY,
    "olmo3": olmo3.FAMILY,
    "phi": phi.FAMILY,
    "phi3": phi3.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_5": qwen3_5.FAMILY,
    "qwen3_5_moe": qwen3_5.WITH_EXPERTS,
    "qwen3_5_moe_text": qwen3_5_moe_text.FAMILY,
    "qwen3_5_text": qwen3_5_text.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "smollm3": smollm3.FAMILY,
    "t5": t5.FAMILY,
}


def read_family(path: Path) -> tuple[Family, ModelSettings]:
    """The family that a `config.json` names, and its text model's settings with their defaults."""
    settings = ModelSettings.read(path)
    found = FAMILIES.get(settings.get("model_type", str, ""))
    if not found:
        raise settings.refuse("model_type", f"Supported: {', '.join(FAMILIES)}.")
    if isinstance(found, WithTower):
        family, settings = _with_defaults(found.text_settings(settings))
        return found.around(family), with_sizes(settings)
    return _with_defaults(settings)


def _with_defaults(settings: ModelSettings) -> tuple[Family, ModelSettings]:
    from transformers import CONFIG_MAPPING

    model_type = settings.values["model_type"]
    family, fields = FAMILIES[model_type], dataclasses.fields(CONFIG_MAPPING[model_type])
    defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
    settings = dataclasses.replace(settings, defaults=defaults | family.defaults)
    if family.modules_for:
        family = dataclasses.replace(family, modules=family.modules_for(settings))
    return family, settings
