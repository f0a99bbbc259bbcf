"""The first stage: one piece of the input becomes staged shards, and then a receipt.

Reading a piece is sequential and cheap. Decoding and encoding its chunks is neither, so that step stands
apart, and an executor may spread it over many processes.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property
from typing import BinaryIO, NamedTuple

from msgspec.structs import replace

from tokenmill.arrays import Documents
from tokenmill.errors import TokenmillError
from tokenmill.executors.base import Advance, Item, Spread
from tokenmill.inputs import Block, positions_before, ranges_needed, read_blocks, unit_name
from tokenmill.inputs.discover import kind_of
from tokenmill.mill.batch import Batch, RecordError, RecordKind
from tokenmill.mill.plan import Plan
from tokenmill.mill.selection import Selection
from tokenmill.mill.staging import ShardWriter
from tokenmill.mill.workspace import Workspace
from tokenmill.options import Run
from tokenmill.schema import CUTTING, Accounts, Cursor, Piece, Receipt, Rejected
from tokenmill.storage.sources import open_input, open_inputs

_FILES_IN_A_CHUNK = 1024
_DOWNLOAD_AHEAD = 12 << 20
# Parquet is several times its stored size once decoded, and an ordinary range of it should be one shard.
_PARQUET_EXPANSION = 8

Finished = list[tuple[Piece, Receipt]]


class Chunk(NamedTuple):
    blocks: list[tuple[int, Block]]  # each with the number of its span
    blocks_read: int  # of the last span, this chunk's included
    ends_part: bool


class Milled(NamedTuple):
    documents: Documents | None  # None if the last of `rejected` stops the build
    accounts: Accounts
    rejected: list[Rejected]
    end: Cursor  # its records count from the chunk's start
    progress: int
    ends_part: bool


def is_finished(parts: list[Receipt]) -> bool:
    return bool(parts) and parts[-1].last


class EncodeStage:
    name = "encode"

    def __init__(
        self,
        workspace: Workspace,
        plan: Plan,
        kind: RecordKind,
        run: Run,
        shortfall: Callable[[Finished], int | None],
    ) -> None:
        self._workspace, self._plan, self._kind, self._max_bad = workspace, plan, kind, run.max_bad
        self._downloads = run.max_downloads
        self._shortfall = shortfall
        self.selection = Selection(plan)
        self.reading = plan.reading(self.selection.fields_with(kind.fields), kind.required)
        self._bad = 0

    @cached_property
    def parts(self) -> dict[str, list[Receipt]]:
        parts = self._workspace.parts(self._plan)
        self._bad = sum(receipt.bad for receipts in parts.values() for receipt in receipts)
        return parts

    def refresh(self) -> None:
        """Take in what other processes have finished."""
        vars(self).pop("parts", None)

    def count_finished(self) -> int:
        return sum(map(is_finished, self.parts.values()))

    def progress(self) -> tuple[int, int]:
        receipts = [receipt for _, receipt in self.finished()]
        return sum(r.progress for r in receipts), sum(r.tokens for r in receipts)

    def pending(self) -> list[Item]:
        """The unfinished pieces; under a budget, only as many as should meet it."""
        if (shortfall := self._shortfall(self.prefix())) == 0:
            return []
        size, tokens = self.progress()
        tokens_a_byte = (tokens + 1) / (size + 2)
        items: list[Item] = []
        for number, piece in enumerate(self._plan.pieces):
            if not is_finished(parts := self.parts[piece.key]):
                size = max(piece.size - sum(receipt.progress for receipt in parts), 1)
                if shortfall is not None:
                    size = min(size, int(shortfall / tokens_a_byte) + 1)
                items.append(Item(number, self._plan.label(piece), size, (parts, shortfall), True))
                if shortfall is not None and (shortfall := int(shortfall - size * tokens_a_byte)) <= 0:
                    break
        return items

    def finished(self) -> Finished:
        """Every finished part, in order."""
        return [(piece, receipt) for piece in self._plan.pieces for receipt in self.parts[piece.key]]

    def prefix(self) -> Finished:
        """The finished parts up to the first gap."""
        pieces = self._plan.pieces
        gap = next(
            (n for n, piece in enumerate(pieces) if not is_finished(self.parts[piece.key])), len(pieces)
        )
        return [(piece, receipt) for piece in pieces[: gap + 1] for receipt in self.parts[piece.key]]

    def chunks(self, piece: Piece, start: Cursor) -> Iterator[Chunk]:
        blocks: list[tuple[int, Block]] = []
        held = in_part = 0
        spans = piece.spans[start.span :]
        files = [self._plan.inputs[span.input] for span in spans]
        kinds = [kind_of(file.url, self._plan.recipe.input_format) for file in files]

        def wanted(at: int, stream: BinaryIO) -> list[tuple[int, int]]:
            return ranges_needed(stream, kinds[at], spans[at].start, spans[at].end, self.reading)

        ahead = min(max(self._plan.part_size, self.reading.block_size), _DOWNLOAD_AHEAD)
        streams = open_inputs(files, wanted, self._downloads, ahead)
        for number, (span, file, kind, opened) in enumerate(zip(spans, files, kinds, streams), start.span):
            with opened as stream:
                found = read_blocks(stream, file.url, file.size, kind, span.start, span.end, self.reading)
                for count, block in enumerate(found, 1):
                    if number == start.span and count <= start.blocks:
                        continue
                    blocks.append((number, block))
                    held, blocks_read = held + block.size, count
                    in_part += block.size // (_PARQUET_EXPANSION if kind.format == "parquet" else 1)
                    if 2 * held >= self.reading.block_size or len(blocks) == _FILES_IN_A_CHUNK:
                        # The margin keeps a range's last few lines from becoming a shard of their own.
                        ends_part = in_part >= self._plan.part_size + self.reading.block_size
                        yield Chunk(blocks, blocks_read, ends_part)
                        blocks, held, in_part = [], 0, 0 if ends_part else in_part
        if blocks:
            yield Chunk(blocks, blocks_read, False)

    def step(self, chunk: Chunk) -> Milled:
        batch = Batch(chunk.blocks, self.reading)
        try:
            self.selection.by_record(batch)
            self._kind.extract(batch)
            self.selection.by_content(batch, self._kind.content)
            documents = dataclasses.replace(self._kind.encode(batch), keys=batch.keys)
        except RecordError as error:
            documents = None
            batch.reject({error.row: ("fatal", str(error))})
        span, progress = chunk.blocks[-1][0], sum(block.progress for _, block in chunk.blocks)
        end = Cursor(span, chunk.blocks_read, batch.consumed[span])
        return Milled(documents, batch.accounts(), batch.rejected, end, progress, chunk.ends_part)

    def mill(
        self, piece: Piece, cursor: Cursor, spread: Spread | None = None
    ) -> Iterator[tuple[Documents, Milled]]:
        """The piece from `cursor` on, with every origin counted from the piece's start."""
        with closing(self.chunks(piece, cursor)) as chunks:  # type: ignore[type-var]
            for milled in spread(chunks) if spread else map(self.step, chunks):
                rejected = [
                    replace(r, record=r.record + cursor.records) if r.input == cursor.span else r
                    for r in milled.rejected
                ]
                if (documents := milled.documents) is None:
                    raise TokenmillError(f"{self.place(piece, rejected[-1])}: {rejected[-1].problem}")
                documents.origins["record"][documents.origins["input"] == cursor.span] += cursor.records
                before = cursor.records if milled.end.span == cursor.span else 0
                cursor = replace(milled.end, records=before + milled.end.records)
                rejected.sort(key=lambda record: (record.input, record.record))
                yield documents, milled._replace(rejected=rejected, end=cursor)

    def run(self, item: Item, advance: Advance, spread: Spread | None = None) -> list[Receipt]:
        piece, (earlier, enough) = self._plan.pieces[item.number], item.detail
        parts: list[Receipt] = list(earlier)
        cursor, bad = parts[-1].end if parts else Cursor(), sum(receipt.bad for receipt in parts)
        stream, last = self.mill(piece, cursor, spread), False
        while not last and (enough is None or sum(r.tokens for r in parts[len(earlier) :]) < enough):
            writer = ShardWriter(self._workspace.folder, self._plan.staged_contents)
            accounts, progress, last = [], 0, True
            rejected: list[Rejected] = []
            for documents, milled in stream:
                if at_fault := [record for record in milled.rejected if record.problem]:
                    self.check_count(piece, at_fault, bad)
                    bad += len(at_fault)
                writer.write(documents)
                accounts.append(milled.accounts)
                rejected += milled.rejected
                cursor, progress = milled.end, progress + milled.progress
                advance(milled.progress, len(documents.ids))
                if milled.ends_part:
                    last = False
                    break
            total = Accounts.total(accounts)
            parts.append(
                Receipt(
                    piece.key, len(parts), last, cursor, progress, total, rejected, writer.finish(), CUTTING
                )
            )
            self._workspace.save_part(parts[-1])
        return parts

    def accept(self, result: list[Receipt]) -> None:
        key = result[0].key
        self._bad += sum(receipt.bad for receipt in result[len(self.parts[key]) :])
        self.parts[key] = result
        if isinstance(self._max_bad, int) and self._bad > self._max_bad:
            self.check_bad(self.finished())

    def check_count(self, piece: Piece, at_fault: list[Rejected], before: int) -> None:
        """Stop as soon as one piece passes a count. A share can be judged only at the end."""
        if (isinstance(self._max_bad, int) or not self._max_bad) and before + len(at_fault) > self._max_bad:
            raise self._too_many(piece, at_fault[max(int(self._max_bad) - before, 0)], "")

    def check_bad(self, finished: Finished) -> None:
        bad, read = sum(r.bad for _, r in finished), sum(r.accounts.read for _, r in finished)
        if bad > (self._max_bad if isinstance(self._max_bad, int) else self._max_bad * read * (1 + 1e-12)):
            piece, first = next((p, x) for p, receipt in finished for x in receipt.rejected if x.problem)
            raise self._too_many(piece, first, f"{bad:,} of {read:,} records are unreadable. ")

    def _too_many(self, piece: Piece, record: Rejected, tally: str) -> TokenmillError:
        limit = self._max_bad if isinstance(self._max_bad, int) else f"{self._max_bad * 100:g}%"
        advice = (
            f"That is more than --max-bad {limit} allows: fix the input, or raise the limit."
            if self._max_bad
            else "To skip such records and keep a list of them, give --max-bad N or N%."
        )
        return TokenmillError(f"{self.place(piece, record)}: {record.problem}\n{tally}{advice}")

    def place(self, piece: Piece, record: Rejected) -> str:
        span = piece.spans[record.input]
        file, number = self._plan.inputs[span.input], record.record
        kind = kind_of(file.url, self._plan.recipe.input_format)
        if span.start:
            with open_input(file) as stream:
                number += positions_before(stream, kind, span.start)
        return f"{file.url}, {unit_name(kind)} {number}"
