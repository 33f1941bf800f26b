"""Train, evaluate, keep the best checkpoint and export it. Run the same command again to resume."""

import time
from collections.abc import Sequence

from jaxft import cli, settings, terminal


def main(arguments: Sequence[str]) -> None:
    started = time.monotonic()
    parser = cli.make_parser("train", __doc__)
    settings.add_config_argument(parser)
    cli.add_host_arguments(parser)
    arguments, overrides = settings.split_overrides(arguments)
    options = parser.parse_args(arguments)
    terminal.quiet_libraries()
    recipe, config = settings.load_config(options.config, overrides)

    # JAX takes seconds to import, which --help and a mistyped key should not wait for.
    from jaxft import hosts
    from jaxft.trainer import run_training

    hosts.start(options)
    run_training(recipe, config, started)


if __name__ == "__main__":
    cli.run(main)
