"""LoRA, with peft's shapes, scale and initial distributions, and its folders in and out."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxft.adapters.base import Adapter, Change, PeftContents
from jaxft.config.keys import AdapterConfig
from jaxft.devices import sharding
from jaxft.errors import UserError
from jaxft.families import weight_map
from jaxft.families.base import ModelSettings
from jaxft.hf import peft_folder, tensors
from jaxft.hf.base_model import BaseModel
from jaxft.models.base import Model, Weights, is_stacked
from jaxft.models.layers import AdapterParam, DropoutKeys, Embedding, Linear, declare, fold_in, project

_PREFIX = "base_model.model."
_T5_EMBEDDINGS = ("encoder.embed_tokens", "decoder.embed_tokens")
# Variants that change the result without adding a tensor that would give them away.
_UNSUPPORTED = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
)
_HARMLESS_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal")


class Lora(Adapter):
    method, peft_type = "LoRA", "LORA"

    def __post_init__(self) -> None:
        base, plain, folders = self.base, self.plain, self.folders
        nodes = (path for path, node in nnx.iter_graph(plain) if isinstance(node, Linear | Embedding))
        adaptable = [".".join(map(str, path)) for path in nodes]
        if folders:
            self._open(folders[0], adaptable)
        self.modules = weight_map.find_targets(base.family, self.config.targets, adaptable)
        if {"embedding", "head"} & {*self.modules} and (base.new_tokens or base.architecture.declares_tied):
            reason = "both LoRA and the rows of added tokens" if base.new_tokens else "T5's LoRA"
            raise UserError(
                f"peft cannot hold {reason} on the embedding or the head. "
                "Take those two out of adapter.targets."
            )

    def attach(self, model: Model) -> None:
        for path in self.modules:
            *parents, name = path.split(".")
            parent: Any = functools.reduce(getattr, parents, model)
            layer = getattr(parent, name)
            if isinstance(layer, Embedding):
                setattr(parent, name, LoraEmbedding(layer, self.config))
            else:
                setattr(parent, name, LoraLinear(layer, self.config, path))

    def initial_value(self, path: str, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
        """A factor's starting value. One of each pair is zero, so training starts from the base model."""
        if path == "embedding.lora_b":
            return generator.standard_normal(shape, np.float32)
        if path.endswith(".lora_a") and path != "embedding.lora_a":
            bound = shape[-1] ** -0.5
            return generator.uniform(-bound, bound, shape).astype(np.float32)
        return np.zeros(shape, np.float32)

    def merged_change(self, trainable: Weights, module: str, layer: int | None) -> Change:
        a, b = (np.asarray(sharding.gather(trainable[f"{module}.lora_{factor}"], layer)) for factor in "ab")
        scale = np.float32(self.config.alpha / self.config.rank)
        if module == "embedding":
            return lambda rows, base: base + (b @ a[:, rows]).T * scale
        return lambda rows, base: base + (b[rows] @ a) * scale

    def target_names(self, modules: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(weight_map.target_name(self.base.family, module) for module in modules))

    def to_peft(self, model: Model, trainable: Weights, dtype: str) -> dict[str, PeftContents]:
        base, alpha = self.base, self.config.alpha
        arrays: dict[str, np.ndarray] = {}
        for path, value in trainable.items():
            value = np.asarray(sharding.gather(value)).astype(jnp.dtype(dtype))
            arrays |= dict(zip(peft_names(base, path), value if is_stacked(path) else [value], strict=True))
        config: dict[str, Any] = {
            "peft_type": self.peft_type,
            "r": self.config.rank,
            "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
            "lora_dropout": self.config.dropout,
            "target_modules": self.target_names(self.modules),
            "bias": "none",
        }
        if base.new_tokens:
            names = self.target_names(["embedding"] if base.spec.tied else ["embedding", "head"])
            config["trainable_token_indices"] = {name: list(base.new_tokens) for name in names}
            if base.spec.head_bias:  # Resizing in transformers would give it other new entries.
                bias = base.tensors[base.names("head.bias")[0]].read()
                arrays[f"{_PREFIX}{weight_map.HEAD}.token_adapter.base_layer.bias"] = bias
            if _has_untied_rows(base):
                _untie_rows(base, config["trainable_token_indices"], arrays)
        return {"": PeftContents(config, arrays)}

    def _open(self, folder: Path, adaptable: Sequence[str]) -> None:
        """Takes the rank, scale and targets of an adapter that peft or jaxft saved."""
        base, settings = self.base, ModelSettings.read(folder / peft_folder.CONFIG_FILE)
        for name in _UNSUPPORTED:
            if settings.values.get(name):
                raise settings.refuse(name, "Supported: LoRA and rsLoRA with one rank and alpha.")
        if settings.values.get("init_lora_weights") not in _HARMLESS_INITIALISATIONS:
            raise settings.refuse("init_lora_weights", "It changes the base's weights. Convert it in peft.")
        old_head, head = (f"{_PREFIX}{name}." for name in (base.family.modules["head"], weight_map.HEAD))
        stored = tensors.list_file(folder / peft_folder.WEIGHTS_FILE)
        self._stored = {name.replace(old_head, head): tensor for name, tensor in stored.items()}
        peft_folder.check_base(folder, base)
        rank, alpha = settings.size("r"), settings.get("lora_alpha", float)
        if settings.get("use_rslora", bool, False):
            alpha *= math.sqrt(rank)
        found = [module for module in adaptable if self._stored.keys() & peft_names(base, f"{module}.lora_a")]
        if not found:
            raise UserError(f"{folder} adapts no layer of {base.source.name}. It is for another model.")
        targets = tuple(self.target_names(found))
        self.config = dataclasses.replace(self.config, rank=rank, alpha=alpha, targets=targets)

    def stored_weights(self, model: Model) -> Weights:
        """The stored adapter's weights, by path. Rows for tokens that it does not have are left out."""
        if not self.folders:
            return {}
        parameters, unread, weights = model.parameters(), dict(self._stored), {}
        (head,) = peft_names(self.base, "head.new_rows")
        if _has_untied_rows(self.base) and head in unread:  # Undoes `_untie_rows`.
            unread = {name: unread[name] for name in unread if ".embed_tokens.token_adapter" not in name}
            rows = unread[head].shape[0] - 1
            unread[head] = dataclasses.replace(unread[head], shape=(rows, model.spec.width))
        for path in model.adapter_paths():
            names, shape = peft_names(self.base, path), parameters[path].shape
            if path.endswith(".new_rows") and names[0] not in unread:
                continue
            layer_shape = shape[1:] if is_stacked(path) else shape
            for name in names:
                if name not in unread or unread[name].shape != layer_shape:
                    raise UserError(
                        f"{self.folders[0]} has no {name} of shape {layer_shape}. It is "
                        "for another model or other added tokens, or adapts only some layers (not supported)."
                    )
            layers = [unread.pop(name).read()[: layer_shape[0]] for name in names]
            weights[path] = np.stack(layers).reshape(shape).astype(np.float32)
        for name, tensor in unread.items():
            if not self._copies_the_base(name, tensor, model):
                raise UserError(
                    f"{self.folders[0]} holds {name}, which plain LoRA has no place for. If the adapter "
                    "added tokens, list them in model.special_tokens, in order. "
                    "Saved modules and trained biases are not supported."
                )
        return weights

    def _copies_the_base(self, name: str, tensor: tensors.Stored, model: Model) -> bool:
        """Whether the tensor is the base's: peft saves a whole embedding or head that it adapts."""
        plain = name.replace(".token_adapter", "").replace(".base_layer", "")
        for path in (*model.base_paths(), "head.weight"):
            if not is_stacked(path) and peft_names(self.base, path) == [plain]:
                own = self.base.tensors[self.base.names(model.stored_at(path))[0]].read()
                saved, kept = tensor.read(), np.setdiff1d(np.arange(len(own)), self.base.new_tokens)
                return own.shape == saved.shape and np.array_equal(own[kept].astype(saved.dtype), saved[kept])
        return False


