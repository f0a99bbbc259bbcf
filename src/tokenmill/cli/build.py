"""Turn raw files into shards that a trainer reads. The same command again resumes.

example:
  tokenmill build corpus/ -o data/corpus --tokenizer gpt2
"""

import time
from typing import Any

from tokenmill.cli.arguments import Parser, add_json, add_options
from tokenmill.cli.display import show, show_json, show_pairs, show_preview, show_status, show_summary
from tokenmill.options import Arrangement, Recipe, RunOptions
from tokenmill.values import show_time


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s INPUT... -o OUT --tokenizer NAME [options]"
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="a file, folder, glob or URL")
    parser.add_argument("-o", "--output", metavar="OUT", help="the dataset's folder")
    parser.add_argument("--config", metavar="FILE", help="options, and several datasets, from TOML")
    parser.add_argument("--dry-run", action="store_true", help="show the first document and estimates only")
    add_json(parser)
    for group in (Recipe, Arrangement, RunOptions):
        add_options(parser, group)


def run(
    inputs: list[str], output: str | None, config: str | None, dry_run: bool, json: bool, **options: Any
) -> None:
    started = time.monotonic()
    from tokenmill.builder.build import build_here
    from tokenmill.builder.request import make_requests

    results = build_here(make_requests(inputs or None, output, config, options), dry_run)
    summaries = [each if isinstance(each, dict) else each.summary() for each in results]
    if json:
        return show_json(summaries[0] if len(summaries) == 1 else {"datasets": summaries})
    for summary in summaries:
        if summary.get("dry_run"):
            show_preview(summary)
        elif "state" in summary:
            show_status(summary)
        else:
            show_summary(summary)
            show_pairs([("pieces", "{total:,}, of which {reused:,} reused".format(**summary["pieces"]))])
    if "task" in options:
        show("This share is done. When all are, the same command without --task publishes the dataset.")
    elif all("shards" in summary for summary in summaries):
        show(f"Done in {show_time(time.monotonic() - started)}.")
