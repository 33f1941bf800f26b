"""Print the messages for a question about a database, as training would give them. It loads no weights."""

import json
from collections.abc import Sequence

from jaxft.commands import cli
from jaxft.config import loading
from jaxft.system import terminal


def main(arguments: Sequence[str]) -> None:
    parser = cli.make_parser("prompt", __doc__)
    cli.add_model_arguments(parser)
    parser.add_argument("--database", required=True, metavar="FILE_OR_URL", help="opened read-only")
    parser.add_argument("--question", required=True, metavar="TEXT")
    parser.add_argument("--evidence", default="", metavar="TEXT", help="a hint that goes with the question")
    arguments, overrides = loading.split_overrides(arguments)
    options = parser.parse_args(arguments)
    terminal.quiet_libraries()

    from jaxft.commands.load import LoadedModel

    with terminal.on_standard_error():  # So that the messages alone can be piped on.
        loaded = LoadedModel(options.model, options.run, "best", options.task, overrides, lazy=True)
        messages = loaded.prompt(options.database, options.question, options.evidence)
    print(json.dumps({"messages": messages}))


if __name__ == "__main__":
    cli.run(main)
