"""Refusing, before any work, a build whose first records already break a --max-bad share.

A share is of all the records, and good ones may yet follow. So a bad start proves nothing until the records
have been counted. Counting costs a pass over the input, which only a very bad start is worth.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from tokenmill.core.schema import Cursor, Piece, Rejected
from tokenmill.errors import TokenmillError
from tokenmill.executors.pool import start_pool, usable_cores
from tokenmill.inputs import Block, Reading, reader_of
from tokenmill.inputs.discover import kind_of
from tokenmill.inputs.jsonl import JsonLines
from tokenmill.mill.encode.stage import EncodeStage
from tokenmill.storage.sources import open_input

log = logging.getLogger(__name__)

# A start is very bad if it has this many unreadable records, and this many times the share that is allowed.
_FEWEST_BAD, _TIMES_THE_LIMIT = 100, 4


class _BadStart(NamedTuple):
    bad: int
    read: int
    first: tuple[Piece, Rejected]


def _bad_start(stage: EncodeStage, more_than: float) -> _BadStart | None:
    """Read until more than so many records are unreadable. None if the input turns better, or ends, first."""
    bad, read, first = 0, 0, None
    for piece in stage.plan.pieces:
        for documents, chunk in stage.pieces.encode(piece, Cursor()):
            if stage.open_ended and len(documents):  # A token budget may end the build here.
                return None
            if at_fault := chunk.notes.at_fault():
                first = first or (piece, at_fault.record(0))
            bad, read = bad + len(at_fault), read + chunk.accounts.read
            if read and bad <= _TIMES_THE_LIMIT * stage.bad_records.allowed(read):
                return None
            if first and bad > more_than:
                return _BadStart(bad, read, first)
    return None


def _most_in_block(block: Block, reading: Reading) -> int:
    if isinstance(block, JsonLines):
        return block.data.count(b"\n") + (not block.data.endswith(b"\n"))
    return block.decode(reading).count


def _most_in_piece(stage: EncodeStage, piece: Piece) -> int:
    """It is more than the number of records if there are blank lines or headers, and is never less."""
    files = [stage.plan.inputs[span.input] for span in piece.spans]
    readers = [reader_of(kind_of(file.url, stage.plan.recipe.input_format)) for file in files]
    if not all(hasattr(reader, "rows_before") for reader in readers):
        blocks = (block for chunk in stage.pieces.chunks(piece, Cursor()) for _, block in chunk.blocks)
        return sum(_most_in_block(block, stage.pieces.reading) for block in blocks)
    rows = 0
    for span, file, reader in zip(piece.spans, files, readers):
        with open_input(file) as stream:
            rows += reader.rows_before(stream, span.end) - reader.rows_before(stream, span.start)
    return rows


def _in_a_worker(work: Callable[[], _BadStart | None]) -> _BadStart | None:
    """Tokenizing can start an engine's threads, which later forks would wait on for ever."""
    with start_pool(1, lambda *_: work()) as pool:
        found: _BadStart | None = pool.result(pool.submit("the start of the input", None))
    return found


def refuse_hopeless_share(stage: EncodeStage, workers: int | None) -> None:
    limit, pieces = stage.bad_records, stage.plan.pieces
    if isinstance(limit.limit, int) or not 0 < limit.limit * _TIMES_THE_LIMIT < 1:
        return
    stage.load_engine()
    start = None
    with suppress(
        TokenmillError, OSError, ValueError
    ):  # The build names a damaged file, if it gets that far.
        if _in_a_worker(lambda: _bad_start(stage, _FEWEST_BAD - 1)):
            log.info("Many of the first records are unreadable. Counting the records, to judge --max-bad.")
            workers = min(workers or usable_cores(), len(pieces))
            with start_pool(workers, lambda piece, _: _most_in_piece(stage, piece)) as pool:
                most = sum(pool.imap("counting the records", pieces))
            start = _in_a_worker(lambda: _bad_start(stage, limit.allowed(most)))
    if start:
        tally = f"{start.bad:,} of the first {start.read:,} records are unreadable, and there are at most {most:,}. "
        raise limit.too_many(*start.first, tally)
