"""Looking before working: the first document, estimates from a sample, and fields that do not exist."""

import time
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from tokenmill.arrays import Documents
from tokenmill.errors import TokenmillError, UsageError, choices
from tokenmill.inputs import MISSING, column
from tokenmill.mill.encode import EncodeStage
from tokenmill.mill.plan import Plan
from tokenmill.schema import Accounts, Cursor, Piece, Rejected
from tokenmill.storage import is_url

_PIECES_SAMPLED = 4
_BYTES_FROM_EACH = 3 << 20
_REMOTE_FILES_FROM_EACH = 64  # each costs a request, however small it is
_BYTES_SEARCHED = 64 << 20  # for a first document, or for a field
_INDEX_BYTES = 44  # for each document: its boundary, its origin and the format's own index


class Estimate(NamedTuple):
    sampled: int  # bytes
    records: Accounts
    sizes: dict[str, int]
    seconds: float  # on one core
    first: tuple[str, Documents] | None
    problem: str | None  # of the first bad record


def disk_needed(plan: Plan, documents: float, tokens: float) -> dict[str, int]:
    arrangement = plan.arrangement
    if budget := arrangement.max_tokens:
        val = arrangement.val or 0  # held out on top of the budget
        most = budget + val if isinstance(val, int) else budget / max(1 - val, 1e-9)
        if tokens > most:
            documents, tokens = documents * most / tokens, most
    width = np.dtype(plan.contents.dtype).itemsize + plan.contents.masked
    disk = round(tokens * width + documents * _INDEX_BYTES)
    copies = (arrangement.regroups and not plan.converts) + arrangement.shuffle
    return {"documents": round(documents), "tokens": round(tokens), "disk": disk, "scratch": disk * copies}


def estimate(plan: Plan, stage: EncodeStage, quick: bool = False) -> Estimate:
    """A quick one reads the first chunk alone, and leaves bad records for the build to judge."""
    pieces = plan.pieces[:1] if quick else plan.pieces[:: -(-len(plan.pieces) // _PIECES_SAMPLED)]
    first, problem, accounts, sampled, tokens = None, None, [], 0, 0
    started = time.perf_counter()
    for piece in pieces:
        if is_url(plan.inputs[piece.spans[0].input].url):
            piece = Piece(piece.key, piece.spans[:_REMOTE_FILES_FROM_EACH])
        read = bad = 0
        for documents, milled in stage.mill(piece, Cursor()):
            if not quick and (at_fault := [record for record in milled.rejected if record.problem]):
                stage.check_count(piece, at_fault, bad)
                bad += len(at_fault)
                problem = problem or f"{stage.place(piece, at_fault[0])}: {at_fault[0].problem}"
            if not first and not quick and len(documents):
                origin = documents.origins[0]
                first = (
                    stage.place(piece, Rejected(int(origin["input"]), int(origin["record"]), "")),
                    documents[:1],
                )
            accounts.append(milled.accounts)
            read, tokens = read + milled.progress, tokens + len(documents.ids)
            if read >= (1 if quick else _BYTES_FROM_EACH if first else _BYTES_SEARCHED):
                break
        else:
            read = piece.size
        sampled += read
    seconds, records = time.perf_counter() - started, Accounts.total(accounts)
    scale = sum(file.size for file in plan.inputs) / max(sampled, 1)
    sizes = disk_needed(plan, records.written * scale, tokens * scale)
    return Estimate(
        sampled, records, sizes, seconds * (sizes["tokens"] / tokens if tokens else scale), first, problem
    )


def first_document(found: Estimate) -> tuple[str, Documents]:
    if found.first is None:
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in found.records.dropped.items())
        raise TokenmillError(
            found.problem
            or f"None of the {found.records.read:,} records sampled makes a document ({dropped or 'no record'}). "
            "Check the inputs and the options."
        )
    return found.first


def check_where(plan: Plan, stage: EncodeStage) -> None:
    """Refuse a field that no record has. Left alone, it would be null everywhere and select nothing."""
    unseen = set(stage.selection.where.fields if stage.selection.where else ())
    present: list[Any] = []
    searched = 0
    for piece in plan.pieces if unseen else ():
        with closing(stage.chunks(piece, Cursor())) as chunks:  # type: ignore[type-var]
            for _, block in (pair for chunk in chunks for pair in chunk.blocks):
                records = block.decode(stage.reading)
                unseen -= {f for f in unseen if any(v is not MISSING for v in column(records.rows, f))}
                if not unseen:
                    return
                present = present or (block.describe(records.numbers[0])[0] if records.rows else [])
                if (searched := searched + block.size) >= _BYTES_SEARCHED:
                    break
        if searched >= _BYTES_SEARCHED:
            break
    if present:
        raise UsageError(
            f"--where names the field {min(unseen)!r}, which the records at the start of {plan.inputs[0].url} "
            f"do not have. {choices(min(unseen), present)} Text to compare with goes in quotes."
        )
