"""Translates the decoder's paths to transformers' names for tensors and modules.

The decoder keeps PyTorch's layouts, so one table serves loading and export.
"""

import re
from collections.abc import Mapping, Sequence

from jaxft.errors import UserError, suggest
from jaxft.families.base import Family
from jaxft.models.base import in_first_stack, is_expert, is_stacked

HEAD = "lm_head"
"""The head's module in transformers, also where its tensor is stored under another name."""

# Old checkpoints store these, though they follow from the config. T5's are copies of `shared`, or unused.
_BUFFER = re.compile(
    r".*\.(rotary_emb\.inv_freq|attention\.bias|attention\.masked_bias)"
    r"|(en|de)coder\.embed_tokens\.weight|.*EncDecAttention\.relative_attention_bias\.weight"
)


def is_buffer(name: str) -> bool:
    return bool(_BUFFER.fullmatch(name))


def renamed(name: str, prefixes: Mapping[str, str]) -> str:
    found = (old for old in prefixes if name.startswith(old) or (old[0] == "." and old in name))
    return next((name.replace(old, prefixes[old], 1) for old in found), name)


def module_name(family: Family, module: str) -> str:
    return family.modules[in_first_stack(module)]


def module_names(family: Family, module: str, layers: Sequence[int]) -> list[str]:
    """transformers' name for a module; for one in a stack, that in each of its `layers`."""
    template = module_name(family, module)
    return [template.format(i=index) for index in layers] if "{i}" in template else [template]


def tensor_names(family: Family, path: str, layers: Sequence[int]) -> list[str]:
    module, _, leaf = path.rpartition(".")
    end = {"weight": "", "bias": "_bias"}[leaf] if is_expert(path) else f".{leaf}"
    return [name + end for name in module_names(family, module, layers)]


def is_bare(family: Family, module: str) -> bool:
    """Whether transformers holds this matrix as a parameter, which peft reaches by `target_parameters`."""
    return is_expert(module) or (module.endswith(".router") and family.bare_router)


def target_name(family: Family, module: str) -> str:
    """A module as peft's `target_modules` names it."""
    name = HEAD if module == "head" else module_name(family, module)
    short = name.rpartition(".")[2]
    is_ambiguous = sum(other.endswith(f".{short}") for other in family.modules.values()) > 1
    # Where there are experts, peft takes an MLP's short names for theirs too.
    is_ambiguous |= any(map(is_expert, family.modules)) and bool(re.search(r"\.(mlp|mixture)\.", module))
    return name.rpartition("{i}.")[2] if is_ambiguous else short


def find_targets(
    family: Family, targets: Sequence[str], modules: Sequence[str], key: str = "adapter.targets"
) -> tuple[str, ...]:
    """The `modules` that `targets`, the value of the config's `key`, name by the ends of their names."""

    def names(module: str) -> list[str]:
        own = module_name(family, module)
        if not is_expert(module):
            return [own]
        separate = family.expert_matrices[:2] if module.endswith(".up") else family.expert_matrices[2:]
        return [own, *(f"{own.rpartition('.')[0]}.{each}" for each in separate)]

    chosen = set()
    for target in targets:
        if target == "all-linear":
            found = [each for each in modules if is_stacked(each) or each.startswith("layer_inputs.")]
            found = [each for each in found if not each.endswith(".router")]
        elif target == HEAD:
            found = ["head"]
        else:
            end = "." + target.removesuffix(".weight")
            found = [module for module in modules if any(f".{name}".endswith(end) for name in names(module))]
        if not found:
            known = {"all-linear", *(target_name(family, module).rpartition(".")[2] for module in modules)}
            raise UserError(f"{key}: this model has no layer {target!r}. {suggest(target, known)}")
        chosen.update(found)
    return tuple(sorted(chosen))


def is_table(family: Family, name: str) -> bool:
    """Whether a module's name, whole or its end, is that of the embedding or the head."""
    tables = HEAD, family.modules["head"], family.modules["embedding"]
    return name.rpartition(".")[2] in {table.rpartition(".")[2] for table in tables}
