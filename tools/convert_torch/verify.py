"""The same as `jaxft verify`."""

from jaxft.commands import cli
from jaxft.tools.verify import main

if __name__ == "__main__":
    cli.run(main)
