"""Finding a PEFT folder, and checking that it was made for the model at hand."""

from pathlib import Path
from typing import Any

from jaxft.errors import UserError
from jaxft.families import read_family
from jaxft.hf.base_model import BaseModel
from jaxft.system import storage, terminal

WEIGHTS_FILE, CONFIG_FILE = "adapter_model.safetensors", "adapter_config.json"
TOKENS_FILE = "jaxft_tokens.json"
"""Lists the added tokens, beside an adapter that was trained with some."""
BASE_CONFIG_FILE = "base_model_config.json"
"""The model's `config.json`, beside an adapter that was trained with changed RoPE."""


def search(name: str, task: str = "") -> Path | None:
    """The PEFT folder that `name` is or holds. A run with several prefixes holds one for each task."""
    root = Path(name).expanduser()
    places = root / "adapter" / task, root / "adapter", root / task, root
    return next((p for p in places if (p / CONFIG_FILE).exists() and (p / WEIGHTS_FILE).exists()), None)


def find(key: str, name: str, task: str = "") -> Path:
    if folder := search(name, task):
        return folder
    raise UserError(f"{key}={name} must be a folder with {CONFIG_FILE} and {WEIGHTS_FILE}.")


def added_tokens(base: BaseModel) -> list[str]:
    return base.tokenizer.convert_ids_to_tokens(list(base.new_tokens))


def token_keys(folder: Path) -> dict[str, Any]:
    """The `model` keys that added the adapter's tokens."""
    keys = storage.read_json(folder / TOKENS_FILE)["keys"] if (folder / TOKENS_FILE).exists() else {}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in keys.items()}


def check_base(folder: Path, base: BaseModel) -> None:
    """Checks that the model has the added tokens and the RoPE that the adapter was trained with."""
    if (folder / BASE_CONFIG_FILE).exists():
        rope = base.family.read_spec(read_family(folder / BASE_CONFIG_FILE)[1]).rope
        problem = (
            f"{folder} was trained with other RoPE: model.rope.type={rope.type.replace('default', 'none')}, "
            f"factor {rope.factor:g} and base {rope.base:g}."
        )
        if not rope.turns_like(base.declared_spec.rope):
            if not base.rope_changed:
                raise UserError(f"{problem} Set those.")
            terminal.warn(f"{problem} It is wrong under these other settings until it is trained further.")
    keys = token_keys(folder)
    if keys and storage.read_json(folder / TOKENS_FILE)["tokens"] != added_tokens(base):
        needed = ", ".join(f"model.{name}={value!r}" for name, value in keys.items() if value)
        raise UserError(f"{folder} was trained with other added tokens. Set {needed}.")
