"""Cut files into NAME.shard_00, NAME.shard_01... of whole lines, and then write NAME.shard.COMPLETE.

example:
  tokenmill split-lines corpus/fineweb_edu -o entropy_preprocess --size 2500m
"""

from typing import Any

from tokenmill.cli.arguments import Parser, add_json
from tokenmill.cli.display import show, show_json
from tokenmill.units import plural


def configure(parser: Parser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, or a folder of *.chunk.*.jsonl")
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="where the shards go")
    parser.add_argument("--size", default="2500m", help="the most bytes in a shard (2500m)")
    parser.add_argument("--workers", metavar="N", help="files at a time (8)")
    parser.add_argument("--overwrite", action="store_true", help="split finished files again")
    add_json(parser)


def run(json: bool, **options: Any) -> None:
    from tokenmill.mill.splitting import split_lines

    result = split_lines(**options)
    if json:
        return show_json(result)
    for file in result["files"]:
        show(f"{file['input']}: {plural(len(file['shards']), 'shard')}{', already done' * file['skipped']}")
