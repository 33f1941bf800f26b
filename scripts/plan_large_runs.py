"""Compile the large runs of docs/results.md, and check that none gathers a whole stack of layers.

Start it through with_compiler.sh. Memory depends on shapes alone, so each model is a config.json with a byte
tokenizer, and the data is the embedded sample.
"""

import argparse
import dataclasses
import math
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from benchmarking.prefixes import over_prefixes
from benchmarking.shapes import SHAPES, write_model
from compile_attention import count_kernels

from jaxft.commands.model_setup import make_runtime, open_model
from jaxft.config import loading
from jaxft.config.keys import MeshConfig
from jaxft.data.corpus import TokenSequence
from jaxft.data.rows import Packing
from jaxft.data.stream import Stream
from jaxft.devices.memory import Room
from jaxft.devices.targets import Target
from jaxft.planning.memory import Footprint
from jaxft.training import sizing
from jaxft.training.objectives.supervised import SupervisedProcedure
from jaxft.training.sizing import Memory

QWEN_7B, LLAMA_8B, LLAMA_70B = (SHAPES[name] for name in ("qwen2.5-7b", "llama-3-8b", "llama-3-70b"))
LONG = {"model.max_length": "131072", "train.rows_per_step": "1", "mesh.context": "-1"}
CASES: dict[str, tuple[dict[str, Any], str, dict[str, str]]] = {
    "sample-gpu": (SHAPES["smollm2-135m"], "h100-1", {}),
    "bird-tpu": (QWEN_7B, "v5e-8", {}),
    "bird-gpu": (QWEN_7B, "h100-1", {}),
    "bird-unrolled-gpu": (QWEN_7B, "h100-1", {"model.unroll": "always"}),
    "constant-gpu": (QWEN_7B, "h100-1", {"model.remat": "dots", "train.microbatches": "8"}),
    "bird-mosaic": (QWEN_7B, "h100-1", {"model.attention": "mosaic_gpu"}),
    "experts-gpu": (SHAPES["qwen3-30b-a3b"], "h100-1", {"adapter.expert_rank": "4"}),
    "experts-nf4-gpu": (SHAPES["qwen3-30b-a3b"], "h100-1", {"model.quantize": "nf4"}),
    "experts-tpu": (SHAPES["qwen3-30b-a3b"], "v6e-8", {}),
    "hybrid-gpu": (SHAPES["qwen3.5-9b"], "h100-1", {}),
    "8b-full": (LLAMA_8B, "v6e-8", {"adapter.kind": "none"}),
    "8b-long": (LLAMA_8B, "v6e-8", LONG),
    "70b": (
        LLAMA_70B,
        "v5e-64",
        {"model.max_length": "4096", "train.rows_per_step": "16", "mesh.context": "4"},
    ),
}


def compile_case(
    folder: Path, recipe: str, model: dict[str, Any], target: str, keys: dict[str, str], prefixes: int = 0
) -> tuple[Memory, list[str], list[str]]:
    """The memory, and the weights that the program gathers as whole stacks and as single layers."""
    _, config = loading.load_config(recipe, {"model.name": str(write_model(folder, model)), **keys})
    _, adapted = open_model(dataclasses.replace(config, mesh=MeshConfig()))
    example = TokenSequence(np.arange(2), np.arange(2) > 0)
    stream = Stream([example], Packing(config.row_length, 1), config.train, seed=None)
    hardware = Target.named(target)
    built = adapted.build(adapted.base.expected_spec, make_runtime(config, adapted.base, hardware.devices))
    procedure = over_prefixes(prefixes) if prefixes else SupervisedProcedure(stream, config.train.balance)
    room = Room(hardware.capacity, hardware.compiler_options)
    settled, memory = sizing.fastest(config, built, procedure, room)
    print(f"  with model.remat={settled.model.remat} and train.microbatches={settled.train.microbatches}")
    print(f"  by arithmetic: {Footprint(config, built).measure(settled, built, procedure, room)}")
    text = memory.program.as_text() if memory.program else ""
    results = " ".join(re.findall(r"= (.*?) all-gather(?:-start)?\(", text))
    shapes = {tuple(map(int, found.split(","))) for found in re.findall(r"\w\[([\d,]+)\]", results)}
    # A long row's keys or states can be just as many as a stack's weights.
    is_long = config.row_length > adapted.base.declared_spec.mlp_width
    sizes = {math.prod(shape) for shape in shapes if not (is_long and config.row_length in shape)}
    print(f"  the largest arrays gathered: {sorted(shapes, key=math.prod, reverse=True)[:8]}")
    weights = {
        path: parameter.shape
        for path, parameter in built.parameters().items()
        if parameter.is_layer_matrix and path.endswith(".weight")
    }
    # By the number of elements, since the compiler may reshape or transpose what it gathers.
    stacks, layers = (
        [p for p, shape in weights.items() if math.prod(shape[cut:]) in sizes] for cut in (0, 1)
    )
    return memory, stacks, layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    jax.config.update("jax_enable_compilation_cache", False)
    is_well = True
    for name in parser.parse_args().cases:
        model, target, keys = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            recipe = "bird" if name.startswith("sample") else "bird:full"
            prefixes = 69 if name.startswith("constant") else 0
            memory, stacks, layers = compile_case(Path(folder), recipe, model, target, keys, prefixes)
        print(f"{name} on {target} with {keys}: {memory}")
        print(f"  gathered by layer: {len(layers)} weights; as a whole stack: {stacks or 'none'}", flush=True)
        # Three sweeps, and on a TPU splash's three as well. More would mean that attention is computed again.
        expected = 6 if Target.named(target).is_tpu else 3
        expected *= 2 if "mesh.context" in keys else 1  # There a device attends in two halves.
        expected *= model["num_hidden_layers"] if "model.unroll" in keys else 1
        kernels = count_kernels(text := memory.program.as_text() if memory.program else "")
        print(f"  attention kernels: {kernels}{', on Mosaic GPU' * ('mosaic_gpu_v2' in text)}", flush=True)
        is_well &= kernels == expected or bool(prefixes)  # The count is that of an ordinary step.
        is_well &= memory.fits and not stacks and (bool(layers) or Target.named(target).size == 1)
    sys.exit(0 if is_well else 1)


if __name__ == "__main__":
    main()
