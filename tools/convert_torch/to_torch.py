"""The same as `jaxft to-torch`."""

from jaxft.commands import cli
from jaxft.tools.to_torch import main

if __name__ == "__main__":
    cli.run(main)
