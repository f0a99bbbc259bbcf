"""Results on standard output. Anything that came from a user's files is made harmless first."""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenmill.config.units import plural
from tokenmill.core.progress import printable

_SHOWN_AT_EACH_END = 8


def show(text: str = "") -> None:
    print(printable(text))


def show_json(value: object) -> None:
    print(json.dumps(value))


def show_pairs(pairs: Iterable[tuple[str, object]]) -> None:
    for name, value in pairs:
        if value:
            show(f"  {name:<12} {value}")


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Names on the left and figures on the right. Nothing is cut to fit."""
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    for name, *figures in (header, *rows):
        show("  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]))


def show_chats(document: Mapping[str, Any]) -> None:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    before, after = ("\x1b[32;4m", "\x1b[0m") if coloured else ("[[", "]]")
    for title, parts in zip(("Chosen:", "\nRejected:"), document["chats"]):
        if len(document["chats"]) > 1:
            show(title)
        print("".join(f"{before * p['trained']}{printable(p['text'])}{after * p['trained']}" for p in parts))
    print(
        f"\nTrained {before}like this{after}: {sum(document['loss_mask']):,} of {len(document['loss_mask']):,} tokens."
    )


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())


def abridge(ids: Sequence[int]) -> str:
    ends = _SHOWN_AT_EACH_END
    return " ".join(map(str, ids if len(ids) <= 3 * ends else [*ids[:ends], "...", *ids[-ends:]]))


def engine(summary: Mapping[str, Any]) -> str:
    note = summary.get("engine_note")
    return f"{summary.get('engine') or ''}{f' ({note})' if note else ''}"


def show_summary(summary: Mapping[str, Any]) -> None:
    records, shards, tokenizer = summary["records"], summary["shards"], summary["tokenizer"]
    show(
        f"{summary['path']}: {plural(summary['documents'], 'document')}, {plural(summary['tokens'], 'token')}"
    )
    framing = [f"{end.upper()} {summary[end]}" for end in ("bos", "eos") if summary[end] is not None]
    dropped = f"; dropped {tally(records['dropped'])}" if records["dropped"] else ""
    val = [(shard["documents"], shard["tokens"]) for shard in shards if shard["split"] == "val"]
    trained = summary.get("trained_tokens")
    held_out = [sum(counts) for counts in zip(*val)]
    show_pairs(
        [
            ("format", f"{summary['format']}, {summary['dtype']}, {plural(len(shards), 'shard')}"),
            ("validation", held_out and f"{plural(held_out[0], 'document')}, {plural(held_out[1], 'token')}"),
            ("tokenizer", tokenizer and ", ".join([tokenizer["name"], *framing])),
            ("engine", engine(summary)),
            ("records", f"{records['read']:,} read, {records['written']:,} written{dropped}"),
            ("trained", trained and f"{trained:,} tokens, {trained / summary['tokens']:.1%}"),
            (
                "lengths",
                trained
                and ", ".join(f"{k} {v:,}" for k, v in summary["lengths"].items() if k != "histogram"),
            ),
            ("repaired", tally(records["repaired"])),
            ("rejected", summary["rejected"] and f"listed in {summary['rejected']}"),
            ("fingerprint", summary["fingerprint"]),
        ]
    )
