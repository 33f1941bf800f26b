"""What an adapter is: the weights that it adds to a model, how they start, and how they are exported."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jaxft.config.keys import AdapterConfig
from jaxft.data.marker import Marker
from jaxft.errors import UserError
from jaxft.hf.base_model import BaseModel
from jaxft.hf.tensors import Change
from jaxft.models.base import Model, Weights


class PeftContents(NamedTuple):
    config: dict[str, Any]
    """The adapter's own part of `adapter_config.json`."""
    arrays: dict[str, np.ndarray]
    extra_files: Mapping[str, Mapping[str, np.ndarray]] = {}
    """Tensors that peft has no place for, by file."""


@dataclasses.dataclass
class Adapter:
    """Decides what trains. This base class adds nothing, so all weights train; subclasses freeze them."""

    config: AdapterConfig
    """The settings. An adapter that is loaded from `folders` brings its own rank, targets or length."""
    base: BaseModel
    plain: Model
    """The network without the adapter."""
    folders: Sequence[Path]
    """PEFT folders to start from."""
    tasks: Sequence[str]
    """The tasks that each have their own copy of the adapter. Empty if one serves all."""
    modules: Sequence[str] = ()
    """The paths of the layers whose weights change when it is merged."""
    saved_modules: Sequence[str] = ()
    """The paths of the base's layers that train whole."""
    base_tokens: Sequence[int] = ()
    """Tokens of the base's own vocabulary whose rows train."""
    prefix_length: int = 0
    """How many keys and values it puts before each example."""
    marker: Marker | None = None
    """Where in a prompt it starts to act, if not everywhere."""
    thaws: bool = False
    """`Origin.thaws` of the run that it goes on with. It then trains without the marker."""

    method = "full fine-tuning"
    peft_type = ""  # As in adapter_config.json. Empty: there is nothing to export but merged weights.
    peft_loads_new_rows = True
    starts_as_base = True  # Whether the model is the same with the untrained adapter as without.

    def __post_init__(self) -> None:
        """Checks `config` against the model, and opens `folders`."""

    def without_marker(self) -> Self:
        """The same adapter, acting on every token."""
        adapter = copy.copy(self)
        adapter.marker = None
        return adapter

    def as_loaded(self) -> Self:
        """The adapter as `folders` hold it, whatever the config would change for training it further."""
        return self

    @property
    def why_unmergeable(self) -> str:
        """Empty if it can be merged into the base's weights."""
        return ""

    @property
    def tokens(self) -> list[int]:
        """The tokens whose embedding and head rows train while the other rows stay frozen."""
        return [] if "head" in self.saved_modules else [*self.base.new_tokens, *self.base_tokens]

    def train_rows(self, tokens: Sequence[int]) -> bool:
        """Lets the model learn to write these tokens, or returns False. Call it before `attach`."""
        return True

    def attach(self, model: Model) -> None:
        """Changes `model` in place, adding weights of the kind `AdapterParam`."""

    def initial_value(self, path: str, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
        raise NotImplementedError

    def measured_values(self, model: Model, trainable: Weights, frozen: Callable[[], Weights]) -> Weights:
        """The starting values that follow from the base's weights, which `frozen` loads."""
        return {}

    def stored_weights(self, model: Model) -> Weights:
        """The weights that `folders` hold, by path, as NumPy arrays."""
        return {}

    def merged_change(self, trainable: Weights, module: str, layer: int | None) -> Change | None:
        """How merging changes one of `modules` in one layer, if at all. Every host must call it."""
        raise NotImplementedError

    def to_peft(self, model: Model, trainable: Weights, dtype: str) -> dict[str, PeftContents]:
        """The PEFT folders to write, by subfolder name (empty for a single one). Every host must call it."""
        raise UserError("This run tuned all weights, so it has no adapter. Use --format merged.")
