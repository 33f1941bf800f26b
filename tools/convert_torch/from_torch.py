"""The same as `jaxft from-torch`."""

from jaxft.commands import cli
from jaxft.tools.from_torch import main

if __name__ == "__main__":
    cli.run(main)
