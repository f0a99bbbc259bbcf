"""The plan: the inputs with their versions, the resolved settings, and the cut into pieces.

The cut depends on inputs and settings alone, never on the number of workers.
"""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import xxhash
from msgspec import Struct
from msgspec.structs import replace as amend

from tokenmill.dataset.manifest import Contents, TokenizerInfo
from tokenmill.errors import UsageError
from tokenmill.formats import find_format
from tokenmill.inputs import Reading, splittable
from tokenmill.inputs.discover import kind_of
from tokenmill.options import Arrangement, Recipe, flag
from tokenmill.schema import Input, Piece, Span, digest
from tokenmill.storage import is_url
from tokenmill.storage.sources import open_input
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.framing import resolve_framing
from tokenmill.units import plural

_SMALLEST_PIECE, _LARGEST_PIECE, _PIECES = 32 << 20, 2 << 30, 256
_MOST_PIECES = 2_000_000
_BLOCK = 1 << 20
_COST_OF_A_FILE = 4096  # in bytes, so that a great many tiny files still make several pieces
_NAMES_SHOWN = 3


class Plan(Struct, frozen=True, dict=True):
    recipe: Recipe
    arrangement: Arrangement
    contents: Contents
    inputs: list[Input]
    pieces: list[Piece] = []
    versions: dict[str, str] = {}  # by option: a hash of the code or file that it names
    templates: dict[str, str] = {}  # for chats: the source of each, by name
    request: str = ""  # a hash of the inputs as they were named
    converts: bool = False  # the inputs are datasets, and there are no pieces

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Everything that decides the bytes, by content rather than spelling.

        Defaults are left out, so that an option added later does not make old datasets look different.
        """
        given = {
            declared.name: getattr(group, declared.name)
            for group in (self.recipe, self.arrangement)
            for declared in fields(group)
            if getattr(group, declared.name) != declared.default
        }
        for spelling in ("bos_token", "eos_token", "subset", "hub_split", "template"):
            given.pop(spelling, None)
        given |= {
            name: f"{given.get(name, '')} ({version})".strip() for name, version in self.versions.items()
        }
        contents = self.contents
        tokenizer = contents.tokenizer and contents.tokenizer.hash
        resolved = {"tokenizer": tokenizer, "bos": contents.bos, "eos": contents.eos}
        return dict(sorted((given | resolved | {"format": contents.format, "dtype": contents.dtype}).items()))

    @property
    def staged_contents(self) -> Contents:
        """Pieces that are still to be regrouped are kept as bare ids."""
        return amend(self.contents, format="nanogpt") if self.arrangement.regroups else self.contents

    @property
    def piece_settings(self) -> object:
        """The settings that decide a piece's bytes. The others can change without tokenizing again."""
        arrangement, later = self.arrangement, {declared.name for declared in fields(Arrangement)}
        own = {name: value for name, value in self.settings.items() if name not in later}
        staged = self.staged_contents
        seed = arrangement.seed if self.recipe.sample else None
        return [own, staged.format, staged.dtype, arrangement.compares, seed, self.part_size]

    @cached_property
    def id(self) -> str:
        return digest([self.settings, [file.identity for file in self.inputs]])

    @property
    def piece_size(self) -> int:
        return self.recipe.piece_size or _SMALLEST_PIECE

    @property
    def part_size(self) -> int:
        """Work is saved, and can stop, after this many bytes. A small budget should stop soon."""
        budget = self.arrangement.max_tokens
        return min(self.piece_size, 1 << max(budget >> 3, 1).bit_length()) if budget else self.piece_size

    def reading(self, needed: tuple[str, ...] | None, required: tuple[str, ...]) -> Reading:
        return Reading(
            fields=needed,
            required=required,
            encoding=self.recipe.encoding,
            text_unit=self.recipe.text_unit,  # type: ignore[arg-type]
            block_size=min(_BLOCK, self.piece_size, max(self.part_size, _BLOCK >> 4)),
        )

    def label(self, piece: Piece) -> str:
        first = piece.spans[0]
        file = self.inputs[first.input]
        if len(piece.spans) > 1:
            return f"{file.url} and the next {plural(len(piece.spans) - 1, 'file')}"
        return file.url if piece.size == file.size else f"{file.url} (bytes {first.start:,} to {first.end:,})"