def peft_names(base: BaseModel, path: str) -> list[str]:
    """The tensors in a PEFT folder that hold the weight at `path`: one, or one for each layer."""
    module, _, leaf = path.rpartition(".")
    factor = leaf.removeprefix("lora_").upper()
    if leaf == "new_rows":
        leaf = "token_adapter.trainable_tokens_delta"  # Despite its name, it holds the rows themselves.
    elif leaf.startswith("lora_"):
        leaf = f"lora_embedding_{factor}" if module == "embedding" else f"lora_{factor}.weight"
    names = [weight_map.HEAD] if module == "head" else [name[:-1] for name in base.names(f"{module}.")]
    return [f"{_PREFIX}{name}.{leaf}" for name in names]


def _has_untied_rows(base: BaseModel) -> bool:
    return bool(base.new_tokens) and base.architecture.declares_tied and not base.spec.tied


def _untie_rows(base: BaseModel, indices: dict[str, list[int]], arrays: dict[str, np.ndarray]) -> None:
    """Edits `indices` and `arrays` so that peft keeps a T5 head's added rows apart from the embedding's.

    peft takes every T5's head for tied, unless its list of tokens differs from the embedding's. So the
    head also lists token 0, with its own row. Then the embedding's two users need naming too.
    """
    (embedding,), (head,) = (peft_names(base, f"{module}.new_rows") for module in ("embedding", "head"))
    first_row = base.tensors[base.names("head.weight")[0]].read([slice(0, 1)])
    arrays[head] = np.concatenate([arrays[head], first_row.astype(arrays[head].dtype)])
    indices[weight_map.HEAD].append(0)
    for name in _T5_EMBEDDINGS:
        indices[name], arrays[embedding.replace("shared", name)] = list(base.new_tokens), arrays[embedding]


