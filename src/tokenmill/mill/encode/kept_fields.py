"""Checking the names and the fields of --keep before any work."""

import logging
from collections.abc import Generator, Sequence
from contextlib import closing

from tokenmill.core.dotted import MISSING, column
from tokenmill.core.schema import Cursor, Piece
from tokenmill.dataset.manifest import BUILT_IN_COLUMNS
from tokenmill.errors import UsageError, choices
from tokenmill.inputs import Block
from tokenmill.inputs.discover import kind_of
from tokenmill.mill.encode.stage import EncodeStage

log = logging.getLogger(__name__)

_SEARCHED_WHOLE = 1 << 30  # bytes
_FILES_SAMPLED = 64
_WITH_HEADERS = ("parquet", "arrow", "csv", "tsv", "tsv-unquoted")


def check_column_names(keep: Sequence[tuple[str, str]]) -> None:
    """Letter case does not tell names apart, because it does not in SQL."""
    taken = dict.fromkeys(BUILT_IN_COLUMNS, "a column that every dataset has")
    for name, field in keep:
        if not name or not name.isprintable():
            raise UsageError(
                f"--keep cannot name a column {name!r}. Give it a name, as in --keep NAME=FIELD."
            )
        if owner := taken.get(name.lower()):
            raise UsageError(
                f"--keep: the name {name!r} clashes with {owner}. Give it another, as in --keep my_{name}={field}."
            )
        taken[name.lower()] = f"the column {name!r}"


class _Search:
    def __init__(self, stage: EncodeStage) -> None:
        self._pieces = stage.pieces
        self.unseen = {field for _, field in stage.plan.recipe.keep}
        self.present: dict[str, None] = {}

    def _blocks(self, piece: Piece) -> Generator[Block, None, None]:
        with closing(self._pieces.chunks(piece, Cursor())) as chunks:
            yield from (block for chunk in chunks for _, block in chunk.blocks)

    def _look_at(self, block: Block) -> bool:
        """Returns whether the block has a record."""
        records = block.decode(self._pieces.reading)
        self.unseen -= {f for f in self.unseen if any(v is not MISSING for v in column(records.rows, f))}
        if records.rows and self.unseen:
            self.present |= dict.fromkeys(block.describe(records.numbers[0])[0])
            for name, value in records.rows[0].items():
                if isinstance(value, dict):
                    self.present |= dict.fromkeys(f"{name}.{member}" for member in value)
        return bool(records.rows)

    def through(self, pieces: Sequence[Piece], whole: bool) -> None:
        for piece in pieces:
            if not self.unseen:
                return
            with closing(self._blocks(piece)) as blocks:
                for block in blocks:
                    if self._look_at(block) and not (whole and self.unseen):
                        break


def check_kept_fields(stage: EncodeStage) -> None:
    """Refuse a field that no record has. Where only reading a large input could prove that, warn instead."""
    plan = stage.plan
    if not plan.recipe.keep or plan.grows:  # The records that the dataset holds may be those that have it.
        return
    search = _Search(stage)
    starts = [Piece(piece.key, [span]) for piece in plan.pieces for span in piece.spans if not span.start]
    # A header names every field of its file, though not the members of a field.
    headers = all(kind_of(file.url, plan.recipe.input_format).format in _WITH_HEADERS for file in plan.inputs)
    search.through(starts if headers else starts[:: len(starts) // _FILES_SAMPLED + 1], whole=False)
    proven = headers and any(field.split(".")[0] not in search.present for field in search.unseen)
    if not proven and sum(file.size for file in plan.inputs) <= _SEARCHED_WHOLE:
        search.through(plan.pieces, whole=True)
        proven = True
    if not search.unseen or not search.present:
        return
    field = min(search.unseen)
    names = choices(field, search.present)
    if proven:
        raise UsageError(f"--keep names the field {field!r}, which no record has. {names}")
    log.warning(
        "--keep names the field %r, which the first records of the files do not have. It is null where it is "
        "absent. If the name is wrong, stop the build now. %s",
        field,
        names,
    )
