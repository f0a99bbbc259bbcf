"""Merge, filter, reshard, shuffle, cut or change the format of datasets, with no tokenizing.

example:
  tokenmill convert data/web data/code -o data/all --shuffle --format npy --shard-tokens 100M
"""

from typing import Any

from tokenmill.cli.arguments import Parser, add_json, add_options
from tokenmill.cli.display import show_json, show_status, show_summary
from tokenmill.options import WHERE_TO_RUN, Arrangement, Foreign, RunOptions, Selection


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s DATASET... -o OUT [options]"
    parser.add_argument("inputs", nargs="+", metavar="DATASET", help="ours, or another tool's files")
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="the new dataset's folder")
    add_json(parser)
    add_options(parser, Selection)
    add_options(parser, Arrangement, leave_out=["dtype"])
    add_options(parser, Foreign)
    add_options(parser, RunOptions, only=[*WHERE_TO_RUN, "update", "drop_missing", "overwrite"])


def run(inputs: list[str], output: str, json: bool, **options: Any) -> None:
    from tokenmill.builder.convert import convert_here

    result = convert_here(inputs, output, options)
    if isinstance(result, dict):  # Work that was left to a cluster gives its status.
        return show_json(result) if json else show_status(result)
    (show_json if json else show_summary)(result.summary())
