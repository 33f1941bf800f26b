"""The same as `jaxft download-bird`."""

from jaxft.commands import cli
from jaxft.tools.download_bird import main

if __name__ == "__main__":
    cli.run(main)
