"""Cutting the inputs into pieces. The cut depends on inputs and settings alone, never on the number of workers."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from itertools import pairwise

import xxhash
from msgspec.structs import replace as amend

from tokenmill.config.options import Arrangement, Recipe
from tokenmill.core.schema import Input, InputSpan, Piece, digest
from tokenmill.errors import UsageError
from tokenmill.inputs import Reading, reader_of, splittable
from tokenmill.inputs.discover import kind_of
from tokenmill.mill.plan.model import SMALLEST_PIECE, Plan
from tokenmill.storage import is_url
from tokenmill.storage.sources import open_input

_LARGEST_PIECE, _PIECES = 2 << 30, 256
_MOST_PIECES = 2_000_000
_COST_OF_A_FILE = 4096  # In bytes, so that a great many tiny files still make several pieces.


def power_of_two_for(total: int, smallest: int, largest: int) -> int:
    """The smallest power of two within the bounds that cuts `total` into at most 256 parts."""
    return min(max(smallest, 1 << (max(total - 1, 0) // _PIECES).bit_length()), largest)


def _starts(file: Input, plan: Plan) -> Sequence[int]:
    kind = kind_of(file.url, plan.recipe.input_format)
    reading = Reading.of(plan.recipe)
    if file.size <= plan.piece_size or not file.ranges or not splittable(kind, reading):
        return [0]
    starts = range(0, file.size, plan.piece_size)
    if len(starts) > _MOST_PIECES:
        raise UsageError(f"{file.url} alone would make over {_MOST_PIECES:,} pieces. Raise --piece-size.")
    row_group_starts = getattr(reader_of(kind), "row_group_starts", None)
    if row_group_starts is None or is_url(file.url):
        return starts
    # A range with no row group would be an empty piece. That is harmless, but it misleads the
    # scheduler, and a local footer is cheap to read.
    with open_input(file) as stream:
        return sorted({0, *(start - start % plan.piece_size for start in row_group_starts(stream))})


def _in_one_pass(inputs: Sequence[Input], number: int) -> bool:
    """Whether an input and the next are in one compressed archive. Each piece would read it from its start."""
    members = [file.member for file in inputs[number : number + 2] if file.member and file.member.compressed]
    return len(members) == 2 and members[0].archive == members[1].archive


def _cut(plan: Plan) -> Iterator[list[InputSpan]]:
    group: list[InputSpan] = []
    held, limit = 0, plan.piece_size
    for number, file in enumerate(plan.inputs):
        starts, cost = _starts(file, plan), file.size + _COST_OF_A_FILE
        if group and held + cost > limit and not _in_one_pass(plan.inputs, number - 1):
            yield group
            group, held = [], 0
        if len(starts) > 1:
            for start, end in pairwise([*starts, file.size]):
                yield [InputSpan(number, start, end)]
            continue
        group.append(InputSpan(number, 0, file.size))
        held += cost
        # A file's name decides whether it ends a half-full group. So a file added to one group soon
        # stops shifting the groups after it, and --update redoes little.
        luck = xxhash.xxh3_64_intdigest(posixpath.basename(file.url).encode()) / 2**64
        if held >= limit / 2 and luck < 4 * cost / limit and not _in_one_pass(plan.inputs, number):
            yield group
            group, held = [], 0
    if group:
        yield group


def with_piece_size(recipe: Recipe, inputs: Sequence[Input]) -> Recipe:
    size = power_of_two_for(sum(file.size for file in inputs), SMALLEST_PIECE, _LARGEST_PIECE)
    return replace(recipe, piece_size=recipe.piece_size or size)


def with_pieces(plan: Plan, part_size: int) -> Plan:
    """A piece's key covers only what decides its bytes, so other settings can change without tokenizing again."""
    arrangement, staged = plan.arrangement, plan.staged_contents
    later = {declared.name for declared in fields(Arrangement)}
    own = {name: value for name, value in plan.settings.items() if name not in later}
    if plan.val_groups:
        own["val_groups"] = True
    seed = arrangement.seed if plan.recipe.sample or plan.recipe.fim else None
    settings = digest([own, staged.format, staged.dtype, arrangement.compares, seed, part_size])
    pieces = [
        Piece(digest([settings, [(plan.inputs[s.input].identity, s.start, s.end) for s in spans]]), spans)
        for spans in _cut(plan)
    ]
    return amend(plan, pieces=pieces)
