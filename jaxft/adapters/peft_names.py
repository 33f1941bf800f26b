"""Where a PEFT folder holds each of LoRA's weights, and in what shape."""

import re
from collections.abc import Mapping

import numpy as np

from jaxft.families import weight_map
from jaxft.families.base import ModelSettings
from jaxft.hf.base_model import BaseModel
from jaxft.hf.peft_folder import PREFIX
from jaxft.hf.tensors import Stored

_WRAPPED = re.compile(r"(.*\.experts)(\.base_layer)?(\.lora_[AB]\.weight)")
_FUSED = ("gate_up_proj", "down_proj")


def peft_names(base: BaseModel, path: str) -> list[str]:
    """The tensors in a PEFT folder that hold the weight at `path`: one, or one for each layer.

    For experts these name the parameter, which `as_wrapped` then takes out.
    """
    module, _, leaf = path.rpartition(".")
    factor = leaf.removeprefix("lora_").upper()
    if leaf == "new_rows":
        leaf = "token_adapter.trainable_tokens_delta"  # Despite its name, it holds the rows themselves.
    elif leaf.startswith("lora_"):
        leaf = f"lora_embedding_{factor}" if module == "embedding" else f"lora_{factor}.weight"
    names = [weight_map.HEAD] if module == "head" else base.module_names(module)
    return [f"{PREFIX}{name}.{leaf}" for name in names]


def as_wrapped(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Puts the experts' factors, A [X, rank, I] and B [X, O, rank], as peft's `target_parameters` has them.

    peft wraps the experts' module once for each parameter, so only the depth tells the two apart.
    """
    wrapped = {}
    for name, array in arrays.items():
        if match := re.fullmatch(rf"(.*\.experts)\.({'|'.join(_FUSED)})(\.lora_[AB]\.weight)", name):
            module, parameter, leaf = match.groups()
            is_inner = parameter == _FUSED[0] and f"{module}.{_FUSED[1]}{leaf}" in arrays
            name = module + ".base_layer" * is_inner + leaf
            array = (
                array.reshape(-1, array.shape[2])
                if "lora_A" in leaf
                else array.transpose(1, 2, 0).reshape(array.shape[1], -1)
            )
        wrapped[name] = array
    return wrapped


def unwrapped(stored: Mapping[str, Stored], settings: ModelSettings) -> dict[str, Stored]:
    """A folder's tensors, with the experts' named as in `peft_names`."""
    targets = map(str, settings.get("target_parameters", list, []))
    outer = _FUSED[any(each.endswith(_FUSED[1]) for each in targets)]
    named = {}
    for name, tensor in stored.items():
        match = _WRAPPED.fullmatch(name)
        named[f"{match[1]}.{_FUSED[0] if match[2] else outer}{match[3]}" if match else name] = tensor
    return named


def by_expert(name: str, factor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A stored factor in the model's `shape`. A lower rank is filled up with zeros, which then stay zero."""
    if ".lora_A." in name:
        split = factor.reshape(shape[0], -1, factor.shape[1])
    else:
        split = factor.reshape(len(factor), -1, shape[0]).transpose(2, 0, 1)
    return np.pad(split, [(0, wanted - size) for wanted, size in zip(shape, split.shape, strict=True)])


def patterned(settings: ModelSettings, key: str, name: str, default: float) -> float:
    """What `rank_pattern` or `alpha_pattern` gives the module or parameter of this name, as in peft."""
    patterns = ModelSettings(settings.get(key, dict, {}), settings.source)
    try:
        matches = [each for each in patterns.values if re.match(rf"(.*\.)?({each})$", name)]
    except re.error as error:
        raise settings.refuse(key, f"It holds a faulty pattern ({error}).") from error
    return patterns.positive(matches[0]) if matches else default
