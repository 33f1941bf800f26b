"""LoRA and DoRA, with peft's shapes, scale and initial distributions, and their folders in and out."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxft.adapters import activation, dora, peft_config
from jaxft.adapters.base import Adapter, PeftContents
from jaxft.adapters.lora_layers import LoraEmbedding, LoraLinear
from jaxft.adapters.peft_names import as_wrapped, from_peft, peft_names, peft_shape, unwrapped
from jaxft.adapters.sizes import ABSENT, configured_sizes, rank_groups, weight_path
from jaxft.devices import sharding
from jaxft.errors import UserError
from jaxft.families import weight_map
from jaxft.hf import peft_folder, tensors
from jaxft.hf.base_model import BaseModel
from jaxft.hf.peft_folder import MAGNITUDE, PREFIX
from jaxft.hf.tensors import Change
from jaxft.models.base import Model, Weights, is_expert, is_stacked
from jaxft.models.layers import Embedding, Linear, Norm, UnfrozenParam, declare

_TABLES = {"embedding", "head"}
_PER_LAYER_TABLE = "layer_inputs.table"
_LIST_TOKENS = "If the adapter added tokens, list them in model.special_tokens, in order."
_T5_EMBEDDINGS = ("encoder.embed_tokens", "decoder.embed_tokens")
# Variants that change the result without adding a tensor that would give them away.
_UNSUPPORTED = ("layer_replication", "use_qalora")
_HARMLESS_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal")


class Lora(Adapter):
    method, peft_type = "LoRA", "LORA"
    _stored_marker: Sequence[int] = ()

    def __post_init__(self) -> None:
        base, family = self.base, self.base.family
        layers = {
            ".".join(map(str, path)): node
            for path, node in nnx.iter_graph(self.plain)
            if isinstance(node, Linear | Embedding | Norm)
        }
        adaptable = [
            path for path, node in layers.items() if not isinstance(node, Norm) and path != _PER_LAYER_TABLE
        ]
        saved, key = self.config.modules_to_save, "adapter.modules_to_save"
        self.saved_modules = weight_map.find_targets(
            family, saved, [*itertools.filterfalse(is_expert, layers)], key
        )
        if self.folders:
            self._open(self.folders[0], adaptable)
        self.marker = activation.find_marker(self.config, base, self._stored_marker)
        if self.marker and "all-linear" in self.config.targets:
            adaptable = [module for module in adaptable if activation.can_activate(base, module)]
        if self.config.dora and "all-linear" in self.config.targets:
            adaptable = [module for module in adaptable if not weight_map.is_bare(family, module)]
        targets = weight_map.find_targets(family, self.config.targets or family.lora_targets, adaptable)
        adapted = [module for module in targets if module not in self.saved_modules]
        if self.folders and base.amendments.vocabulary and _TABLES & {*targets}:
            raise UserError(
                f"{self.folders[0]} has LoRA on an embedding or head that it also resized, which is not "
                "supported. Merge it in peft, and start from the merged model."
            )
        if not adapted:
            raise UserError(f"{key} holds all of adapter.targets, which leaves nothing for LoRA.")
        self.sizes = configured_sizes(self.config, base, adapted)
        self.modules = [module for module in adapted if {*self.sizes[module]} != {ABSENT}]
        if not self.modules:
            raise UserError("adapter.by_layer gives every layer the rank 0, which leaves nothing for LoRA.")
        if self.config.dora:
            self._check_dora()
            self.method = "DoRA"
        if _TABLES & {*self.modules} and (base.new_tokens or base.architecture.declares_tied):
            reason = "both LoRA and the rows of added tokens" if base.new_tokens else "T5's LoRA"
            raise UserError(
                f"peft cannot hold {reason} on the embedding or the head. "
                "Take those two out of adapter.targets."
            )
        if (base.new_tokens or self.base_tokens) and len(_TABLES & {*self.saved_modules}) == 1:
            both = " and ".join(self.target_names(sorted(_TABLES)))
            raise UserError(f"Where tokens' rows train, {key} must hold both or neither of {both}.")
        if self.marker:
            activation.require_constant_prefix(base, self.modules, self.saved_modules, self.base_tokens)
            self.config = dataclasses.replace(
                self.config, starts_at=self.config.starts_at or self.marker.text
            )

    def _check_dora(self) -> None:
        if self.marker:
            raise UserError(
                "adapter.dora rescales whole weights, so it cannot begin at adapter.starts_at (peft's "
                "alora_invocation_tokens). Leave one of the two out."
            )
        if bare := [module for module in self.modules if weight_map.is_bare(self.base.family, module)]:
            raise UserError(
                f"adapter.dora cannot act on {self.target_names(bare)[0]}, since peft has no DoRA for "
                "experts or their router. Name other layers in adapter.targets, or all-linear, which then "
                "leaves those out."
            )

    def as_loaded(self) -> Self:
        return self.without_marker() if self.marker and self.folders and not self._stored_marker else self

    @property
    def why_unmergeable(self) -> str:
        if not self.marker:
            return ""
        return (
            f"This LoRA acts only from {self.marker.text!r} on, so it cannot be merged into the weights. "
            "For a merged model, train without adapter.starts_at."
        )

    def train_rows(self, tokens: Sequence[int]) -> bool:
        if changed := _TABLES & {*self.modules, *self.saved_modules}:
            return "head" in changed
        if self.base.architecture.declares_tied or self.marker:
            return False
        self.base_tokens = sorted({*self.base_tokens, *tokens})
        return True

    def attach(self, model: Model) -> None:
        model.is_activated = bool(self.marker)
        for path in self.saved_modules:
            layer = model.module_at(path)
            for (leaf,), weight in nnx.to_flat_state(nnx.state(layer)):
                setattr(layer, str(leaf), declare(weight.get_value().shape, weight.axes, UnfrozenParam))
        for path in self.modules:
            parent, _, name = path.rpartition(".")
            setattr(model.module_at(parent), name, self._adapted_layer(model, path))
        model.deriving = tuple(
            path for path in self.modules if self.config.dora or len({*self.sizes[path]}) > 1
        )

    def _adapted_layer(self, model: Model, path: str) -> Embedding | Linear:
        layer = model.module_at(path)
        sizes = self.sizes[path]
        if isinstance(layer, Embedding):
            if self.config.dora:
                return dora.DoraEmbedding(layer, sizes[0], model.spec.padding_token)
            return LoraEmbedding(layer, sizes[0])
        if self.config.dora:
            return dora.DoraLinear(layer, sizes, self.config.dropout, path, model.runtime.dtype)
        return LoraLinear(layer, sizes, self.config.dropout, path)

    def initial_value(self, path: str, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
        """A factor's starting value. One of each pair is zero, so training starts from the base model."""
        if path == "embedding.lora_b":
            return generator.standard_normal(shape, np.float32)
        if path.endswith(".lora_a") and path != "embedding.lora_a":
            bound = shape[-1] ** -0.5
            return generator.uniform(-bound, bound, shape).astype(np.float32)
        return np.zeros(shape, np.float32)

    def measured_values(self, model: Model, trainable: Weights, frozen: Callable[[], Weights]) -> Weights:
        if not self.config.dora or self.folders:
            return {}
        return dora.initial_magnitudes(model, self.sizes, frozen() | trainable)

    def merged_change(self, trainable: Weights, module: str, layer: int | None) -> Change | None:
        place = layer or 0
        sizes = self.sizes[module]
        if sizes[place] == ABSENT:
            return None
        ((group, places),) = (
            (group, places) for group, places in rank_groups(sizes).items() if place in places
        )
        index = None if layer is None else places.index(place)

        def gathered(leaf: str) -> np.ndarray:
            return np.asarray(sharding.gather(trainable[weight_path(module, group, leaf)], index))

        change = _lora_change(module, gathered("lora_a"), gathered("lora_b"), np.float32(sizes[place].scale))
        if not self.config.dora:
            return change
        if module == "embedding":
            return dora.merged_embedding(change, gathered("magnitude"), self.base.table(module))
        return dora.merged_linear(change, gathered("magnitude"))

    def peft_names(self, path: str) -> list[str]:
        """The tensors in a PEFT folder that hold a trainable weight: one for each layer in its stack."""
        owner, _, leaf = path.rpartition(".")
        module, _, group = owner.rpartition(".")
        if module not in self.modules:
            return peft_names(self.base, path)
        names = peft_names(self.base, f"{module}.{leaf}")
        return [names[place] for place in rank_groups(self.sizes[module])[group]]

    def target_names(self, modules: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(weight_map.target_name(self.base.family, module) for module in modules))

    def to_peft(self, model: Model, trainable: Weights, dtype: str) -> dict[str, PeftContents]:
        base = self.base
        arrays: dict[str, np.ndarray] = {}
        for path, value in trainable.items():
            value = np.asarray(sharding.gather(value)).astype(jnp.dtype(dtype))
            arrays |= dict(zip(self.peft_names(path), value if is_stacked(path) else [value], strict=True))
        config: dict[str, Any] = {"peft_type": self.peft_type, "bias": "none"}
        config |= peft_config.layer_settings(self.config, base, self.sizes)
        # peft refuses dropout beside target_parameters.
        config["lora_dropout"] = 0.0 if "target_parameters" in config else self.config.dropout
        if self.config.dora:
            config["use_dora"] = True
        if self.marker:
            config["alora_invocation_tokens"] = list(self.marker.tokens)
        if base.family.untouched:  # A vision tower's layers have the same names.
            config["exclude_modules"] = f".*({'|'.join(base.family.untouched)}).*"
        if self.saved_modules:  # By their whole names, since peft takes `norm` for every name that ends so.
            whole = (name for module in self.saved_modules for name in peft_names(base, f"{module}.weight"))
            config["modules_to_save"] = [name.removeprefix(PREFIX).removesuffix(".weight") for name in whole]
        if self.tokens:
            names = self.target_names(["embedding"] if base.spec.tied else ["embedding", "head"])
            config["trainable_token_indices"] = {name: list(self.tokens) for name in names}
            if base.spec.head_bias:  # Resizing in transformers would give it other new entries.
                bias = base.tensors[base.names("head.bias")[0]].read()
                arrays[f"{PREFIX}{weight_map.HEAD}.token_adapter.base_layer.bias"] = bias
            if _has_untied_rows(base):
                _untie_rows(base, config["trainable_token_indices"], arrays)
        return {"": PeftContents(config, as_wrapped(arrays))}

    def _open(self, folder: Path, adaptable: Sequence[str]) -> None:
        """Takes the ranks, scales and targets of an adapter that peft or jaxft saved."""
        base, settings = self.base, peft_folder.read_settings(folder)
        for name in _UNSUPPORTED:
            if settings.values.get(name):
                raise settings.refuse(name, "Supported: LoRA, rsLoRA and DoRA.")
        if settings.values.get("init_lora_weights") not in _HARMLESS_INITIALISATIONS:
            raise settings.refuse("init_lora_weights", "It changes the base's weights. Convert it in peft.")
        stored = unwrapped(peft_folder.list_tensors(folder, base.family), settings)
        self._stored = {
            name: stored[name] for name in stored if not base.is_untouched(name.removeprefix(PREFIX))
        }
        for name in stored.keys() - self._stored.keys():  # Training on text leaves a tower's B at zero.
            if ".lora_A." not in name and not name.endswith(MAGNITUDE) and stored[name].read().any():
                raise UserError(
                    f"{folder} also tunes a part beside the text model ({name}), which jaxft would lose. "
                    "Merge it in peft, and start from the merged model."
                )
        peft_folder.check_base(folder, base)
        self._stored_marker = settings.values.get("alora_invocation_tokens") or ()
        if not isinstance(self._stored_marker, list | tuple) or not all(
            token in range(base.declared_spec.vocabulary) for token in self._stored_marker
        ):
            raise settings.refuse("alora_invocation_tokens", "It must list tokens of this model.")
        is_dora = settings.get("use_dora", bool, False)
        if self.config.dora and not is_dora:
            raise UserError(f"adapter.dora is set, but {folder} is not DoRA. Leave it out, or start anew.")
        found = [module for module in adaptable if self._stored.keys() & peft_names(base, f"{module}.lora_a")]
        if not found:
            raise UserError(f"{folder} adapts no layer of {base.source.name}. It is for another model.")
        targets = tuple(self.target_names(found))
        # A target also names its module in other stacks, where the adapter may lack it.
        targeted = weight_map.find_targets(base.family, targets, adaptable)
        self.config = peft_config.with_stored_sizes(
            dataclasses.replace(self.config, targets=targets, dora=is_dora),
            base,
            settings,
            [module for module in targeted if module not in self.saved_modules],
            self._stored,
        )
        # peft keeps a tied head the same as a resized embedding, but gives each saved module its own copy.
        is_copied = settings.values.get("modules_to_save") and not settings.values.get("ensure_weight_tying")
        self._shares_tables = base.stored_spec.tied and not is_copied
        listed = settings.values.get("trainable_token_indices") or {}
        by_name = listed if isinstance(listed, dict) else {base.family.modules["embedding"]: listed}
        embedding = base.family.modules["embedding"].rpartition(".")[2]
        self._listed = {
            "embedding" if name.endswith(embedding) else "head": tokens
            for name, tokens in by_name.items()
            if weight_map.is_table(base.family, name)
        }
        if not base.architecture.declares_tied:
            named = {token for tokens in self._listed.values() for token in tokens}
            self.base_tokens = sorted(named - {*base.new_tokens})
            if max(named, default=0) >= base.declared_spec.vocabulary:
                raise UserError(f"{folder} trains rows of tokens that the model lacks. {_LIST_TOKENS}")

    def stored_weights(self, model: Model) -> Weights:
        """The stored adapter's weights, by path. A layer to train whole that it lacks is left out."""
        if not self.folders:
            return {}
        base, unread, weights = self.base, dict(self._stored), {}
        if _has_untied_rows(base):  # Copies, which `_untie_rows` made.
            unread = {name: unread[name] for name in unread if ".embed_tokens.token_adapter" not in name}
        stored_as = {peft_folder.plain_name(name): name for name in unread}
        for path, array in model.abstract_trainable().items():
            module, _, leaf = path.rpartition(".")
            names = [stored_as.get(peft_folder.plain_name(name), name) for name in self.peft_names(path)]
            if leaf == "new_rows":
                weights[path] = base.table(module).rows(self.tokens)
                self._put_listed_rows(module, weights[path], self.tokens, unread)
            elif module not in self.saved_modules or names[0] in unread:
                shape = array.shape[1:] if is_stacked(path) else array.shape
                layers = [self._take(name, shape, unread) for name in names]
                weights[path] = np.stack(layers).reshape(array.shape).astype(np.float32)
        for module in sorted(_TABLES & {*self.saved_modules}):
            if (path := f"{module}.weight") in weights:
                self._put_listed_rows(module, weights[path], range(len(weights[path])), unread)
        tables = ["embedding.weight", "head.weight"]
        if self._shares_tables and (found := [weights[path] for path in tables if path in weights]):
            weights |= dict.fromkeys(tables, found[0])
        for name, tensor in unread.items():
            if not self._copies_the_base(name, tensor, model):
                raise UserError(
                    f"{self.folders[0]} holds {name}, which {self.method} has no place for. {_LIST_TOKENS} "
                    "Trained biases are not supported."
                )
        return weights

    def _take(self, name: str, shape: tuple[int, ...], unread: dict[str, tensors.Stored]) -> np.ndarray:
        expected = peft_shape(name, shape)
        if name not in unread or unread[name].shape != expected:
            raise UserError(
                f"{self.folders[0]} has no {name} of shape {expected}. It is for another model or other "
                "added tokens."
            )
        return from_peft(name, unread.pop(name).read(), shape)

    def _put_listed_rows(
        self, module: str, rows: np.ndarray, tokens: Sequence[int], unread: dict[str, tensors.Stored]
    ) -> None:
        """Overwrites those `rows` [len(tokens), E] that the folder's `trainable_token_indices` trained."""
        (name,) = peft_names(self.base, f"{module}.new_rows")
        if name in unread:
            listed = self._listed.get(module) or self._listed.get("embedding", [])
            for token, row in zip(
                listed, self._take(name, (len(listed), rows.shape[1]), unread), strict=True
            ):
                if token in tokens:
                    rows[tokens.index(token)] = row

    def _copies_the_base(self, name: str, tensor: tensors.Stored, model: Model) -> bool:
        """Whether the tensor is the base's: peft saves a whole embedding or head that it adapts."""
        plain = peft_folder.plain_name(name)
        for path in (*model.base_paths(), "head.weight"):
            if not is_stacked(path) and peft_names(self.base, path) == [plain]:
                own = self.base.tensors[self.base.names(model.stored_at(path))[0]].read()
                saved, kept = tensor.read(), np.setdiff1d(np.arange(len(own)), self.base.new_tokens)
                return own.shape == saved.shape and np.array_equal(own[kept].astype(saved.dtype), saved[kept])
        return False


def _lora_change(module: str, a: np.ndarray, b: np.ndarray, scale: np.float32) -> Change:
    if module == "embedding":
        return lambda rows, base: base + (b @ a[:, rows]).T * scale
    if is_expert(module):  # Its rows are experts, or else an expert and some of its rows.
        return lambda rows, base: base + (b[rows] @ a[rows[0] if isinstance(rows, tuple) else rows]) * scale
    return lambda rows, base: base + (b[rows] @ a) * scale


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
