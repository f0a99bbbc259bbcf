"""The finished parts of a build's pieces, as their receipts describe them."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from tokenmill.core.schema import CUTTING, Piece, Receipt, Shard
from tokenmill.mill.plan.model import Plan
from tokenmill.pipeline.workspace import Workspace

Parts = list[tuple[Piece, Receipt]]  # In the order of the input.


def is_finished(receipts: list[Receipt]) -> bool:
    """Whether the parts of one piece reach its end."""
    return bool(receipts) and receipts[-1].last


def load_receipts(workspace: Workspace, plan: Plan) -> dict[str, list[Receipt]]:
    """By each piece's key, the receipts of its parts, from the first up to any gap."""
    by_piece: dict[str, list[Receipt]] = {piece.key: [] for piece in plan.pieces}
    found = sorted(workspace.receipts(by_piece, Receipt).values(), key=lambda receipt: receipt.part)
    for receipt, intact in zip(found, workspace.folder.intact(each.files for each in found)):
        if intact and receipt.key in by_piece:
            before = by_piece[receipt.key]
            if receipt.part == len(before) and (not before or before[0].cutting == receipt.cutting):
                before.append(receipt)
    # An unfinished piece resumes by its count of blocks, so they must still be cut in the same places.
    return {
        key: own if own and (own[-1].last or own[-1].cutting == CUTTING) else []
        for key, own in by_piece.items()
    }


def records_before(parts: Parts) -> Iterator[int]:
    """For each part, the lines or rows of its file that come before its piece."""
    seen: Counter[int] = Counter()
    for piece, receipt in parts:
        yield seen[piece.spans[0].input]
        if receipt.last and len(piece.spans) == 1:
            seen[piece.spans[0].input] += receipt.end.records


def placed_shards(parts: Parts) -> list[Shard]:
    """The staged shards, each knowing where in the inputs its origins count from."""
    return [
        replace(shard, first_input=piece.spans[0].input, records_before=before)
        for (piece, receipt), before in zip(parts, records_before(parts))
        for shard in receipt.shards
    ]
