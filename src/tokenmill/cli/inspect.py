"""Show what is in a dataset, or one document with the file and line that it came from.

example:
  tokenmill inspect data/corpus --doc 7
  tokenmill inspect data/corpus --by language --where 'score >= 3'
"""

import logging
from collections.abc import Mapping
from json import dumps
from typing import TYPE_CHECKING, Any

from tokenmill.cli.arguments import Parser, add_json, add_options
from tokenmill.cli.decontaminate import show_leak
from tokenmill.cli.display import (
    abridge,
    percentiles,
    show,
    show_breakdown,
    show_chats,
    show_json,
    show_pairs,
    show_summary,
)
from tokenmill.cli.duplicates import find_partner, show_marked, show_partner
from tokenmill.config.options import Foreign
from tokenmill.config.units import plural
from tokenmill.dataset.wording import as_typed, shortened
from tokenmill.errors import UsageError

if TYPE_CHECKING:
    from tokenmill.dataset.reading import Dataset

log = logging.getLogger(__name__)

_BAR = 40


def configure(parser: Parser) -> None:
    parser.add_argument("path", metavar="DATASET", help="a dataset's folder, or another tool's files")
    parser.add_argument("--doc", type=int, metavar="N", help="show this document, counting from 0")
    parser.add_argument(
        "--split",
        metavar="NAME",
        default="train",
        help="train or val, for --doc, --by, --where and the lengths (train)",
    )
    parser.add_argument(
        "--by",
        action="append",
        metavar="COLUMN",
        help="count documents and tokens for each value; repeatable",
    )
    parser.add_argument(
        "--where", action="append", metavar="EXPR", help="only the documents for which this holds; repeatable"
    )
    for what in ("dropped", "repaired"):
        parser.add_argument(
            f"--{what}", nargs="?", const="", metavar="REASON", help=f"list the records that were {what}"
        )
    parser.add_argument(
        "--left-out", action="store_true", help="list the files among the inputs that were not read"
    )
    add_json(parser)
    add_options(parser, Foreign)


