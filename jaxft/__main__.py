"""Fine-tune Hugging Face language models in JAX, and export them back to PyTorch."""

import argparse
import importlib
import sys

from jaxft import __version__, cli

COMMANDS = {
    "train": "train, evaluate, keep the best checkpoint and export it",
    "evaluate": "score a checkpoint or a model",
    "export": "write Hugging Face weights or a PEFT adapter",
    "score": "score a BIRD prediction file",
    "generate": "answer a prompt, or a question about a SQLite file",
    "plan": "show what a run would do, and whether it fits",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="jaxft", description=__doc__)
    parser.add_argument("--version", action="version", version=f"jaxft {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(sys.argv[1:2]).command
    cli.run(importlib.import_module(f"jaxft.{command}").main, sys.argv[2:])


if __name__ == "__main__":
    main()
