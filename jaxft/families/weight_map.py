"""Translates the decoder's paths to transformers' names for tensors and modules.

The decoder keeps PyTorch's layouts, so one table serves loading and export, and no value is rearranged.
"""

import re
from collections.abc import Mapping, Sequence

from jaxft.errors import UserError, suggest
from jaxft.families.base import Family
from jaxft.models.base import is_stacked

HEAD = "lm_head"
"""The head's module in transformers, also where its tensor is stored under another name."""

# Old checkpoints store these, though they follow from the config. T5's are copies of `shared`, or unused.
_BUFFER = re.compile(
    r".*\.(rotary_emb\.inv_freq|attention\.bias|attention\.masked_bias)"
    r"|(en|de)coder\.embed_tokens\.weight|.*EncDecAttention\.relative_attention_bias\.weight"
)


def is_buffer(name: str) -> bool:
    return bool(_BUFFER.fullmatch(name))


def is_untouched(family: Family, name: str) -> bool:
    """Whether a tensor of the model, or of an adapter, belongs to a part beside the text model."""
    return any(part in name.split(".") for part in family.untouched)


def renamed(name: str, prefixes: Mapping[str, str]) -> str:
    return next((new + name[len(old) :] for old, new in prefixes.items() if name.startswith(old)), name)


def tensor_names(family: Family, path: str, layers: int) -> list[str]:
    """The checkpoint's name for the tensor at `path`; for a stacked path, one name for each layer."""
    module, _, leaf = path.rpartition(".")
    template = f"{family.modules[module]}.{leaf}"
    return [template.format(i=index) for index in range(layers)] if "{i}" in template else [template]


def target_name(family: Family, module: str) -> str:
    """A module as peft's `target_modules` names it."""
    name = HEAD if module == "head" else family.modules[module]
    short = name.rpartition(".")[2]
    is_ambiguous = sum(other.endswith(f".{short}") for other in family.modules.values()) > 1
    return name.rpartition("{i}.")[2] if is_ambiguous else short


def find_targets(
    family: Family, targets: Sequence[str], modules: Sequence[str], key: str = "adapter.targets"
) -> tuple[str, ...]:
    """The `modules` that peft would take `targets`, the value of the config's `key`, to mean."""
    chosen = set()
    for target in targets:
        if target == "all-linear":
            found = [module for module in modules if is_stacked(module)]
        elif target == HEAD:
            found = ["head"]
        else:
            found = [module for module in modules if f".{family.modules[module]}".endswith(f".{target}")]
        if not found:
            names = {"all-linear", *(target_name(family, module).rpartition(".")[2] for module in modules)}
            raise UserError(f"{key}: this model has no layer {target!r}. {suggest(target, names)}")
        chosen.update(found)
    return tuple(sorted(chosen))


def is_table(family: Family, name: str) -> bool:
    """Whether a module's name, whole or its end, is that of the embedding or the head."""
    tables = HEAD, family.modules["head"], family.modules["embedding"]
    return name.rpartition(".")[2] in {table.rpartition(".")[2] for table in tables}