def describe_contents(recipe: Recipe, arrangement: Arrangement, tokenizer: Tokenizer) -> Contents:
    format = find_format(arrangement.format or "megatron")
    if recipe.kind != "text":
        bos = eos = None  # the template writes them
    elif format.separator_first and recipe.bos is None and recipe.eos is None:
        # The one separator: the BOS of a tokenizer that has one, as Llama 3 does, or else its EOS.
        as_bos = recipe.bos_token is not None or (tokenizer.adds_bos and recipe.eos_token is None)
        before, after = resolve_framing(tokenizer, as_bos, not as_bos, recipe.bos_token, recipe.eos_token)
        bos, eos = before if as_bos else after, None
    else:
        bos, eos = resolve_framing(tokenizer, recipe.bos, recipe.eos, recipe.bos_token, recipe.eos_token)
    info = TokenizerInfo.of(tokenizer)
    format.check_tokenizer_name(info.name)
    dtype = format.dtype_for(tokenizer.max_id, arrangement.dtype)
    return Contents(format.name, dtype, info, recipe.kind, bos, eos, recipe.kind != "text")  # type: ignore[arg-type]


def power_of_two_for(total: int, smallest: int, largest: int) -> int:
    """The smallest power of two within the bounds that cuts `total` into at most 256 parts."""
    return min(max(smallest, 1 << (max(total - 1, 0) // _PIECES).bit_length()), largest)


def _starts(file: Input, plan: Plan) -> Sequence[int]:
    kind = kind_of(file.url, plan.recipe.input_format)
    if file.size <= plan.piece_size or not file.ranges or not splittable(kind, plan.reading(None, ())):
        return [0]
    starts = range(0, file.size, plan.piece_size)
    if len(starts) > _MOST_PIECES:
        raise UsageError(f"{file.url} alone would make over {_MOST_PIECES:,} pieces. Raise --piece-size.")
    if kind.format != "parquet" or is_url(file.url):
        return starts
    # A range with no row group would be an empty piece. That is harmless, but it misleads the
    # scheduler, and a local footer is cheap to read.
    from tokenmill.inputs.parquet import row_group_starts

    with open_input(file) as stream:
        return sorted({0, *(start - start % plan.piece_size for start in row_group_starts(stream))})


def _cut(plan: Plan) -> Iterator[list[Span]]:
    group: list[Span] = []
    held, limit = 0, plan.piece_size
    for number, file in enumerate(plan.inputs):
        starts, cost = _starts(file, plan), file.size + _COST_OF_A_FILE
        if group and held + cost > limit:
            yield group
            group, held = [], 0
        if len(starts) > 1:
            yield from ([Span(number, start, end)] for start, end in zip(starts, [*starts[1:], file.size]))
            continue
        group.append(Span(number, 0, file.size))
        held += cost
        # A file's name decides whether it ends a half-full group. So a file added to one group soon
        # stops shifting the groups after it, and --update redoes little.
        luck = xxhash.xxh3_64_intdigest(posixpath.basename(file.url).encode()) / 2**64
        if held >= limit / 2 and luck < 4 * cost / limit:
            yield group
            group, held = [], 0
    if group:
        yield group


def make_plan(
    recipe: Recipe,
    arrangement: Arrangement,
    contents: Contents,
    inputs: list[Input],
    versions: dict[str, str],
) -> Plan:
    size = power_of_two_for(sum(file.size for file in inputs), _SMALLEST_PIECE, _LARGEST_PIECE)
    plan = Plan(
        replace(recipe, piece_size=recipe.piece_size or size),
        arrangement,
        contents,
        inputs,
        versions=versions,
    )
    settings = digest(plan.piece_settings)
    pieces = [
        Piece(digest([settings, [(inputs[s.input].identity, s.start, s.end) for s in spans]]), spans)
        for spans in _cut(plan)
    ]
    return amend(plan, pieces=pieces)


def differences(old: Plan, new: Plan) -> list[str]:
    def shown(plan: Plan, name: str) -> object:
        value = plan.contents.tokenizer if name == "tokenizer" else plan.settings.get(name, "not given")
        return "none" if value is None else value

    lines = [
        f"{flag(name)} was {shown(old, name)} and is now {shown(new, name)}"
        for name in sorted(old.settings.keys() | new.settings.keys())
        if old.settings.get(name) != new.settings.get(name)
    ]
    before, after = ({file.url: file.identity for file in plan.inputs} for plan in (old, new))
    changes = {
        "added": [url for url in after if url not in before],
        "removed": [url for url in before if url not in after],
        "changed": [url for url in after if before.get(url, after[url]) != after[url]],
    }
    for verb, urls in changes.items():
        more = f" and {len(urls) - _NAMES_SHOWN:,} more" if len(urls) > _NAMES_SHOWN else ""
        lines += [f"{verb}: {', '.join(urls[:_NAMES_SHOWN])}{more}"] if urls else []
    return lines or ["the inputs are in another order"]
