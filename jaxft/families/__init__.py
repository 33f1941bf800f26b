"""One small file for each `model_type`: how to read its `config.json`, and its tensors' names."""

import dataclasses
from pathlib import Path

from jaxft.errors import UserError
from jaxft.families import gpt_neox, llama, mistral, phi, phi3, qwen2, qwen3, t5
from jaxft.families.base import Family, ModelSettings

FAMILIES = {
    module.__name__.rpartition(".")[2]: module.FAMILY
    for module in (llama, mistral, qwen2, qwen3, gpt_neox, phi, phi3, t5)
}


def read_family(path: Path) -> tuple[Family, ModelSettings]:
    """The family that a `config.json` names, and its settings with transformers' defaults behind them."""
    from transformers import CONFIG_MAPPING

    settings = ModelSettings.read(path)
    supported = f"Supported: unquantised {', '.join(FAMILIES)}."
    model_type = settings.get("model_type", str, "")
    if model_type not in FAMILIES:
        raise settings.refuse("model_type", supported)
    if settings.values.get("quantization_config"):
        raise UserError(f"{settings.source} has a quantization_config. Use the original weights. {supported}")
    fields = dataclasses.fields(CONFIG_MAPPING[model_type])
    defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
    family, settings = FAMILIES[model_type], dataclasses.replace(settings, defaults=defaults)
    if family.modules_for:
        family = dataclasses.replace(family, modules=family.modules_for(settings))
    return family, settings
