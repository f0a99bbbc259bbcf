"""Add a table's columns to a dataset, such as a classifier's scores. No shard changes.

example:
  tokenmill annotate data/corpus --from scores.parquet --on id
  tokenmill annotate data/corpus --from scores/ --on file,record --replace
  tokenmill annotate data/corpus --from scores.csv          # a row for each document, in order
"""

from typing import Any

from tokenmill.cli.arguments import Parser, add_json, add_options
from tokenmill.cli.display import show_json, show_pairs
from tokenmill.options import Recipe, RunOptions
from tokenmill.values import plural


def configure(parser: Parser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a dataset's folder")
    parser.add_argument(
        "--from",
        dest="table",
        metavar="FILE",
        nargs="+",
        required=True,
        help="Parquet, CSV or JSON Lines: files, folders, globs or URLs",
    )
    parser.add_argument(
        "--on",
        metavar="COLUMN",
        action="append",
        help="the key that rows and documents share, such as id or file,record; without it, rows go by order",
    )
    parser.add_argument(
        "--in-order",
        action="store_true",
        help="the rows follow the dataset's order, though --shuffle or --val made it unlike the inputs'",
    )
    parser.add_argument("--replace", action="store_true", help="replace columns that the dataset already has")
    parser.add_argument("--split", metavar="NAME", help="the split that rows in order are for (train)")
    add_json(parser)
    add_options(parser, Recipe, only=("header", "input_format", "encoding"))
    add_options(parser, RunOptions, only=("quiet",))


def run(json: bool, on: list[str] | None, **options: Any) -> None:
    from tokenmill.curate.annotate import annotate

    keys = on and [name.strip() for names in on for name in names.split(",")]
    report = annotate(on=keys, **options)
    if json:
        return show_json(report)
    show_pairs(
        [
            ("dataset", report["path"]),
            ("added", ", ".join(f"{name} ({kind})" for name, kind in report["columns"].items())),
            ("matched", f"{report['matched']:,} of {report['documents']:,} documents"),
            ("unmatched", f"{report['unmatched_rows']:,} of {report['rows']:,} rows"),
            ("repeated", plural(report["repeated_keys"], "key")),
        ]
    )
