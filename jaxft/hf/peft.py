"""LoRA adapters in peft's format, out and in."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxft import hosts, sharding, storage
from jaxft.adapters import partition
from jaxft.config import AdapterConfig
from jaxft.errors import UserError
from jaxft.families import weight_map
from jaxft.families.base import ModelSettings
from jaxft.hf import peft_folder, tensors
from jaxft.hf.base_model import BaseModel
from jaxft.hf.prefix import export_prefixes
from jaxft.hf.tuned import Tuned
from jaxft.models.base import Model, Weights, is_stacked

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


def peft_names(base: BaseModel, path: str) -> list[str]:
    module, _, leaf = path.rpartition(".")
    factor = leaf.removeprefix("lora_").upper()
    if leaf == "new_rows":
        leaf = "token_adapter.trainable_tokens_delta"  # Despite its name, it holds the rows themselves.
    elif leaf.startswith("lora_"):
        leaf = f"lora_embedding_{factor}" if module == "embedding" else f"lora_{factor}.weight"
    names = [weight_map.HEAD] if module == "head" else [name[:-1] for name in base.names(f"{module}.")]
    return [f"{_PREFIX}{name}.{leaf}" for name in names]


def peft_arrays(base: BaseModel, trainable: Weights, dtype: str = "float32") -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for path, value in trainable.items():
        value = np.asarray(sharding.gather(value)).astype(jnp.dtype(dtype))
        arrays |= dict(zip(peft_names(base, path), value if is_stacked(path) else [value], strict=True))
    return arrays


def export_adapter(tuned: Tuned, out: storage.Place, dtype: str | None = None) -> None:
    """Without `dtype` the adapter stays float32, as it was trained. Every host must call it."""
    base, lora = tuned.base, tuned.lora
    if not tuned.can_merge:
        export_prefixes(tuned, out, dtype)
        return
    if lora is None:
        raise UserError("This run tuned all weights, so it has no adapter. Use --format merged.")
    arrays = peft_arrays(base, tuned.trainable, dtype or "float32")
    if not hosts.is_first():
        return
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": list(
            dict.fromkeys(weight_map.target_name(base.family, each) for each in lora.modules)
        ),
        "bias": "none",
    }
    if base.new_tokens:
        modules = ["embedding"] if base.spec.tied else ["embedding", "head"]
        names = (weight_map.target_name(base.family, module) for module in modules)
        config["trainable_token_indices"] = {name: list(base.new_tokens) for name in names}
        if base.spec.head_bias:  # Resizing in transformers would give it other new entries.
            bias = base.tensors[base.names("head.bias")[0]].read()
            arrays[f"{_PREFIX}{weight_map.HEAD}.token_adapter.base_layer.bias"] = bias
        if _has_untied_t5_rows(base):
            _untie_rows(base, config["trainable_token_indices"], arrays)
    with storage.staged_folder(out) as folder:
        peft_folder.write(tuned, folder, config, arrays)


def _has_untied_t5_rows(base: BaseModel) -> bool:
    return bool(base.new_tokens and base.spec.encoder_layers) and not base.spec.tied


def _untie_rows(base: BaseModel, indices: dict[str, list[int]], arrays: dict[str, np.ndarray]) -> None:
    """peft takes every T5's head for tied, unless its list of tokens differs from the embedding's.

    So the head also lists token 0, with its own row. Then the embedding's two users need naming too.
    """
    (embedding,), (head,) = (peft_names(base, f"{module}.new_rows") for module in ("embedding", "head"))
    first_row = base.tensors[base.names("head.weight")[0]].read([slice(0, 1)])
    arrays[head] = np.concatenate([arrays[head], first_row.astype(arrays[head].dtype)])
    indices[weight_map.HEAD].append(0)
    for name in _T5_EMBEDDINGS:
        indices[name], arrays[embedding.replace("shared", name)] = list(base.new_tokens), arrays[embedding]


class StoredAdapter:
    """A LoRA adapter that peft or jaxft saved."""

    def __init__(self, folder: Path, base: BaseModel) -> None:
        self.folder, self.base = folder, base
        self.settings = ModelSettings.read(folder / peft_folder.CONFIG_FILE)
        if self.settings.get("peft_type", str) != "LORA":
            raise self.settings.refuse("peft_type", "Supported: LORA and PREFIX_TUNING.")
        for name in _UNSUPPORTED:
            if self.settings.values.get(name):
                raise self.settings.refuse(name, "Supported: LoRA and rsLoRA with one rank and alpha.")
        if self.settings.values.get("init_lora_weights") not in (
            None,
            True,
            False,
            "gaussian",
            "eva",
            "orthogonal",
        ):
            raise self.settings.refuse(
                "init_lora_weights", "It changes the base's weights. Convert it in peft."
            )
        old_head, head = (f"{_PREFIX}{name}." for name in (base.family.modules["head"], weight_map.HEAD))
        stored = tensors.list_file(folder / peft_folder.WEIGHTS_FILE)
        self.tensors = {name.replace(old_head, head): tensor for name, tensor in stored.items()}
        peft_folder.check_base(folder, base)

    def configure(self, config: AdapterConfig, modules: list[str]) -> AdapterConfig:
        """`config` with this adapter's rank, scale and targets, which are among `modules`."""
        rank, alpha = self.settings.size("r"), self.settings.get("lora_alpha", float)
        if self.settings.get("use_rslora", bool, False):
            alpha *= math.sqrt(rank)
        found = [m for m in modules if self.tensors.keys() & peft_names(self.base, f"{m}.lora_a")]
        if not found:
            raise UserError(
                f"{self.folder} adapts no layer of {self.base.source.name}. It is for another model."
            )
        targets = tuple(dict.fromkeys(weight_map.target_name(self.base.family, module) for module in found))
        return dataclasses.replace(config, kind="lora", rank=rank, alpha=alpha, targets=targets)

    def read(self, model: Model) -> Weights:
        """NumPy arrays. Rows for tokens that the adapter does not have are left out."""
        parameters, unread, weights = model.parameters(), dict(self.tensors), {}
        (head,) = peft_names(self.base, "head.new_rows")
        if _has_untied_t5_rows(self.base) and head in unread:  # Undoes `_untie_rows`.
            unread = {
                name: each for name, each in unread.items() if ".embed_tokens.token_adapter" not in name
            }
            unread[head] = dataclasses.replace(
                unread[head], shape=(unread[head].shape[0] - 1, model.spec.width)
            )
        for path in partition.adapter_paths(model):
            names, shape = peft_names(self.base, path), parameters[path].shape
            if path.endswith(".new_rows") and names[0] not in unread:
                continue
            for name in names:
                if name not in unread or unread[name].shape != shape[is_stacked(path) :]:
                    raise UserError(
                        f"{self.folder} has no {name} of shape {shape[is_stacked(path) :]}. It is for "
                        "another model or other added tokens, or it adapts only some layers (not supported)."
                    )
            weights[path] = (
                np.stack([unread.pop(name).read()[: shape[is_stacked(path)]] for name in names])
                .reshape(shape)
                .astype(np.float32)
            )
        for name, tensor in unread.items():
            if not self._copies_the_base(name, tensor, model):
                raise UserError(
                    f"{self.folder} holds {name}, which plain LoRA has no place for. If the adapter added "
                    "tokens, list them in model.special_tokens, in order. "
                    "Saved modules and trained biases are not supported."
                )
        return weights

    def _copies_the_base(self, name: str, tensor: tensors.Stored, model: Model) -> bool:
        """peft saves the whole embedding or head beside an adapter on it."""
        for path in partition.base_paths(model) + ["head.weight"]:  # noqa: RUF005
            plain = name.replace(".token_adapter", "").replace(".base_layer", "")
            if not is_stacked(path) and peft_names(self.base, path) == [plain]:
                own, theirs = (
                    self.base.tensors[self.base.names(model.stored_at(path))[0]].read(),
                    tensor.read(),
                )
                kept = np.setdiff1d(np.arange(len(own)), self.base.new_tokens)
                return own.shape == theirs.shape and np.array_equal(
                    own[kept].astype(theirs.dtype), theirs[kept]
                )
        return False
