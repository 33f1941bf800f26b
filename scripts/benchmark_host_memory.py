"""Measure the host memory that loading and exporting a 3 GB model take. Linux, on the CPU.

The model has random weights in Qwen2.5-1.5B's shape, whose embedding alone is 0.47 GB. A figure is the peak
resident size, less that after the imports, less the arrays on the device.
"""

import argparse
import re
import tempfile
from pathlib import Path

import jax
from benchmarking.shapes import write_random_model

from jaxft.commands.model_setup import open_model
from jaxft.config import loading
from jaxft.exports.merged import export_merged
from jaxft.exports.tuned import Tuned


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=["lora", "none"], default="lora")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = write_random_model(Path(name, "model"), "qwen2.5-1.5b")
        keys = {"model.dtype": "bfloat16", "adapter.kind": options.kind, "adapter.targets": "all-linear"}
        _, adapted = open_model(loading.resolve({"model.name": str(folder), **keys}))
        before = resident("VmRSS")
        print(f"{(folder / 'model.safetensors').stat().st_size / 1e9:.2f} GB stored")
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        trainable, frozen = jax.block_until_ready((adapted.initial_trainable(0), adapted.load_frozen()))
        held = sum(array.nbytes for array in (trainable | frozen).values())
        print(f"arrays {held / 1e9:.2f} GB; loading {(resident('VmHWM') - before - held) / 1e9:.2f} GB more")
        export_merged(Tuned(adapted.base, adapted.model, adapted.adapter, trainable), Path(name, "export"))
        print(f"loading and exporting {(resident('VmHWM') - before - held) / 1e9:.2f} GB more")


if __name__ == "__main__":
    main()
