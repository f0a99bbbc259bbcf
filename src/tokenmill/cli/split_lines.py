"""Cut files into NAME.shard_00, NAME.shard_01... of whole lines, and then write NAME.shard.COMPLETE.

example:
  tokenmill split-lines corpus/fineweb_edu -o entropy_preprocess --size 2500m
"""

from typing import Any

from tokenmill.cli.arguments import Parser, add_json, add_options
from tokenmill.cli.display import show, show_json, show_status
from tokenmill.options import WHERE_TO_RUN, RunOptions
from tokenmill.values import plural


def configure(parser: Parser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, or a folder of *.chunk.*.jsonl")
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="where the shards go")
    parser.add_argument("--size", default="2500m", help="the most bytes in a shard (2500m)")
    add_json(parser)
    add_options(parser, RunOptions, only=[*WHERE_TO_RUN, "overwrite"])


def run(inputs: list[str], output: str, size: str, json: bool, **options: Any) -> None:
    from tokenmill.compat.split_lines import split_here

    result = split_here(inputs, output, size, options)
    if json:
        return show_json(result)
    if "state" in result:
        return show_status(result)
    for file in result["files"]:
        note = ", already done" if file["skipped"] else ""
        show(f"{file['input']}: {plural(len(file['shards']), 'shard')}{note}")
