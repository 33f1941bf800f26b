"""Someone else's release must not reach an installation before it has been tested."""

import importlib.metadata
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FAST_MOVING = {"jax", "flax", "optax", "orbax-checkpoint", "grain", "transformers", "datasets", "numpy"}


def upper_bounds(lines):
    requirements = (Requirement(line) for line in lines if not line.startswith("#"))
    return {
        each.name: spec.version for each in requirements for spec in each.specifier if spec.operator == "<="
    }


CONSTRAINTS = upper_bounds((ROOT / "constraints.txt").read_text().splitlines())


def test_fast_moving_packages_are_bounded_at_their_tested_versions():
    bounds = upper_bounds(PROJECT["dependencies"])
    assert bounds.keys() >= FAST_MOVING and bounds.items() <= CONSTRAINTS.items()


def test_every_package_that_jaxft_names_for_its_tests_is_bounded():
    named = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["dev"]]
    assert {canonicalize_name(Requirement(each).name) for each in named} - CONSTRAINTS.keys() == {"jaxft"}


def test_each_accelerators_extra_names_one_that_jax_has():
    offered = importlib.metadata.metadata("jax").get_all("Provides-Extra")
    for extra, expected in (("cuda", "cuda13"), ("cuda12", "cuda12"), ("tpu", "tpu")):
        assert Requirement(PROJECT["optional-dependencies"][extra][0]).extras == {expected} <= {*offered}
