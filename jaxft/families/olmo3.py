"""Olmo 3: OLMo 2 with a window in three layers of four, whose RoPE is not scaled."""

import dataclasses

from jaxft.families import olmo2
from jaxft.families.base import ModelSettings
from jaxft.families.rope import read_sliding_rope
from jaxft.models.spec import Spec


def read_spec(settings: ModelSettings) -> Spec:
    spec = olmo2.read_spec(settings)
    rope = read_sliding_rope(settings, spec.head_size, "rope_theta")
    return dataclasses.replace(spec, pattern=settings.windowed(lambda index: index % 4 != 3, rope))


FAMILY = dataclasses.replace(
    olmo2.FAMILY, read_spec=read_spec, defaults={"rope_theta": 5e5}, sliding_base_key="rope_theta"
)
