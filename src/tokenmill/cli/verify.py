"""Read every byte of a dataset, and check it against its manifest. Exit status 1 means damage.

example:
  tokenmill verify data/corpus
"""

from typing import Any

from tokenmill.cli.arguments import Parser, add_json, add_options
from tokenmill.cli.display import show, show_json
from tokenmill.errors import TokenmillError
from tokenmill.options import Foreign
from tokenmill.values import plural


def configure(parser: Parser) -> None:
    parser.add_argument("path", metavar="DATASET", help="a dataset's folder, or another tool's files")
    add_json(parser)
    add_options(parser, Foreign)


def run(json: bool, **options: Any) -> None:
    from tokenmill.dataset.verify import verify

    try:
        summary = verify(**options)
    except TokenmillError as error:
        if json:
            show_json({"ok": False, "problems": str(error).splitlines()})
        raise
    if json:
        return show_json(summary)
    counts = {"shard": len(summary["shards"]), "document": summary["documents"], "token": summary["tokens"]}
    verdict = "is whole" if summary["checksums"] else "is well formed"
    show(f"{summary['path']} {verdict}: {', '.join(plural(count, noun) for noun, count in counts.items())}.")
    if not summary["checksums"]:
        show("No checksum was checked for files that no manifest lists, so changed ids would go unnoticed.")