class LoraLinear(Linear):
    def __init__(self, base: Linear, lora: AdapterConfig, path: str) -> None:
        self.weight, self.bias = base.weight, base.bias
        (outputs, inputs), (output_axis, input_axis) = base.weight.get_value().shape, base.weight.axes
        a_rank, b_rank = (None, "rank") if input_axis == "width" else ("rank", None)
        self.lora_a = declare((lora.rank, inputs), (a_rank, input_axis), AdapterParam)
        self.lora_b = declare((outputs, lora.rank), (output_axis, b_rank), AdapterParam)
        self.scale, self.dropout = lora.alpha / lora.rank, lora.dropout
        self.stream = zlib.crc32(path.encode()) >> 1

    def __call__(
        self, inputs: jax.Array, keys: DropoutKeys, dtype: jnp.dtype | None = None, first_token: Any = 0
    ) -> jax.Array:
        """[R, T, inputs] to [R, T, outputs]. Dropout needs `keys` [R]; without them any leading axes do."""
        outputs, scale = super().__call__(inputs, keys, dtype), self.scale
        if keys is not None and self.dropout:
            kept = _kept(fold_in(keys, self.stream), inputs.shape[1:], self.dropout, first_token)
            inputs = jnp.where(kept, inputs, 0)
            scale /= 1 - self.dropout
        return outputs + project(project(inputs, self.lora_a[...]) * scale, self.lora_b[...], dtype)


class LoraEmbedding(Embedding):
    def __init__(self, base: Embedding, lora: AdapterConfig) -> None:
        self.weight = base.weight
        vocabulary, width = base.weight.get_value().shape
        self.lora_a = declare((lora.rank, vocabulary), ("rank", "vocabulary"), AdapterParam)
        self.lora_b = declare((width, lora.rank), ("width", None), AdapterParam)
        self.scale = lora.alpha / lora.rank

    def __call__(self, tokens: jax.Array, dtype: jnp.dtype) -> jax.Array:
        """Embeds tokens [R, T] as [R, T, E]."""
        low_rank = (self.lora_a[...].T[tokens] * self.scale).astype(dtype)
        return super().__call__(tokens, dtype) + project(low_rank, self.lora_b[...])


def _kept(keys: DropoutKeys, shape: tuple[int, ...], rate: float, first_token: Any = 0) -> jax.Array:
    """Which entries dropout keeps, [R, *shape], for `keys` [R].

    It is a keyed hash of each entry's index. JAX's own generator takes ten times the arithmetic.
    """

    def one_row(key: Any) -> jax.Array:
        offset, salt = jax.random.bits(key, (2,), jnp.uint32)
        tokens, columns = (jnp.arange(size, dtype=jnp.uint32) for size in shape)
        # The offset goes in first, or the layer scan would keep the whole array of indices as a constant.
        bits = ((tokens + jnp.uint32(first_token)) * shape[1] + offset)[:, None] + columns
        # The constants are those of Chris Wellons's lowbias32.
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x7FEB352D) ^ salt
        return (bits ^ (bits >> 15)) * jnp.uint32(0x846CA68B) >= jnp.uint32(rate * 2**32)

    return jax.vmap(one_row)(keys)
