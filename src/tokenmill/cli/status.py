"""Show how far a build has come, and why it stopped if it did.

example:
  tokenmill status data/corpus
"""

from tokenmill.cli.arguments import Parser, add_json
from tokenmill.cli.display import show, show_json, show_status


def configure(parser: Parser) -> None:
    parser.add_argument(
        "output", metavar="OUT", help="the output folder, or the --output-prefix of preprocess"
    )
    add_json(parser)


def run(output: str, json: bool) -> None:
    from tokenmill.pipeline.status import status

    found = status(output)
    if json:
        return show_json(found)
    show_status(found)
    if found["state"] in ("failed", "stopped"):
        show("The same command resumes it.")
