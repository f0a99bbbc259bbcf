"""Looking before working: the first document, estimates from a sample, and fields that do not exist."""

import logging
import time
from collections.abc import Generator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from tokenmill.config.units import show_size
from tokenmill.core.arrays import Documents
from tokenmill.core.dotted import MISSING, column
from tokenmill.core.schema import Accounts, Cursor, Piece, Rejected
from tokenmill.dataset.manifest import BUILT_IN_COLUMNS
from tokenmill.dataset.reading import trained_parts
from tokenmill.errors import TokenmillError, UsageError, choices
from tokenmill.executors.pool import start_pool, usable_cores
from tokenmill.inputs import Block
from tokenmill.mill.arrange.budget import Budget
from tokenmill.mill.encode.kept_fields import check_kept_fields
from tokenmill.mill.encode.piece import place_of
from tokenmill.mill.encode.stage import EncodeStage
from tokenmill.mill.plan.model import Plan
from tokenmill.storage import is_url
from tokenmill.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_PIECES_SAMPLED = 4
_BYTES_FROM_EACH = 3 << 20
_REMOTE_FILES_FROM_EACH = 64  # Each file costs a request, however small it is.
_BYTES_SEARCHED = 64 << 20  # The search for a first document, or for a field, ends here.
_INDEX_BYTES = 44  # Each document has a boundary, an origin and an entry in the format's own index.


class Estimate(NamedTuple):
    sampled: int  # bytes
    records: Accounts
    sizes: dict[str, int]
    seconds: float  # For the whole build, on one core.
    first: tuple[str, Documents] | None
    problem: str | None  # What is wrong with the first bad record.


def disk_needed(plan: Plan, documents: float, tokens: float) -> dict[str, int]:
    arrangement = plan.arrangement
    if (budget := Budget.of(arrangement)) and tokens > budget.with_validation:
        documents, tokens = documents * budget.with_validation / tokens, budget.with_validation
    width = np.dtype(plan.contents.dtype).itemsize + plan.contents.masked
    disk = round(tokens * width + documents * _INDEX_BYTES)
    copies = (arrangement.regroups and not plan.converts) + arrangement.shuffle
    return {"documents": round(documents), "tokens": round(tokens), "disk": disk, "scratch": disk * copies}


def announce(sizes: dict[str, int]) -> None:
    scratch, disk = show_size(sizes["scratch"]), show_size(sizes["disk"])
    log.info("This needs up to about %s of scratch disk, besides %s for the dataset.", scratch, disk)


def sample(stage: EncodeStage, quick: bool = False) -> Estimate:
    """A quick sample is the first chunk alone, and leaves bad records for the build to judge.

    A worker takes it: a long text can start an engine's threads, which later forks would wait on for ever.
    """
    stage.load_engine()
    with start_pool(1, lambda *_: _estimate(stage.plan, stage, quick)) as pool:
        return pool.result(pool.submit("a sample of the input", None))


def _estimate(plan: Plan, stage: EncodeStage, quick: bool) -> Estimate:
    pieces = plan.pieces[:1] if quick else plan.pieces[:: -(-len(plan.pieces) // _PIECES_SAMPLED)]
    first, problem, accounts, sampled, tokens = None, None, [], 0, 0
    started = time.perf_counter()
    for piece in pieces:
        if is_url(plan.inputs[piece.spans[0].input].url):
            piece = Piece(piece.key, piece.spans[:_REMOTE_FILES_FROM_EACH])
        read = bad = 0
        for documents, chunk in stage.pieces.encode(piece, Cursor()):
            if not quick and (at_fault := chunk.notes.at_fault()):
                stage.bad_records.check_piece(piece, at_fault, bad)
                bad += len(at_fault)
                example = at_fault.record(0)
                problem = problem or f"{place_of(plan, piece, example)}: {example.problem}"
            if not first and not quick and len(documents):
                origin = documents.origins[0]
                place = place_of(plan, piece, Rejected(int(origin["input"]), int(origin["record"]), ""))
                first = place, documents[:1]
            accounts.append(chunk.accounts)
            read, tokens = read + chunk.progress, tokens + len(documents.ids)
            if read >= (1 if quick else _BYTES_FROM_EACH if first else _BYTES_SEARCHED):
                break
        else:
            read = piece.size
        sampled += read
    seconds, records = time.perf_counter() - started, Accounts.total(accounts)
    scale = sum(file.size for file in plan.inputs) / max(sampled, 1)
    sizes = disk_needed(plan, records.written * scale, tokens * scale)
    seconds *= sizes["tokens"] / tokens if tokens else scale
    return Estimate(sampled, records, sizes, seconds, first, problem)


def preview(stage: EncodeStage, tokenizer: Tokenizer, path: str, workers: int | None) -> dict[str, Any]:
    """What a dry run shows: the first document, and estimates from a sample."""
    check_fields(stage)
    found = sample(stage)
    if found.first is None:
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in found.records.dropped.items())
        raise TokenmillError(
            found.problem
            or f"None of the {found.records.read:,} records sampled makes a document ({dropped or 'no record'}). "
            "Check the inputs and the options."
        )
    plan, encoder, workers = stage.plan, stage.pieces.kind.encoder(), workers or usable_cores()
    origin, first = found.first
    ids = first.ids.tolist()
    return {
        "dry_run": True,
        "path": path,
        "format": plan.contents.format,
        "dtype": plan.contents.dtype,
        "engine": encoder.engine,
        "engine_note": encoder.note,
        "files": len(plan.inputs),
        "bytes": sum(file.size for file in plan.inputs),
        "pieces": {"total": len(plan.pieces)},
        **({"columns": [*plan.columns, *BUILT_IN_COLUMNS]} if plan.columns else {}),
        "workers": workers,
        "first_document": {"origin": origin, "ids": ids, "text": tokenizer.decode(ids)}
        | (trained_parts(tokenizer, first) if plan.contents.masked else {}),
        "sample": {"bytes": found.sampled, "read": found.records.read, "dropped": found.records.dropped}
        | ({"repaired": found.records.repaired} if found.records.repaired else {}),
        "estimate": found.sizes | {"seconds": round(found.seconds / min(workers, usable_cores()), 2)},
    }


def _first_blocks(stage: EncodeStage) -> Generator[Block, None, None]:
    searched = 0
    for piece in stage.plan.pieces:
        with closing(stage.pieces.chunks(piece, Cursor())) as chunks:
            for _, block in (pair for chunk in chunks for pair in chunk.blocks):
                yield block
                searched += block.size
                if searched >= _BYTES_SEARCHED:
                    return


def check_fields(stage: EncodeStage) -> None:
    """Refuse a field that no record has. Left alone, it would be null everywhere and select nothing."""
    check_kept_fields(stage)
    named = {
        field: option for field, option in stage.pieces.filters.named_fields.items() if option != "--keep"
    }
    if not named:
        return
    unseen, present = set(named), list[str]()
    with closing(_first_blocks(stage)) as blocks:
        for block in blocks:
            records = block.decode(stage.pieces.reading)
            unseen -= {f for f in unseen if any(v is not MISSING for v in column(records.rows, f))}
            if not unseen:
                return
            if records.rows and not present:
                present, _ = block.describe(records.numbers[0])
    if present:
        field = min(unseen)
        advice = " Text to compare with goes in quotes." if named[field] == "--where" else ""
        raise UsageError(
            f"{named[field]} names the field {field!r}, which the records at the start of "
            f"{stage.plan.inputs[0].url} do not have. {choices(field, present)}{advice}"
        )
