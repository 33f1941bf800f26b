"""`jaxft_prompt.json`: the keys with which an export's text-to-SQL prompts are built again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxft.errors import UserError
from jaxft.system import storage

FILE = "jaxft_prompt.json"
_TASK = "jaxft.tasks.bird:BirdTask"
_OPTIONS = (
    "prompt",
    "template",
    "evidence",
    "descriptions",
    "example_values",
    "matched_values",
    "exclude_columns",
    "constrain",
)
_LENGTHS = (("model", "max_length"), ("evaluation", "max_new_tokens"))  # They decide how a schema shrinks.
_KEYS = {*(f"tasks.bird.{name}" for name in _OPTIONS), *map(".".join, _LENGTHS)}


def of_run(record: Mapping[str, Any]) -> dict[str, Any]:
    """From a run's `config.json`. Empty if it has no text-to-SQL task."""
    task = next((each for each in record["tasks"].values() if each["task"] == _TASK), None)
    if task is None:
        return {}
    options = {f"tasks.bird.{name}": task[name] for name in _OPTIONS if name in task}
    return options | {f"{section}.{name}": record[section][name] for section, name in _LENGTHS}


def read(folder: Path) -> dict[str, Any]:
    """Empty if the folder has none."""
    if not (path := folder / FILE).is_file():
        return {}
    keys = storage.read_json(path)
    # Anyone may have written it, so it can set no other key, and name no file.
    template = str(keys.get("tasks.bird.template") or "{{") if isinstance(keys, dict) else ""
    if "{{" not in template or not keys.keys() <= _KEYS:
        raise UserError(f"{path} has settings that this jaxft does not know. Upgrade jaxft, or export again.")
    return dict(keys)