def _show_lengths(lengths: Mapping[str, Any]) -> None:
    show(f"\nDocument lengths in tokens: {percentiles(lengths)}")
    tallest = max(1, *(row["documents"] for row in lengths["histogram"]))
    for row in lengths["histogram"]:
        bar = "#" * -(-row["documents"] * _BAR // tallest)
        show(f"  {row['from']:>9,} - {row['to']:<9,} {row['documents']:>12,}  {bar}".rstrip())


def _show_request(title: str, request: Mapping[str, Any]) -> None:
    show(f"\n{title}:")
    show_pairs(as_typed(request).items())


def _show_document(dataset: "Dataset", number: int, json: bool) -> None:
    import msgspec

    from tokenmill.dataset.fim import fim_parts
    from tokenmill.dataset.manifest import BUILT_IN_COLUMNS
    from tokenmill.dataset.noted import noted_records
    from tokenmill.dataset.reading import decode, trained_parts

    try:
        ids, origin = dataset[number].tolist(), dataset.origin(number)
    except IndexError as error:
        raise UsageError(f"--doc: {error}") from None
    decodes = dataset.contents.tokenizer is not None
    has_parts = decodes and dataset.contents.masked
    parts = trained_parts(dataset.tokenizer, dataset.read(number)) if has_parts else {}
    cut = fim_parts(dataset, number)
    noted = noted_records(dataset.folder, "", True) if dataset.manifest and dataset.records.repaired else ()
    repairs = sorted({each.reason for each in noted if (each.file, each.record) == origin})
    stored = [name for name in dataset.columns if name not in BUILT_IN_COLUMNS]
    row = number % len(dataset)
    columns = dataset.column_reader().read(stored, row, row + 1).to_pylist()[0] if stored else {}
    columns = msgspec.json.decode(msgspec.json.encode(columns, enc_hook=str))  # JSON has no dates and no NaN.
    leak = None
    if columns.get("benchmark_match"):
        from tokenmill.curate.decontaminate.leaks import leak_of

        leak = leak_of(dataset, row, columns)
    partner = find_partner(dataset, columns)
    if json:
        text = dataset.text(number) if decodes else None
        shown = {
            "document": number,
            **origin._asdict(),
            "ids": ids,
            "text": text,
            **parts,
            **({"fim": cut} if cut else {}),
            **({"leak": leak} if leak else {}),
            **({"partner": partner} if partner else {}),
        }
        return show_json(
            shown | ({"columns": columns} if columns else {}) | ({"repaired": repairs} if repairs else {})
        )
    show(f"Document {number}, from {origin}, {plural(len(ids), 'token')}:\n")
    if parts:
        show_chats(parts)
    else:
        show(decode(dataset.tokenizer, dataset[number]) if decodes else "(--tokenizer would decode it.)")
    for name, part in cut.items():
        show(f"\nIts {name.replace('_', ' ')}:\n{part}")
    if columns:
        show("\nColumns:")
        show_pairs((name, shortened(dumps(value, ensure_ascii=False))) for name, value in columns.items())
    if leak:
        show_leak(leak)
    if partner:
        show_partner(partner)
    if repairs:
        show(f"\nLeft out of its record, or changed: {', '.join(repairs)}")
    show(f"\nids: {abridge(ids)}")


def _show_breakdowns(dataset: "Dataset", by: list[str], json: bool) -> None:
    from tokenmill.dataset.breakdown import breakdown

    columns = dataset.column_reader()
    found = {name: breakdown(columns, name) for name in by}
    if json:
        totals = {"documents": len(dataset), "tokens": dataset.num_tokens}
        about = {"path": dataset.path, "split": dataset.split, "where": dataset.conditions}
        return show_json(about | totals | {"by": found})
    where = "".join(f", where {condition}" for condition in dataset.conditions)
    totals_shown = f"{plural(len(dataset), 'document')}, {plural(dataset.num_tokens, 'token')}"
    show(f"{dataset.path} [{dataset.split}]{where}: {totals_shown}")
    for name, rows in found.items():
        show_breakdown(name, rows)


def run(
    doc: int | None,
    dropped: str | None,
    repaired: str | None,
    left_out: bool,
    by: list[str] | None,
    where: list[str] | None,
    json: bool,
    **options: Any,
) -> None:
    from tokenmill.dataset.overview import overview
    from tokenmill.dataset.reading import open_dataset

    if sum(given is not None for given in (doc, dropped, repaired, by)) > 1:
        raise UsageError("Give only one of --doc, --dropped and --repaired, or else --by.")
    if where and (dropped is not None or repaired is not None):
        raise UsageError("--where chooses among documents, so it cannot go with --dropped or --repaired.")
    if left_out and any(given is not None for given in (doc, dropped, repaired, by, where)):
        raise UsageError("--left-out lists files, so it cannot go with an option that chooses records.")
    dataset = open_dataset(**options)
    if left_out:
        from tokenmill.cli.dropped import show_left_out

        return show_left_out(dataset, json)
    if dropped is not None or repaired is not None:
        from tokenmill.cli.dropped import show_noted

        return show_noted(dataset, dropped or repaired or "", repaired is not None, json)
    if not dataset.knows_documents and not dataset.missing:
        log.warning(
            "%s has no index, so each file is one document. --eos-id finds the real ones.", dataset.path
        )
    if where:
        dataset = dataset.views([(where, ())])[0][()]
    if by:
        return _show_breakdowns(dataset, by, json)
    if doc is not None:
        return _show_document(dataset, doc, json)
    summary = overview(dataset)
    if json:
        return show_json(summary)
    show_summary(summary)
    if types := summary.get("column_types"):
        show("\nColumns:")
        show_pairs(types.items())
    if marked := summary.get("duplicates"):
        show_marked(marked)
    if request := summary["request"]:
        _show_request(f"Made by {request['command']}", request)
        for number, addition in enumerate(request["appends"], 1):
            _show_request(f"Append {number}", addition)
    if summary["lengths"] and len(dataset):
        _show_lengths(summary["lengths"])
