"""The limit on unreadable records, --max-bad."""

from dataclasses import dataclass

from tokenmill.core.notes import Notes
from tokenmill.core.schema import Piece, Rejected
from tokenmill.errors import TokenmillError
from tokenmill.mill.encode.parts import Parts
from tokenmill.mill.encode.piece import place_of
from tokenmill.mill.plan.model import Plan


@dataclass(frozen=True)
class BadRecordLimit:
    plan: Plan
    limit: int | float  # A count, or a share of the records that were read.

    def check_piece(self, piece: Piece, bad: Notes, before: int) -> None:
        """Stop as soon as one piece passes a count. A share needs the number of all records."""
        if (isinstance(self.limit, int) or not self.limit) and before + len(bad) > self.limit:
            raise self.too_many(piece, bad.record(max(int(self.limit) - before, 0)), "")

    def allowed(self, read: float) -> float:
        return self.limit if isinstance(self.limit, int) else self.limit * read * (1 + 1e-12)

    def check_all(self, parts: Parts) -> None:
        bad, read = sum(r.bad for _, r in parts), sum(r.accounts.read for _, r in parts)
        if bad > self.allowed(read):
            piece, first = next((p, x) for p, receipt in parts for x in receipt.rejected if x.problem)
            raise self.too_many(piece, first, f"{bad:,} of {read:,} records are unreadable. ")

    def too_many(self, piece: Piece, record: Rejected, tally: str) -> TokenmillError:
        limit = self.limit if isinstance(self.limit, int) else f"{self.limit * 100:g}%"
        advice = (
            f"That is more than --max-bad {limit} allows: fix the input, or raise the limit."
            if self.limit
            else "To skip such records and keep a list of them, give --max-bad N or N%."
        )
        return TokenmillError(f"{place_of(self.plan, piece, record)}: {record.problem}\n{tally}{advice}")
