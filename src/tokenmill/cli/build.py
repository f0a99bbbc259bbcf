"""Turn raw files into shards that a trainer reads. The same command again resumes.

example:
  tokenmill build corpus/ -o data/corpus --tokenizer gpt2
"""

import time
from collections.abc import Mapping
from typing import Any

from tokenmill.cli.arguments import Parser, add_json, add_options
from tokenmill.cli.display import (
    abridge,
    engine,
    show,
    show_chats,
    show_json,
    show_pairs,
    show_summary,
    tally,
)
from tokenmill.cli.status import show_status
from tokenmill.config.options import Arrangement, Recipe, RunOptions
from tokenmill.config.units import plural, show_count, show_size, show_time

_TEXT_SHOWN = 1200


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s INPUT... -o OUT --tokenizer NAME [options]"
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="a file, folder, glob or URL")
    parser.add_argument("-o", "--output", metavar="OUT", help="the dataset's folder")
    parser.add_argument("--config", metavar="FILE", help="options, and several datasets, from TOML")
    parser.add_argument("--dry-run", action="store_true", help="show the first document and estimates only")
    add_json(parser)
    for group in (Recipe, Arrangement, RunOptions):
        add_options(parser, group)


def _show_preview(preview: Mapping[str, Any]) -> None:
    first, estimate, sample = preview["first_document"], preview["estimate"], preview["sample"]
    text, half = first["text"], _TEXT_SHOWN // 2
    show(f"The first document ({first['origin']}), {plural(len(first['ids']), 'token')}:\n")
    if "chats" in first:
        show_chats(first)
    else:
        show(text if len(text) <= _TEXT_SHOWN else f"{text[:half]}\n[...]\n{text[-half:]}")
    show(f"\nids: {abridge(first['ids'])}\n\nEstimates, from {show_size(sample['bytes'])} of the input:")
    pieces = plural(preview["pieces"]["total"], "piece")
    show_pairs(
        [
            ("input", f"{plural(preview['files'], 'file')}, {show_size(preview['bytes'])}, {pieces}"),
            ("dropped", sample["dropped"] and f"{tally(sample['dropped'])} of {sample['read']:,} sampled"),
            ("documents", show_count(estimate["documents"])),
            ("tokens", show_count(estimate["tokens"])),
            ("disk", f"{show_size(estimate['disk'])} ({preview['format']}, {preview['dtype']})"),
            ("scratch", estimate["scratch"] and f"{show_size(estimate['scratch'])} more, until it is done"),
            ("time", f"{show_time(estimate['seconds'])} on {plural(preview['workers'], 'worker')}"),
            ("engine", engine(preview)),
        ]
    )
    show("Nothing was written.")


def run(
    inputs: list[str], output: str | None, config: str | None, dry_run: bool, json: bool, **options: Any
) -> None:
    started = time.monotonic()
    from tokenmill.mill.building import build_here
    from tokenmill.mill.plan.request import make_requests

    results = build_here(make_requests(inputs or None, output, config, options), dry_run)
    summaries = [each if isinstance(each, dict) else each.summary() for each in results]
    if json:
        return show_json(summaries[0] if len(summaries) == 1 else {"datasets": summaries})
    for summary in summaries:
        if summary.get("dry_run"):
            _show_preview(summary)
        elif "state" in summary:
            show_status(summary)
        else:
            show_summary(summary)
            show_pairs([("pieces", "{total:,}, of which {reused:,} reused".format(**summary["pieces"]))])
    if "task" in options:
        show("This share is done. When all are, the same command without --task publishes the dataset.")
    elif all("shards" in summary for summary in summaries):
        show(f"Done in {show_time(time.monotonic() - started)}.")
