"""Gemma 3's text model: Gemma 2 with head norms, and five layers in six with a window and their own RoPE."""

import dataclasses

from jaxft.families import gemma2, qwen3
from jaxft.families.base import ModelSettings
from jaxft.families.rope import read_sliding_rope
from jaxft.models.spec import Spec

_SLIDING_BASE = "rope_local_base_freq"


def read_spec(settings: ModelSettings) -> Spec:
    spec, period = gemma2.read_spec(settings), settings.size("sliding_window_pattern", 6)
    ignored = ["attn_logit_softcapping"] + ["final_logit_softcapping"] * (settings.outer is not None)
    for name in ignored:
        if settings.values.get(name) is not None:
            raise settings.refuse(name, "transformers ignores it for this model. Set it to null.")
    rope = read_sliding_rope(settings, spec.head_size, _SLIDING_BASE)
    pattern = settings.windowed(lambda index: (index + 1) % period != 0, rope)
    return dataclasses.replace(spec, head_norm="each", pattern=pattern)


FAMILY = dataclasses.replace(
    gemma2.FAMILY,
    read_spec=read_spec,
    modules=qwen3.MODULES | gemma2.MODULES,
    defaults={"rope_theta": 1e6, _SLIDING_BASE: 1e4},
    sliding_base_key=_SLIDING_BASE,
)
