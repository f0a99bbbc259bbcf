"""The manifest's record of a dataset's columns: what made them, from what, and which documents they cover.

A column group is the columns that one command made together. It has one Parquet file for each shard.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from tokenmill.core.schema import Count

BUILT_IN_COLUMNS = ("tokens", "file", "record")
KEEP = "keep"  # The group of the columns that `build --keep` made.
COLUMNS = "columns.parquet"  # The role of that group's file.
GIVEN = "given"  # The one coverage key of values that came from a user's table.
DATASET = "{dataset}"  # In a stored command line this stands for the dataset's path, which may change.

GroupName = Annotated[str, Meta(pattern=r"\A[a-z0-9_-]+\Z")]  # It is part of file names.


class Basis(Struct, frozen=True):
    """The first documents of a split, as they were when some values were computed from them."""

    dataset: str  # Empty for the dataset that has the values. Otherwise see `freshness.name_from`.
    split: str
    documents: Count
    fingerprint: str
    unordered: str  # A hash of the same documents that a shuffle leaves as it is.


class Group(Struct, frozen=True, omit_defaults=True):
    made_by: str  # The command.
    columns: list[str]
    # What decides a value: its document's text, its document's ids, or other documents too.
    depends_on: Literal["text", "ids", "corpus"] = "text"
    # Each coverage key, with the command line that computes it. A key is a hidden true-or-false column in
    # the group's files, and a document has values only where every key is true.
    keys: dict[str, str] = {}
    settings: dict[str, Any] = {}
    version: str = ""  # It changes when values do, and not when more documents get one.
    reads: dict[str, str] = {}  # The columns that decided the values, each with its version at that time.
    rests_on: list[Basis] = []  # The documents that decided them, if they depend on the corpus.
    numbers: list[str] = []  # The columns whose values are documents' numbers.
    hidden: bool = False  # Whether it is a command's own working data, which users do not see.
    inherited: bool = False  # Whether `convert` brought it from an input, so that --update brings it again.
    legacy: Literal["", "all", "non-null"] = ""  # See `legacy.covered_rows`.


def role_of(group: str) -> str:
    """The role of a group's file among its shard's files."""
    return COLUMNS if group == KEEP else f"{group}.parquet"


def holds_columns(role: str) -> bool:
    return role.endswith(".parquet")


def key_column(key: str) -> str:
    return f"__covered:{key}"


def owners(groups: Mapping[str, Group]) -> dict[str, str]:
    """For each column that users see, the name of its group."""
    return {column: name for name, group in groups.items() if not group.hidden for column in group.columns}


def without_columns(groups: Mapping[str, Group], columns: Iterable[str]) -> dict[str, Group]:
    """The groups that are left once some columns are taken from them."""
    gone = set(columns)
    left = {
        name: group if group.hidden else replace(group, columns=[c for c in group.columns if c not in gone])
        for name, group in groups.items()
    }
    return {name: group for name, group in left.items() if group.columns}
