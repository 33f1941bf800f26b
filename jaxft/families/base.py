"""What a family is, and checked access to `config.json`."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxft.errors import UserError
from jaxft.families.architectures import Architecture
from jaxft.models.layers import ACTIVATIONS
from jaxft.models.rope import TYPES
from jaxft.models.spec import Spec
from jaxft.system import storage

REQUIRED: Any = object()


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """A JSON file of settings, whose values are checked as they are read."""

    values: Mapping[str, Any]
    source: str
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The values of the keys that the file leaves out."""

    @classmethod
    def read(cls, path: Path) -> "ModelSettings":
        values = storage.read_json(path)
        if not isinstance(values, dict):
            raise UserError(f"{path} must hold a JSON object.")
        return cls(values, str(path))

    def get(self, name: str, kind: Any, default: Any = REQUIRED) -> Any:
        """A setting of type `kind`. `default` stands in for a null, and for a key absent from `defaults`."""
        value = self.values.get(name, self.defaults.get(name))
        if value is None:
            if default is REQUIRED:
                raise UserError(f"{self.source} lacks {name}.")
            return default
        if type(value) is not kind and not (kind is float and type(value) is int):
            raise self.refuse(name, f"It must be of type {kind.__name__}.")
        return kind(value)

    def size(self, name: str, default: Any = REQUIRED) -> Any:
        value = self.get(name, int, default)
        if value is not None and value < 1:
            raise self.refuse(name, "It must be at least 1.")
        return value

    def changed(self, values: Mapping[str, Any]) -> "ModelSettings":
        return dataclasses.replace(self, values={**self.values, **values})

    def refuse(self, name: str, reason: str) -> UserError:
        return UserError(f"{self.source}: {name}={self.values.get(name)!r} is not supported. {reason}")

    def shape(self) -> dict[str, Any]:
        """The fields of `Spec` that all families spell alike."""
        stated = dataclasses.replace(self, defaults={})  # A default size would be some other model's.
        width, heads = stated.size("hidden_size"), stated.size("num_attention_heads")
        key_value_heads = self.size("num_key_value_heads", heads)
        if heads % key_value_heads:
            raise self.refuse("num_key_value_heads", f"It must divide the {heads} attention heads.")
        activation = self.get("hidden_act", str)
        if activation not in ACTIVATIONS:
            raise self.refuse("hidden_act", f"Supported: {', '.join(ACTIVATIONS)}.")
        return {
            "vocabulary": stated.size("vocab_size"),
            "width": width,
            "layers": stated.size("num_hidden_layers"),
            "heads": heads,
            "key_value_heads": key_value_heads,
            "head_size": self.size("head_dim", width // heads),
            "mlp_width": stated.size("intermediate_size"),
            "activation": activation,
            "padding_token": self.get("pad_token_id", int, None),
            "tied": self.get("tie_word_embeddings", bool, False),
        }


@dataclasses.dataclass(frozen=True)
class Family:
    read_spec: Callable[[ModelSettings], Spec]
    modules: Mapping[str, str]
    """From a module's path in the decoder to its name in transformers, with `{i}` for the layer."""
    lora_targets: tuple[str, ...]
    """The modules that peft adapts by default in this family."""
    architecture: Architecture = dataclasses.field(default_factory=Architecture)
    old_rope_keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The top-level spellings of `rope_theta` and `partial_rotary_factor`, where the family has its own."""
    rope_types: tuple[str, ...] = TYPES
    """The RoPE types that transformers accepts for the family."""
    unsafe_dtypes: tuple[str, ...] = ()
    """The 16-bit types that spoil the family's published models, which `model.dtype=auto` avoids."""
    modules_for: Callable[[ModelSettings], Mapping[str, str]] | None = None
    """Gives `modules`, where their names depend on the settings."""
