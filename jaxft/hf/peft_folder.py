"""What all PEFT folders have in common."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxft import storage, terminal
from jaxft.errors import UserError
from jaxft.families.base import ModelSettings
from jaxft.hf import tensors
from jaxft.hf.base_model import BaseModel
from jaxft.hf.companions import exported_config, write_companions
from jaxft.hf.tuned import BASE_CONFIG_FILE, Tuned

WEIGHTS_FILE, CONFIG_FILE = "adapter_model.safetensors", "adapter_config.json"
_TOKENS_FILE = "jaxft_tokens.json"


def search(name: str, task: str = "") -> Path | None:
    """The PEFT folder that `name` is or holds. A run with several prefixes holds one for each task."""
    root = Path(name).expanduser()
    places = root / "adapter" / task, root / "adapter", root / task, root
    return next((p for p in places if (p / CONFIG_FILE).exists() and (p / WEIGHTS_FILE).exists()), None)


def find(key: str, name: str, task: str = "") -> Path:
    if folder := search(name, task):
        return folder
    raise UserError(f"{key}={name} must be a folder with {CONFIG_FILE} and {WEIGHTS_FILE}.")


def write(tuned: Tuned, folder: Path, config: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Checks the tensors by reading them back."""
    base = tuned.base
    for name, array in arrays.items():
        tensors.require_finite(name, array)
    common = {
        "task_type": "SEQ_2_SEQ_LM" if base.spec.encoder_layers else "CAUSAL_LM",
        "base_model_name_or_path": base.source.name,
        "revision": base.source.revision,
        "inference_mode": True,
    }
    storage.write_json(folder / CONFIG_FILE, {**config, **common})
    tensors.write_file(folder / WEIGHTS_FILE, [tensors.Pending.of(*item) for item in arrays.items()])
    write_companions(tuned, folder, adapter=True)
    if base.new_tokens:
        keys = {name: getattr(base.config, name) for name in ("characters", "pad_token", "special_tokens")}
        storage.write_json(folder / _TOKENS_FILE, {"keys": keys, "tokens": _new_tokens(base)})
    if base.rope_changed:
        stored_size = {
            "vocab_size": base.stored_spec.vocabulary,
            "pad_token_id": base.stored_spec.padding_token,
        }
        storage.write_json(folder / BASE_CONFIG_FILE, exported_config(tuned) | stored_size)
        terminal.warn("The adapter needs its changed RoPE settings. Its README.md shows how to load them.")
    written = tensors.list_file(folder / WEIGHTS_FILE)
    for name, array in arrays.items():
        if name not in written or written[name].read().tobytes() != array.tobytes():
            raise RuntimeError(f"{name} did not read back as it was written, so no adapter was exported.")


def _new_tokens(base: BaseModel) -> list[str]:
    return base.tokenizer.convert_ids_to_tokens(list(base.new_tokens))


def token_keys(folder: Path) -> dict[str, Any]:
    """The `model` keys that added the adapter's tokens."""
    keys = storage.read_json(folder / _TOKENS_FILE)["keys"] if (folder / _TOKENS_FILE).exists() else {}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in keys.items()}


def check_base(folder: Path, base: BaseModel) -> None:
    """That the model has the added tokens and the RoPE that the adapter was trained with."""
    if (folder / BASE_CONFIG_FILE).exists():
        rope = base.family.read_spec(ModelSettings.read(folder / BASE_CONFIG_FILE)).rope
        problem = (
            f"{folder} was trained with other RoPE: model.rope.type={rope.type.replace('default', 'none')}, "
            f"factor {rope.factor:g} and base {rope.base:g}."
        )
        if not rope.turns_like(base.declared_spec.rope):
            if not base.rope_changed:
                raise UserError(f"{problem} Set those.")
            terminal.warn(f"{problem} It is wrong under these other settings until it is trained further.")
    if (keys := token_keys(folder)) and storage.read_json(folder / _TOKENS_FILE)["tokens"] != _new_tokens(
        base
    ):
        needed = ", ".join(f"model.{name}={value!r}" for name, value in keys.items() if value)
        raise UserError(f"{folder} was trained with other added tokens. Set {needed}.")
