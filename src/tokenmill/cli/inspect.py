"""Show what is in a dataset, or one document with the file and line that it came from.

example:
  tokenmill inspect data/corpus --doc 7
"""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tokenmill.cli.arguments import Parser, add_json, add_options
from tokenmill.cli.display import abridge, percentiles, show, show_chats, show_json, show_summary
from tokenmill.config.options import Foreign
from tokenmill.config.units import plural
from tokenmill.errors import UsageError

if TYPE_CHECKING:
    from tokenmill.dataset.reading import Dataset

log = logging.getLogger(__name__)

_BAR = 40


def configure(parser: Parser) -> None:
    parser.add_argument("path", metavar="DATASET", help="a dataset's folder, or another tool's files")
    parser.add_argument("--doc", type=int, metavar="N", help="show this document, counting from 0")
    parser.add_argument(
        "--split", metavar="NAME", default="train", help="train or val, for --doc and the lengths (train)"
    )
    add_json(parser)
    add_options(parser, Foreign)


def _show_lengths(lengths: Mapping[str, Any]) -> None:
    show(f"\nDocument lengths in tokens: {percentiles(lengths)}")
    tallest = max(1, *(row["documents"] for row in lengths["histogram"]))
    for row in lengths["histogram"]:
        bar = "#" * -(-row["documents"] * _BAR // tallest)
        show(f"  {row['from']:>9,} - {row['to']:<9,} {row['documents']:>12,}  {bar}".rstrip())


def _show_document(dataset: "Dataset", number: int, json: bool) -> None:
    from tokenmill.dataset.reading import decode, trained_parts

    try:
        ids, origin = dataset[number].tolist(), dataset.origin(number)
    except IndexError as error:
        raise UsageError(f"--doc: {error}") from None
    decodes = dataset.contents.tokenizer is not None
    has_parts = decodes and dataset.contents.masked
    parts = trained_parts(dataset.tokenizer, dataset.read(number)) if has_parts else {}
    if json:
        text = dataset.text(number) if decodes else None
        return show_json({"document": number, **origin._asdict(), "ids": ids, "text": text, **parts})
    show(f"Document {number}, from {origin}, {plural(len(ids), 'token')}:\n")
    if parts:
        show_chats(parts)
    else:
        show(decode(dataset.tokenizer, dataset[number]) if decodes else "(--tokenizer would decode it.)")
    show(f"\nids: {abridge(ids)}")


def run(doc: int | None, json: bool, **options: Any) -> None:
    from tokenmill.dataset.lengths import length_statistics
    from tokenmill.dataset.reading import open_dataset

    dataset = open_dataset(**options)
    if not dataset.knows_documents:
        log.warning(
            "%s has no index, so each file is one document. --eos-id finds the real ones.", dataset.path
        )
    if doc is not None:
        return _show_document(dataset, doc, json)
    summary, lengths = dataset.summary(), length_statistics(dataset.lengths())
    if json:
        return show_json(summary | {"lengths": lengths})
    show_summary(summary)
    _show_lengths(lengths)
