"""Staging a new columns file for a shard that is already written."""

from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from tokenmill.columns.files import ColumnWriter
from tokenmill.core.arrays import Fingerprint
from tokenmill.core.schema import File, Shard
from tokenmill.pipeline.workspace import Workspace
from tokenmill.shards.manifest import COLUMNS, HASHES, Contents
from tokenmill.shards.reader import OwnShard
from tokenmill.storage.checksums import check_files, damage_error


def stage_columns(workspace: Workspace, shard: Shard, contents: Contents, table: Any) -> dict[str, File]:
    """By role, the staged files that give a shard the table's columns beside its others."""
    folder, staged = workspace.folder, {}
    # Damage must not get a new checksum.
    check_files(folder, [shard.files[role] for role in ("ends", COLUMNS) if role in shard.files])
    reader, count = OwnShard(folder, shard, contents), shard.documents
    if HASHES not in shard.files:
        hashes = reader.hashes(0, count)
        if str(Fingerprint.of_hashes(hashes)) != shard.fingerprint:
            raise damage_error(folder, shard.files["tokens"])
        staged[HASHES] = workspace.new_file().write_all([hashes])
    others = [name for name in reader.column_schema().names if name not in ("tokens", *table.column_names)]
    old = reader.columns(0, count, others)
    columns = {name: old[name] for name in others} | dict(zip(table.column_names, table.columns))
    output = workspace.new_file()
    writer = ColumnWriter(output, workspace.scratch)
    writer.write(pa.table(columns), np.diff(reader.offsets(0, count)))
    writer.finish()
    return staged | {COLUMNS: output.finish()}


def with_published(shard: Shard, staged: dict[str, File]) -> Shard:
    """A published shard, with these files under the names that they are to have beside its others."""
    stem = shard.files["ends"].path.removesuffix("ends")
    named = {role: replace(file, path=stem + role) for role, file in staged.items()}
    return replace(shard, files=dict(sorted((shard.files | named).items())))
