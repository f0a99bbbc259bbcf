"""Show what is in a dataset, or one document with the file and line that it came from.

example:
  tokenmill inspect data/corpus --doc 7
"""

import logging
import shlex
from collections.abc import Mapping
from json import dumps
from typing import TYPE_CHECKING, Any

from tokenmill.cli.arguments import Parser, add_json, add_options
from tokenmill.cli.display import abridge, percentiles, show, show_chats, show_json, show_pairs, show_summary
from tokenmill.config.options import Foreign, flag
from tokenmill.config.units import plural
from tokenmill.errors import UsageError

if TYPE_CHECKING:
    from tokenmill.dataset.reading import Dataset

log = logging.getLogger(__name__)

_BAR = 40
_INPUTS_SHOWN = 10


def configure(parser: Parser) -> None:
    parser.add_argument("path", metavar="DATASET", help="a dataset's folder, or another tool's files")
    parser.add_argument("--doc", type=int, metavar="N", help="show this document, counting from 0")
    parser.add_argument(
        "--split", metavar="NAME", default="train", help="train or val, for --doc and the lengths (train)"
    )
    for what in ("dropped", "repaired"):
        parser.add_argument(
            f"--{what}", nargs="?", const="", metavar="REASON", help=f"list the records that were {what}"
        )
    add_json(parser)
    add_options(parser, Foreign)


def _show_lengths(lengths: Mapping[str, Any]) -> None:
    show(f"\nDocument lengths in tokens: {percentiles(lengths)}")
    tallest = max(1, *(row["documents"] for row in lengths["histogram"]))
    for row in lengths["histogram"]:
        bar = "#" * -(-row["documents"] * _BAR // tallest)
        show(f"  {row['from']:>9,} - {row['to']:<9,} {row['documents']:>12,}  {bar}".rstrip())


def _flags(name: str, value: Any) -> list[str]:
    """An option as it would be typed."""
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    words = []
    values = value if isinstance(value, list) else [value]
    for each in values:
        if isinstance(each, list):
            key, given = each
            each = f"{key}={given if isinstance(given, str) else dumps(given)}"
        words.append(f"{flag(name)} {shlex.quote(str(each))}")
    return words


def _show_request(title: str, request: Mapping[str, Any]) -> None:
    names = request["inputs"]
    more = f" and {len(names) - _INPUTS_SHOWN:,} more" if len(names) > _INPUTS_SHOWN else ""
    options = [words for name, value in request["options"].items() for words in _flags(name, value)]
    show(f"\n{title}:")
    inputs = f"{shlex.join(names[:_INPUTS_SHOWN])}{more} ({request['files']:,} in all)"
    show_pairs([("inputs", inputs), ("options", " ".join(options))])


def _show_document(dataset: "Dataset", number: int, json: bool) -> None:
    from tokenmill.dataset.noted import noted_records
    from tokenmill.dataset.reading import decode, trained_parts

    try:
        ids, origin = dataset[number].tolist(), dataset.origin(number)
    except IndexError as error:
        raise UsageError(f"--doc: {error}") from None
    decodes = dataset.contents.tokenizer is not None
    has_parts = decodes and dataset.contents.masked
    parts = trained_parts(dataset.tokenizer, dataset.read(number)) if has_parts else {}
    noted = noted_records(dataset.folder, "", True) if dataset.manifest and dataset.records.repaired else ()
    repairs = sorted({each.reason for each in noted if (each.file, each.record) == origin})
    if json:
        text = dataset.text(number) if decodes else None
        shown = {"document": number, **origin._asdict(), "ids": ids, "text": text, **parts}
        return show_json(shown | ({"repaired": repairs} if repairs else {}))
    show(f"Document {number}, from {origin}, {plural(len(ids), 'token')}:\n")
    if parts:
        show_chats(parts)
    else:
        show(decode(dataset.tokenizer, dataset[number]) if decodes else "(--tokenizer would decode it.)")
    if repairs:
        show(f"\nLeft out of its record, or changed: {', '.join(repairs)}")
    show(f"\nids: {abridge(ids)}")


def run(doc: int | None, dropped: str | None, repaired: str | None, json: bool, **options: Any) -> None:
    from tokenmill.dataset.bare import BOUNDARIES, SIDES
    from tokenmill.dataset.lengths import length_statistics
    from tokenmill.dataset.making import describe_request
    from tokenmill.dataset.reading import open_dataset

    if sum(given is not None for given in (doc, dropped, repaired)) > 1:
        raise UsageError("Give only one of --doc, --dropped and --repaired.")
    dataset = open_dataset(**options)
    if dropped is not None or repaired is not None:
        from tokenmill.cli.dropped import show_noted

        return show_noted(dataset, dropped or repaired or "", repaired is not None, json)
    if not dataset.knows_documents and not dataset.missing:
        log.warning(
            "%s has no index, so each file is one document. --eos-id finds the real ones.", dataset.path
        )
    if doc is not None:
        return _show_document(dataset, doc, json)
    measurable = not {BOUNDARIES, SIDES} & {*dataset.missing}
    summary, lengths = dataset.summary(), length_statistics(dataset.lengths()) if measurable else None
    request = describe_request(dataset.folder) if dataset.manifest else None
    if json:
        return show_json(summary | {"lengths": lengths, "request": request})
    show_summary(summary)
    if request:
        _show_request(f"Made by {request['command']}", request)
        for number, addition in enumerate(request["appends"], 1):
            _show_request(f"Append {number}", addition)
    if lengths:
        _show_lengths(lengths)
