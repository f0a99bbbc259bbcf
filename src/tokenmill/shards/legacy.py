"""Reading what earlier releases stored.

In format version 1, the manifest described each column alone, and all lay in the file of the kept ones.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from tokenmill.core.arrays import Array
from tokenmill.core.schema import digest
from tokenmill.secrecy import column_without_users
from tokenmill.shards.column_groups import DATASET, GIVEN, KEEP, Basis, Group

FIRST_VERSION = 1
UNRECORDED = "unrecorded"  # The coverage key of a run whose settings were not stored.
_ONLY_GREW = ("documents were appended later", "several datasets were merged later")


class Column(Struct, frozen=True, omit_defaults=True):
    made_by: str = KEEP
    stale: str = ""  # What had happened to the documents since it was added.
    holds_numbers: bool = False
    stamp: str = ""
    compared: dict[str, str] = {}


def _group(names: list[str], columns: Mapping[str, Column], splits: list[Basis], fingerprint: str) -> Group:
    column = columns[names[0]]
    command = f"tokenmill {column.made_by} {DATASET}"
    if column.made_by == KEEP:
        return Group(KEEP, names)
    if column.made_by == "annotate":
        # A stale column has a null for each later document, which cannot be told from a null that was given.
        keys = {GIVEN: f"{command} --from TABLE --on KEY --fill"}
        return Group("annotate", names, keys=keys, legacy="non-null" if column.stale else "all")
    if column.made_by == "decontaminate":
        keys = {UNRECORDED: f"{command} --benchmark BENCHMARK --replace"}
        if column.stale not in ("", *_ONLY_GREW):
            # These marks may belong to an earlier text of their documents, so they need a key that none has.
            keys["changed"] = keys[UNRECORDED]
        return Group("decontaminate", names, keys=keys, legacy="non-null")
    own_name = next((name for name, each in column.compared.items() if each == fingerprint), "")
    numbers = [name for name in names if columns[name].holds_numbers]
    return Group(
        column.made_by,
        names,
        "corpus",
        keys={UNRECORDED: command},
        settings={"compared": column.compared, "name": own_name},
        rests_on=[] if column.stale else splits,
        numbers=numbers,
        legacy="all",
    )


def groups_of(columns: Mapping[str, Column], splits: list[Basis], fingerprint: str) -> dict[str, Group]:
    """The column groups of a version 1 manifest. `splits` describes its documents."""
    members: dict[str, list[str]] = {}
    for name, column in columns.items():
        # Nothing says which columns one `annotate` made together, so each is a group.
        group = f"annotate-{digest(name)[:8]}" if column.made_by == "annotate" else column.made_by
        if column.holds_numbers and column.stale:  # A shuffle left the command's other columns valid.
            group += "-numbers"
        members.setdefault(group, []).append(name)
    return {group: _group(names, columns, splits, fingerprint) for group, names in members.items()}


def compared_datasets(group: Group) -> dict[str, str]:
    """The other datasets that a version 1 `dedup` read, by name, with their fingerprints at that time."""
    compared = group.settings.get("compared", {}) if UNRECORDED in group.keys else {}
    return {name: known for name, known in compared.items() if known and name != group.settings["name"]}


def covered_rows(group: Group, key: str, table: Any) -> Array:
    """Coverage in a version 1 file, which has no keys: it is all the rows, or those that are not null."""
    if key not in (GIVEN, UNRECORDED):
        return np.zeros(len(table), bool)
    if group.legacy == "all":
        return np.ones(len(table), bool)
    return np.asarray(table[group.columns[0]].is_valid(), bool)


def as_stored(manifest: Any) -> dict[str, Any]:
    """A manifest without what migration added. The plan id of a conversion is a hash of this."""
    stored: dict[str, Any] = msgspec.to_builtins(manifest)
    if manifest.version == FIRST_VERSION:
        stored.pop("groups", None)
    return stored


def without_secrets(table: Any) -> Any:
    """`decontaminate` once stored a benchmark's URL with its user name and password."""
    import pyarrow as pa

    at = table.schema.get_field_index("benchmark_item")
    if at < 0 or not pa.types.is_string(table[at].type):
        return table
    return table.set_column(at, table.field(at), column_without_users(table[at]))
