"""The files beside the weights in either export: tokenizer, chat template, generation config and card."""

import json
import shutil
from pathlib import Path
from typing import Any

from jaxft.data.template import own_template
from jaxft.exports.tuned import Tuned
from jaxft.families import weight_map
from jaxft.families.base import ModelSettings
from jaxft.hf.peft_folder import BASE_CONFIG_FILE
from jaxft.hf.vocabulary import PROCESSOR_TEMPLATE, implied_settings, special_ids
from jaxft.system import storage

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    PROCESSOR_TEMPLATE,
    "preprocessor_config.json",
    "processor_config.json",
)


def copy_tokenizer(source: Path, folder: Path) -> None:
    for name in _TOKENIZER_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)


def exported_config(tuned: Tuned) -> ModelSettings:
    """The base's `config.json`, with what the run changed and the tokenizer's ids."""
    # `auto_map` points at code that is not exported.
    return tuned.base.settings.changed(special_ids(tuned.base.tokenizer)).without("auto_map")


def quantization_config(tuned: Tuned) -> dict[str, Any] | None:
    """What makes transformers quantise the base as this run did. None if the run did not."""
    base = tuned.base
    if base.is_saved_quantized or not tuned.model.quantized_paths():
        return None
    whole = [weight_map.target_name(base.family, module) for module in tuned.adapter.saved_modules]
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": base.stored_dtype or "float32",
        "llm_int8_skip_modules": sorted({weight_map.HEAD, *base.family.untouched, *whole}),
    }


def write_companions(tuned: Tuned, folder: Path, *, adapter: bool) -> None:
    _write_tokenizer(tuned, folder)
    generation = tuned.base.generation_config | special_ids(tuned.base.tokenizer)
    generation.pop("_from_model_config", None)  # With it, transformers may prefer config.json's ids.
    if stops := tuned.base.stop_tokens(*tuned.terminators):
        generation["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    storage.write_json(folder / "generation_config.json", generation)
    storage.write_text(folder / "README.md", model_card(tuned, adapter=adapter))


def _write_tokenizer(tuned: Tuned, folder: Path) -> None:
    # Copied and patched rather than saved again, so that any transformers that read the base reads these.
    base, path = tuned.base, folder / "tokenizer_config.json"
    copy_tokenizer(base.tokenizer_folder, folder)
    config = (storage.read_json(path) if path.exists() else {}) | implied_settings(base.tokenizer_folder)
    if tuned.chat_template:
        storage.write_text(folder / "chat_template.jinja", tuned.chat_template)
        if (folder / PROCESSOR_TEMPLATE).exists():
            storage.write_json(folder / PROCESSOR_TEMPLATE, {"chat_template": tuned.chat_template})
        if "chat_template" in config:  # Some servers look here first.
            config["chat_template"] = tuned.chat_template
    elif (folder / PROCESSOR_TEMPLATE).exists() and not config.get("chat_template"):
        storage.write_text(folder / "chat_template.jinja", own_template(base.tokenizer.chat_template))
    if base.reach > base.stored_reach:
        config["model_max_length"] = max(config.get("model_max_length") or 0, base.reach)
    if base.config.changes_tokenizer:
        tokenizer = base.tokenizer
        for stale in ("special_tokens_map.json", "added_tokens.json", "spiece.model"):
            (folder / stale).unlink(missing_ok=True)
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
        config |= tokenizer.special_tokens_map
        added = tokenizer.added_tokens_decoder
        config["added_tokens_decoder"] = {str(index): token.__getstate__() for index, token in added.items()}
    if config:
        storage.write_json(path, config)


def model_card(tuned: Tuned, *, adapter: bool) -> str:
    source = tuned.base.source
    lines = ["---", f"library_name: {'peft' if adapter else 'transformers'}", "tags: [jaxft]"]
    lines += [f"base_model: {source.name}"] if source.revision else []
    revision = f" at revision `{source.revision}`" if source.revision else ""
    lines += ["---", "", f"# {source.name.rpartition('/')[2]}, fine-tuned", ""]
    lines.append(f"Trained with jaxft from `{source.name}`{revision}, by {tuned.adapter.method}.")
    if tuned.model.quantized_paths():
        held = (
            "It belongs on that base."
            if adapter
            else "These weights are those, dequantised, with the adapter added."
        )
        lines.append(f"The base's layers were held in 4 bits (NF4). {held}")
    if marker := tuned.adapter.marker:
        lines.append(
            f"It is an activated LoRA: it acts from the last {marker.text!r} in a prompt, "
            "and cannot be merged."
        )
    if adapter:
        lines += _loading_section(tuned)
    if tuned.scores:
        lines += ["", "## Held-out scores", "", "| metric | value |", "|---|---|"]
        lines += [f"| {name} | {value:.5g} |" for name, value in tuned.scores.items()]
    for title, values in tuned.provenance.items():
        lines += ["", f"## {title}", "", "```json", json.dumps(values, indent=2, ensure_ascii=False), "```"]
    return "\n".join(lines) + "\n"


def _loading_section(tuned: Tuned) -> list[str]:
    base, lines = tuned.base, ["", "## Loading", ""]
    revision = f", revision={base.source.revision!r}" if base.source.revision else ""
    arguments = f"{base.source.name!r}{revision}"
    code = ["import peft, transformers", "", "# `adapter` is the path of this folder."]
    if base.rope_changed:
        lines += ["**This adapter was trained with changed RoPE settings, and is wrong without them.**", ""]
        code.append(f'config = transformers.AutoConfig.from_pretrained(f"{{adapter}}/{BASE_CONFIG_FILE}")')
        arguments += ", config=config"
    if quantization := quantization_config(tuned):
        code.append(f"in_4_bits = transformers.BitsAndBytesConfig(**{quantization!r})")
        arguments += ", quantization_config=in_4_bits"
    if base.new_tokens and not tuned.adapter.peft_loads_new_rows:
        lines += ["**peft does not load the rows of added tokens that were trained with this prefix.**", ""]
    code.append(f"model = transformers.{base.architecture.auto_class}.from_pretrained({arguments})")
    if base.is_resized:
        code.append(f"model.resize_token_embeddings({base.spec.vocabulary})")
    code.append("model = peft.PeftModel.from_pretrained(model, adapter)")
    return [*lines, "```python", *code, "```"]
