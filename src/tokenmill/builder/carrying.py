"""Columns that were added to a dataset after its build, on their way into the dataset that takes its place."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace

from tokenmill.builder.existing import Existing, find_existing
from tokenmill.builder.plan import Plan
from tokenmill.core.arrays import ORIGIN, Array
from tokenmill.core.paths import INPUTS
from tokenmill.core.schema import Input, Shard, load
from tokenmill.errors import TokenmillError
from tokenmill.pipeline.workspace import Workspace
from tokenmill.shards.manifest import COLUMNS, HASHES, Column, Manifest
from tokenmill.shards.reader import OwnShard
from tokenmill.storage.checksums import damaged_files
from tokenmill.storage.folder import Folder
from tokenmill.values import plural

log = logging.getLogger(__name__)

Placed = tuple[Shard, Shard]  # A shard as it lies now, and as it is to lie.
_RECORD_BITS = 40
_NUMBERING = (
    "text_unit",
    "records_key",
    "input_format",
    "header",
)  # These decide which record a number stands for.


def with_added_columns(folder: Folder) -> Existing | None:
    """The dataset in a folder, if it has columns that no build could make again."""
    with suppress(TokenmillError):  # The runner names the damage, or mends it.
        if (existing := find_existing(folder)) and _added(existing.manifest):
            return existing
    return None


def _added(manifest: Manifest) -> dict[str, Column]:
    return {name: column for name, column in manifest.columns.items() if column.made_by != "keep"}


def warn_of_overwriting(folder: Folder) -> None:
    if existing := with_added_columns(folder):
        names = ", ".join(_added(existing.manifest))
        log.warning("--overwrite loses the columns added to %s: %s. --update keeps them.", folder.url, names)


def _record_keys(folder: Folder, shard: Shard, input_numbers: Array) -> Array:
    """A number for each document's input and record. It reads no token, since those may be what is mended."""
    origins = folder.recorded(shard.files["origins"]).read(ORIGIN, 0, shard.documents)
    origins["record"][origins["input"] == 0] += shard.records_before
    keys: Array = (input_numbers[origins["input"] + shard.first_input] << _RECORD_BITS) + origins["record"]
    return keys


class _OldValues:
    """The old dataset's added columns, found by unchanged input and record."""

    def __init__(self, old: Existing, names: Sequence[str], inputs: Sequence[Input]) -> None:
        self._folder, self._names, plan = old.folder, names, old.built.plan
        held = (
            load(old.folder.read(INPUTS), list[Input], old.folder.path(INPUTS))
            if plan.converts
            else plan.inputs
        )
        numbers = {file.identity: number for number, file in enumerate([*held, *inputs])}
        self._old_inputs, self._new_inputs = (
            np.array([numbers[file.identity] for file in files], np.uint64) for files in (held, inputs)
        )
        self._shards = [
            shard for shard in old.manifest.shards if COLUMNS in shard.files and self._whole(shard)
        ]

    def _whole(self, shard: Shard) -> bool:
        damaged = damaged_files(self._folder, [shard.files[role] for role in (COLUMNS, "origins")])
        if damaged:
            log.warning("%s is damaged, so its added columns are lost.", self._folder.path(damaged[0].path))
        return not damaged

    @cached_property
    def table(self) -> Any:
        import pyarrow as pa

        from tokenmill.columns.files import ColumnFile
        from tokenmill.core.tables import common_schema, conformed, schema_of

        parts = [
            ColumnFile(self._folder.recorded(shard.files[COLUMNS]), shard.documents).read(
                0, shard.documents, self._names
            )
            for shard in self._shards
        ]
        found = common_schema(map(schema_of, parts))
        schema = pa.schema([found.field(n) if n in found.names else (n, pa.null()) for n in self._names])
        return pa.concat_tables(
            [schema.empty_table(), *(conformed(p, schema) for p in parts)]
        ).combine_chunks()

    @cached_property
    def _index(self) -> tuple[Array, Array, Array]:
        """The sorted keys, the row of each, and the records that made several documents."""
        parts = [_record_keys(self._folder, shard, self._old_inputs) for shard in self._shards]
        keys = np.concatenate(parts)
        ordered = np.sort(keys)
        shared = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
        if len(shared):  # Their tokens tell such documents apart.
            hashes = [
                self._folder.recorded(s.files[HASHES]).read("<u8", 0, 2 * s.documents) for s in self._shards
            ]
            keys = np.where(np.isin(keys, shared), keys ^ np.concatenate(hashes)[::2], keys)
        order = np.argsort(keys, kind="stable")
        return keys[order], order, shared

    def rows(self, reader: OwnShard) -> Array:
        """For each document of a new shard, its row in `table`, or -1."""
        if not self._shards:
            return np.full(reader.documents, -1)
        ordered, order, shared = self._index
        keys = _record_keys(self._folder, reader.shard, self._new_inputs)
        if (is_shared := np.isin(keys, shared)).any():
            keys = np.where(is_shared, keys ^ reader.hashes(0, reader.documents)[:, 0], keys)
        at = np.minimum(ordered.searchsorted(keys), len(ordered) - 1)
        return np.where(ordered[at] == keys, order[at], -1)


