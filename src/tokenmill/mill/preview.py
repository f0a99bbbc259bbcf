"""A dry run: the first document as it would be stored, and estimates from a sample of the input."""

import time
from typing import Any

import numpy as np

from tokenmill.arrays import Documents
from tokenmill.errors import TokenmillError
from tokenmill.executors.pool import usable_cores
from tokenmill.mill.job import Job
from tokenmill.schema import Accounts, Cursor, Piece, Rejected

_PIECES_SAMPLED = 4
_BYTES_FROM_EACH = 3 << 20
_BYTES_IN_SEARCH_OF_A_DOCUMENT = 64 << 20
_INDEX_BYTES = 44  # for each document: its boundary, its origin and the format's own index


def _first(job: Job, piece: Piece, documents: Documents) -> dict[str, Any]:
    origin, ids = documents.origins[0], documents[:1].ids.tolist()
    place = job.encode.place(piece, Rejected(int(origin["input"]), int(origin["record"]), ""))
    return {"origin": place, "ids": ids, "text": job.tokenizer.decode(ids)}


def preview(job: Job) -> dict[str, Any]:
    plan, stage = job.plan, job.encode
    step = -(-len(plan.pieces) // _PIECES_SAMPLED)
    first, problem, accounts, sampled, tokens = None, None, [], 0, 0
    started = time.perf_counter()
    for piece in plan.pieces[::step]:
        read = bad = 0
        for documents, milled in stage.mill(piece, Cursor()):
            if at_fault := [record for record in milled.rejected if record.problem]:
                stage.check_count(piece, at_fault, bad)
                bad += len(at_fault)
                problem = problem or f"{stage.place(piece, at_fault[0])}: {at_fault[0].problem}"
            first = first or (_first(job, piece, documents) if len(documents) else None)
            accounts.append(milled.accounts)
            read, tokens = read + milled.progress, tokens + len(documents.ids)
            if read >= (_BYTES_FROM_EACH if first else _BYTES_IN_SEARCH_OF_A_DOCUMENT):
                break
        else:
            read = piece.size
        sampled += read
    seconds, records = time.perf_counter() - started, Accounts.total(accounts)
    if first is None:
        raise TokenmillError(
            problem or f"None of the {records.read:,} records sampled makes a document. Check the options."
        )
    size = sum(file.size for file in plan.inputs)
    scale, workers = size / max(sampled, 1), job.run.workers or usable_cores()
    disk = tokens * np.dtype(plan.contents.dtype).itemsize + records.written * _INDEX_BYTES
    return {
        "dry_run": True,
        "path": job.folder.url,
        "format": plan.contents.format,
        "dtype": plan.contents.dtype,
        "engine": job.encoder.engine,
        "engine_note": job.encoder.note,
        "files": len(plan.inputs),
        "bytes": size,
        "pieces": {"total": len(plan.pieces)},
        "workers": workers,
        "first_document": first,
        "sample": {"bytes": sampled, "read": records.read, "dropped": records.dropped},
        "estimate": {
            "documents": round(records.written * scale),
            "tokens": round(tokens * scale),
            "disk": round(disk * scale),
            "seconds": round(seconds * scale / min(workers, usable_cores()), 2),
        },
    }
