"""What docs/python.md calls stable imports from where it did at each release, with the same arguments."""

import importlib
import inspect
import json

import pytest
import runs

from jaxft.config import default_config, loading
from jaxft.runs import identity

RELEASED = json.loads((runs.RELEASED / "names.json").read_text())
REMOVED = {"adapter.thaw"}  # CHANGELOG.md has the upgrade step of each.


def arguments(function):
    """Names in order, with `*` before one that is by keyword only, and `=` and its default after one."""
    return [
        ("*" if each.kind == each.KEYWORD_ONLY else "")
        + name
        + ("" if each.default is each.empty else f"={each.default!r}")
        for name, each in inspect.signature(function).parameters.items()
    ]


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_stable_name_takes_the_arguments_that_it_took(name):
    module, _, attributes = name.partition(":")
    found = importlib.import_module(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    if (expected := RELEASED["signatures"][name]) is None:
        return
    now = arguments(found)
    assert [each for each in now if each in expected] == expected
    positional = [each for each in expected if not each.startswith("*")]
    assert now[: len(positional)] == positional
    assert all("=" in each for each in now if each not in expected)


def test_every_released_config_key_keeps_its_default():
    kept = {name: value for name, value in RELEASED["keys"].items() if name not in REMOVED}
    assert kept.items() <= loading.flatten(default_config().to_dict()).items()


@pytest.mark.parametrize("recipe", RELEASED["folders"])
def test_a_recipe_keeps_its_default_folder(recipe):
    assert identity.job_folder(*loading.load_config(recipe, {})) == RELEASED["folders"][recipe]