def _columns_to_carry(old: Existing, plan: Plan, manifest: Manifest) -> dict[str, Column]:
    """A column that is now kept for the first time, or that a converted dataset brings, takes an added one's place."""
    newly_kept = dict(plan.recipe.keep).keys() - dict(old.built.plan.recipe.keep).keys()
    added = _added(old.manifest)
    for name in sorted(newly_kept & added.keys()):
        log.warning("--keep %s replaces the column of that name that was added.", name)
    brought = manifest.columns if plan.converts else newly_kept
    return {name: column for name, column in added.items() if name not in brought}


def _warn_of_stale(columns: dict[str, Column]) -> None:
    """One command makes several columns, and gets one warning for them all."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, column in columns.items():
        groups.setdefault((column.stale, column.made_by), []).append(repr(name))
    for (reason, command), names in groups.items():
        subject = f"column {names[0]} is" if len(names) == 1 else f"columns {', '.join(names)} are"
        log.warning("The %s out of date: %s. Run `tokenmill %s` again.", subject, reason, command)


def _after_change(column: Column, unmatched: int, changed: bool) -> Column:
    if column.made_by != "annotate" and (changed or unmatched):
        return replace(column, stale="the dataset's documents have changed since it was added")
    if unmatched:
        return replace(column, stale=f"{plural(unmatched, 'document')} came or changed after it was added")
    return column


def carry_columns(
    workspace: Workspace,
    old: Existing,
    plan: Plan,
    inputs: Sequence[Input],
    manifest: Manifest,
    shards: list[Placed],
) -> tuple[Manifest, list[Placed]]:
    """The new manifest and its shards, once they have the old dataset's added columns. `inputs` are the new ones."""
    import pyarrow as pa

    from tokenmill.pipeline.column_staging import stage_columns, with_published

    if not (carried := _columns_to_carry(old, plan, manifest)):
        return manifest, shards
    same_records = all(
        getattr(plan.recipe, name) == getattr(old.built.plan.recipe, name) for name in _NUMBERING
    )
    values = _OldValues(old, list(carried), inputs) if same_records and not plan.grows else None
    reused = {shard.files["ends"].path for shard in old.manifest.shards}
    finals = {shard.files["ends"].path: shard for shard in manifest.shards}
    placed, unmatched = [], 0
    for now, final in shards:
        if final.files["ends"].path in finals and now.files["ends"].path not in reused:
            reader = OwnShard(workspace.folder, replace(final, files=now.files), manifest.contents)
            rows = values.rows(reader) if values else np.full(now.documents, -1)
            unmatched += int((rows < 0).sum())
            if values and (rows >= 0).any():
                table = values.table.take(pa.array(rows, mask=rows < 0))
            else:  # A kept column that was replaced must not come back for some documents.
                table = pa.table(
                    {n: pa.nulls(len(rows)) for n in carried if n in reader.column_schema().names}
                )
            if table.num_columns:
                staged = stage_columns(workspace, reader.shard, manifest.contents, table)
                now, final = replace(now, files=now.files | staged), with_published(final, staged)
                finals[final.files["ends"].path] = final
        placed.append((now, final))
    changed = manifest.fingerprint != old.manifest.fingerprint
    after = {name: _after_change(column, unmatched, changed) for name, column in carried.items()}
    _warn_of_stale({name: column for name, column in after.items() if column != carried[name]})
    return replace(manifest, shards=list(finals.values()), columns=manifest.columns | after), placed
