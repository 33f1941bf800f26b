"""Qwen3.5 as it is published, dense or with experts: the text model beside a vision tower."""

import dataclasses

from jaxft.families.tower import WithTower

FAMILY = WithTower(
    text_types=("qwen3_5_text",),
    auto_class="AutoModelForImageTextToText",
    parts=("visual", "mtp"),
    # `AutoModelForCausalLM` loads the text model alone, so adapters trained on that use these names.
    old_prefixes={
        f"model.{part}.": f"model.language_model.{part}." for part in ("layers", "embed_tokens", "norm")
    },
)
WITH_EXPERTS = dataclasses.replace(FAMILY, text_types=("qwen3_5_moe_text",))
