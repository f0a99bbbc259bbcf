"""Show how far a build has come, and why it stopped if it did.

example:
  tokenmill status data/corpus
"""

from tokenmill.cli.arguments import Parser, add_json
from tokenmill.cli.display import show, show_json, show_pairs
from tokenmill.units import show_size


def configure(parser: Parser) -> None:
    parser.add_argument("output", metavar="OUT", help="the build's output folder")
    add_json(parser)


def run(output: str, json: bool) -> None:
    from tokenmill.mill.status import status

    found = status(output)
    if json:
        return show_json(found)
    size = found.get("bytes")
    show(f"{found['path']}: {found['state']}")
    show_pairs(
        [
            ("builder", found.get("builder")),
            ("pieces", "{done:,} of {total:,} done".format(**found["pieces"])),
            ("input", size and f"{show_size(size['done'])} of {show_size(size['total'])}"),
            ("tokens", f"{found['tokens']:,}"),
            ("cause", found.get("cause")),
        ]
    )
    if found["state"] in ("failed", "stopped"):
        show("The same build command resumes it.")
