"""Prefix tuning, in peft's form: learned keys and values before each example, in every decoder layer."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxft.adapters.base import Adapter, PeftContents
from jaxft.devices import sharding
from jaxft.errors import UserError
from jaxft.families.base import ModelSettings
from jaxft.hf import peft_folder, tensors
from jaxft.models.attention import KeysValues
from jaxft.models.base import Model, Weights
from jaxft.models.layers import AdapterParam, declare, project
from jaxft.models.spec import Spec

_ROWS_FILE = "added_rows.safetensors"
_TENSOR = "prompt_embeddings"


class PrefixTuning(Adapter):
    method, peft_type = "prefix tuning", "PREFIX_TUNING"
    peft_loads_new_rows = starts_as_base = False
    why_unmergeable = "The result of prefix tuning cannot be merged into the weights."

    def __post_init__(self) -> None:
        config, base, plain, folders = self.config, self.base, self.plain, self.folders
        if len(plain.spec.stacks) > 1 or plain.spec.has_states:
            raise UserError(
                f"Prefix tuning needs keys and values of one shape in every layer, and the layers of "
                f"{base.source.name} differ. Use adapter.kind=lora."
            )
        self._peft_shape = {
            "num_layers": plain.spec.layers,
            "num_attention_heads": plain.spec.key_value_heads,
            "token_dim": plain.spec.key_value_heads * plain.spec.head_size,
            "num_transformer_submodules": base.architecture.stacks,
        }
        self._stored = [self._read(folder) for folder in folders]
        if folders:
            self.config = dataclasses.replace(config, prefix_length=len(self._stored[0][0]), prefix_hidden=0)
        self.prefix_length = self.config.prefix_length

    def train_rows(self, tokens: Sequence[int]) -> bool:
        return False  # peft could not load them.

    def attach(self, model: Model) -> None:
        count, stacks = len(self.tasks) or 1, self.base.architecture.stacks
        model.prefix = Prefixes(model.spec, count, self.prefix_length, self.config.prefix_hidden, stacks)

    def initial_value(self, path: str, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
        """A small random value, so that training starts near the base model, unlike peft's unit variance."""
        scale = {"embedding": 1.0, "hidden_weight": shape[-1] ** -0.5, "keys_values": 0.02}
        scale["output_weight"] = 0.02 * shape[-1] ** -0.5
        return generator.standard_normal(shape, np.float32) * np.float32(scale.get(path.partition(".")[2], 0))

    def to_peft(self, model: Model, trainable: Weights, dtype: str) -> dict[str, PeftContents]:
        """One PEFT folder for each prefix. As in peft, an MLP is stored as the table that it computes."""
        arrays = {path: np.asarray(sharding.gather(value)) for path, value in trainable.items()}
        prefixes = nnx.clone(model.prefix)
        for (name,), variable in nnx.to_flat_state(nnx.state(prefixes)):
            variable.set_value(jax.device_put(arrays.pop(f"prefix.{name}"), jax.local_devices()[0]))
        config = {
            "peft_type": self.peft_type,
            "num_virtual_tokens": self.prefix_length,
            "prefix_projection": False,
        }
        tables = np.asarray(prefixes.table()).astype(jnp.dtype(dtype))
        new_rows = {_ROWS_FILE: arrays} if arrays else {}
        return {
            name: PeftContents(config | self._peft_shape, {_TENSOR: table}, new_rows)
            for name, table in zip(self.tasks or [""], tables, strict=True)
        }

    def _read(self, folder: Path) -> tuple[np.ndarray, Weights]:
        """A stored prefix's table [P, L x 2 x G x D], and the rows of the tokens that were added with it."""
        settings, name = ModelSettings.read(folder / peft_folder.CONFIG_FILE), self.base.source.name
        if settings.get("peft_type", str) != self.peft_type:
            raise settings.refuse("peft_type", f"A task's prefix must be {self.peft_type}.")
        for key, value in self._peft_shape.items():
            if settings.get(key, int, value) != value:
                raise UserError(
                    f"The prefix in {folder} does not fit {name}: it has "
                    f"{key}={settings.values[key]}, and the model needs {value}."
                )
        width = self._peft_shape["num_layers"] * 2 * self._peft_shape["token_dim"]
        shape = settings.size("num_virtual_tokens"), width
        stored = tensors.list_file(folder / peft_folder.WEIGHTS_FILE)
        if {key: tensor.shape for key, tensor in stored.items()} != {_TENSOR: shape}:
            raise UserError(f"{folder} must hold only {_TENSOR}, of shape {shape}, to fit {name}.")
        rows = tensors.list_file(folder / _ROWS_FILE) if (folder / _ROWS_FILE).exists() else {}
        peft_folder.check_base(folder, self.base)
        return stored[_TENSOR].read().astype(np.float32), {path: each.read() for path, each in rows.items()}

    def stored_weights(self, model: Model) -> Weights:
        new_rows = next((rows for _, rows in self._stored if rows), {})
        for table, rows in self._stored:
            same_rows = (np.array_equal(rows[path], new_rows[path]) for path in rows)
            if len(table) != self.prefix_length or not all(same_rows):
                raise UserError(
                    f"The prefixes in {' and '.join(map(str, self.folders))} cannot share a run: they must "
                    "have one length, and only one may bring its own rows for added tokens."
                )
        tables = [table for table, _ in self._stored]
        return new_rows | {"prefix.keys_values": np.stack(tables)} if tables else {}


class Prefixes(nnx.Module):
    """`count` prefixes of `length` tokens. With `hidden`, an MLP of that width makes them from embeddings."""

    def __init__(self, spec: Spec, count: int, length: int, hidden: int, stacks: int) -> None:
        self.length, self.hidden = length, hidden
        self.layout = spec.layers, 2, spec.key_value_heads, spec.head_size
        # For T5 peft deals the table out twice over, four entries to a layer, and uses the first two of each.
        self.stride = stacks
        token = spec.key_value_heads * spec.head_size
        whole = spec.layers * 2 * token
        if not hidden:
            self.keys_values = declare((count, length, whole), (None, None, "width"), AdapterParam)
            return
        self.embedding = declare((count, length, token), (None, None, None), AdapterParam)
        self.hidden_weight = declare((hidden, token), (None, "width"), AdapterParam)
        self.hidden_bias = declare((hidden,), (None,), AdapterParam)
        self.output_weight = declare((whole, hidden), ("width", None), AdapterParam)
        self.output_bias = declare((whole,), ("width",), AdapterParam)

    def table(self) -> jax.Array:
        """All prefixes' keys and values, [count, P, L x 2 x G x D], as peft stores each."""
        if not self.hidden:
            return self.keys_values[...]
        hidden = jnp.tanh(project(self.embedding[...], self.hidden_weight[...]) + self.hidden_bias[...])
        return project(hidden, self.output_weight[...]) + self.output_bias[...]

    def __call__(self, index: jax.Array, dtype: Any) -> KeysValues:
        """The keys and the values, each [L, R, P, G, D], of the prefixes that `index` [R] picks."""
        chosen = self.table()[index].astype(dtype).reshape(len(index), self.length, *self.layout)
        layers = self.layout[0]
        key, value = chosen[:, :, np.arange(layers) * self.stride % layers].transpose(3, 2, 0, 1, 4, 5)
        return key, value
