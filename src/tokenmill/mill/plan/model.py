"""The plan: the inputs with their versions, the resolved settings, and the cut into pieces."""

from dataclasses import fields
from functools import cached_property
from typing import Any

from msgspec import Struct
from msgspec.structs import force_setattr
from msgspec.structs import replace as amend

from tokenmill.config.options import Arrangement, Foreign, Recipe
from tokenmill.config.units import plural
from tokenmill.core.schema import File, Input, Piece, Receipt, digest
from tokenmill.dataset.making import Addition
from tokenmill.dataset.manifest import Column, Contents
from tokenmill.storage.secrets import hide_recipe

SMALLEST_PIECE = 32 << 20


class Plan(Struct, frozen=True, dict=True):
    recipe: Recipe
    arrangement: Arrangement
    contents: Contents
    inputs: list[Input]
    pieces: list[Piece] = []
    versions: dict[str, str] = {}  # By option, a hash of the code or file that it names.
    templates: dict[str, str] = {}  # By name, the source of each chat template.
    request: str = ""  # A hash of the inputs as they were named.
    converts: bool = False  # Whether the inputs are datasets. Then there are no pieces.
    foreign: Foreign = Foreign()  # How those datasets were opened.
    names: list[str] = []  # The inputs as they were named.
    place: str = ""  # A hash of those names that stays the same if the inputs move together with the output.
    grows: str = ""  # With --append, the id of the dataset that the inputs are added to.
    carried: dict[str, Column] = {}  # The columns of a conversion's result.
    val_groups: bool = False  # Whether --val goes by a group hash, which is stored with each document.

    def __post_init__(self) -> None:
        """A plan is stored and shown, so it holds stand-ins for secrets, even if an older release wrote it."""
        force_setattr(self, "recipe", hide_recipe(self.recipe))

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
        for spelling in ("bos_token", "eos_token", "subset", "hub_split", "template", "split_rule"):
            given.pop(spelling, None)
        for name, version in self.versions.items():
            given[name] = f"{given.get(name, '')} ({version})".strip()
        contents = self.contents
        tokenizer = contents.tokenizer and contents.tokenizer.hash
        resolved = {"tokenizer": tokenizer, "bos": contents.bos, "eos": contents.eos}
        if self.recipe.fim:
            given["fim_tokens"] = contents.fim
        return dict(sorted((given | resolved | {"format": contents.format, "dtype": contents.dtype}).items()))

    @property
    def columns(self) -> dict[str, Column]:
        """Those that are stored with the new documents."""
        return self.carried or {name: Column() for name, _ in self.recipe.keep}

    @property
    def renumbers(self) -> bool:
        """Whether documents may be dropped or moved."""
        arrangement, chooses = self.arrangement, self.recipe.where or self.recipe.sample
        return bool(chooses or arrangement.compares or arrangement.max_tokens or arrangement.shuffle)

    @property
    def val_tokens(self) -> int | None:
        """How many tokens to hold out, if --val is not a share. A dataset that grows has them already."""
        return self.arrangement.val if isinstance(self.arrangement.val, int) and not self.grows else None

    @property
    def staged_contents(self) -> Contents:
        """Pieces that are still to be regrouped are kept as bare ids."""
        return amend(self.contents, format="nanogpt") if self.arrangement.regroups else self.contents

    @cached_property
    def id(self) -> str:
        own = digest([self.settings, [file.identity for file in self.inputs]])
        if self.val_groups:
            own = digest([own, "val_groups"])
        return digest([own, self.grows]) if self.grows else own

    @property
    def piece_size(self) -> int:
        return self.recipe.piece_size or SMALLEST_PIECE

    def label(self, piece: Piece) -> str:
        first = piece.spans[0]
        file = self.inputs[first.input]
        if len(piece.spans) > 1:
            return f"{file.url} and the next {plural(len(piece.spans) - 1, 'file')}"
        return file.url if piece.size == file.size else f"{file.url} (bytes {first.start:,} to {first.end:,})"


class Built(Struct):
    """How the published dataset was made, which lets --update keep the pieces that did not change."""

    plan: Plan
    receipts: list[Receipt]
    # By the number of an input, hashes of the ranges of its bytes that were read: start, end and hash.
    content: dict[int, list[tuple[int, int, str]]] = {}
    files: list[File] = []  # Every other file of the dataset that its manifest does not list.
    keys: list[File] = []  # Those among them that hold the hashes of documents that --dedup kept.
    unkeyed_shards: int = 0  # How many of the first shards those hashes do not cover.
    appends: list[str] = []  # The ids of the plans that were added since the first.
    requests: list[str] = []  # Their `request` and `place`.
    additions: list[Addition] = []  # What they asked for, which `inspect` shows.
    visible: list[File] = []  # The shards' files outside the hidden folder, in case the manifest is lost.
