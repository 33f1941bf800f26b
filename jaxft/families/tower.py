"""Checkpoints that hold a vision tower beside the text model. Only the text model is run and tuned."""

import copy
import dataclasses
from collections.abc import Mapping

from jaxft.families.base import WHOLE_MODEL_KEYS, Family, ModelSettings

_TEXT = "model.language_model."
_OLD_PREFIXES = {"language_model.model.": _TEXT, "language_model.lm_head.": "lm_head."}


@dataclasses.dataclass(frozen=True)
class WithTower:
    text_types: tuple[str, ...]
    """The `model_type`s that its `text_config` may have. The first is the default."""
    auto_class: str
    parts: tuple[str, ...] = ("vision_tower", "multi_modal_projector")
    old_prefixes: Mapping[str, str] = dataclasses.field(default_factory=_OLD_PREFIXES.copy)

    def text_settings(self, whole: ModelSettings) -> ModelSettings:
        values = {"model_type": self.text_types[0]} | whole.get("text_config", dict)
        values |= {name: whole.values[name] for name in WHOLE_MODEL_KEYS if name in whole.values}
        settings = ModelSettings(values, whole.source, outer=whole.without(*WHOLE_MODEL_KEYS).values)
        if values["model_type"] not in self.text_types:
            raise settings.refuse("model_type", f"Supported in text_config: {', '.join(self.text_types)}.")
        return settings

    def around(self, text: Family) -> Family:
        """The text model's family, under the names that it has in the whole model."""
        architecture = copy.copy(text.architecture)
        architecture.auto_class = self.auto_class
        return dataclasses.replace(
            text,
            architecture=architecture,
            modules={path: name.replace("model.", _TEXT, 1) for path, name in text.modules.items()},
            old_prefixes=self.old_prefixes,
            untouched=self.parts,
        )


def with_sizes(settings: ModelSettings) -> ModelSettings:
    """States the sizes that a `text_config` leaves to their defaults, as Gemma 3's do."""
    names = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return settings.changed({name: settings.size(name) for name in names if name in settings.defaults})
