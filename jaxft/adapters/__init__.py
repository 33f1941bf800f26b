"""What trains. An adapter is one file that subclasses `base.Adapter`, listed here by its `adapter.kind`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxft.adapters.base import Adapter
from jaxft.adapters.lora import Lora
from jaxft.adapters.prefix import PrefixTuning
from jaxft.config.keys import AdapterConfig
from jaxft.errors import UserError
from jaxft.families.base import ModelSettings
from jaxft.hf import peft_folder
from jaxft.hf.base_model import BaseModel
from jaxft.models.base import Model

KINDS: dict[str, type[Adapter]] = {"lora": Lora, "prefix": PrefixTuning, "none": Adapter}


def make_adapter(
    config: AdapterConfig,
    base: BaseModel,
    plain: Model,
    prefixes: Mapping[str, str],
    tasks: Sequence[str] = (),
) -> Adapter:
    """Builds the adapter that the config asks for, or that the folders it names hold.

    `prefixes` holds each task's `prefix` key, and `tasks` those that have their own in a checkpoint.
    """
    kind: Any = config.kind
    folders = []
    if kind == "none" and (config.load_from or any(prefixes.values())):
        raise UserError(
            "adapter.kind=none cannot load an adapter. To tune all weights, start from an export."
        )
    if kind == "none" and base.config.quantize != "none":
        raise UserError(
            "model.quantize is for frozen weights, and adapter.kind=none trains them all. Use lora."
        )
    if any(prefixes.values()):
        if config.load_from or not all(prefixes.values()):
            raise UserError(
                "Give every task its own `prefix` and leave adapter.load_from empty, or give none."
            )
        kind, tasks = "prefix", list(prefixes)
        folders = [peft_folder.find(f"tasks.{task}.prefix", path, task) for task, path in prefixes.items()]
    elif config.load_from:
        folders = [peft_folder.find("adapter.load_from", config.load_from)]
        settings = ModelSettings.read(folders[0] / peft_folder.CONFIG_FILE)
        kinds = {adapter.peft_type: name for name, adapter in KINDS.items() if adapter.peft_type}
        if not (kind := kinds.get(settings.get("peft_type", str))):
            raise settings.refuse("peft_type", f"Supported: {' and '.join(kinds)}.")
    for name in ("modules_to_save", "starts_at", "dora", "by_layer"):
        if getattr(config, name) and kind != "lora":
            raise UserError(f"adapter.{name} is for LoRA, and adapter.kind is {kind}.")
    return KINDS[kind](dataclasses.replace(config, kind=kind), base, plain, folders, tasks)
