"""The time and the size of a report on a made-up dataset, with columns and the marks of `dedup`."""

import statistics
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tokenmill as tm
from benchmarks.harness import TOKENMILL, Bench, table
from benchmarks.views import made_up
from tokenmill.columns.staleness import basis_of
from tokenmill.core.paths import MANIFEST
from tokenmill.core.schema import File
from tokenmill.shards.column_groups import COLUMNS, Group, key_column, role_of
from tokenmill.storage.blob import checksum

_DOCUMENTS = 10**7


def _marks(documents: int, home: str) -> dict[str, pa.Array]:
    """A fifth of the documents each copy one of the first tenth, as `dedup` would record it."""
    rng, kept = np.random.default_rng(0), documents // 10
    is_copy = (np.arange(documents) >= kept) & (rng.random(documents) < 0.2 / 0.9)
    partners = rng.integers(0, kept, documents)
    return {
        "duplicate": pa.array(is_copy),
        "duplicate_of": pa.array(partners, mask=~is_copy),
        "duplicate_in": pa.array(np.full(documents, home), mask=~is_copy),
        "similarity": pa.array(rng.uniform(0.8, 1, documents), mask=~is_copy),
        "copies": pa.array(np.where(is_copy, 0, 1 + np.bincount(partners[is_copy], minlength=documents))),
    }


def _add_marks(path: Path) -> None:
    """Every shard lists the same file of marks, so writing it once marks them all."""
    dataset, replace = tm.open(path)._split, msgspec.structs.replace
    manifest, role = dataset.manifest, role_of("dedup")
    shard = manifest.shards[0]
    name = shard.files[COLUMNS].path.replace(COLUMNS, role)
    marks = _marks(shard.documents, f"{path.name}:train")
    covered = {key_column("marks"): np.ones(shard.documents, bool)}
    pq.write_table(pa.table(marks | covered), path / name, row_group_size=1 << 17, write_page_checksum=True)
    written = (path / name).read_bytes()
    shard = replace(shard, files=shard.files | {role: File(name, len(written), checksum([written]))})
    basis = basis_of(dataset.shards, "train")
    group = Group(
        "dedup", list(marks), "corpus", {"marks": "tokenmill dedup"}, {"name": path.name}, rests_on=[basis]
    )
    manifest = manifest.with_columns(manifest.groups | {"dedup": group}, [shard] * len(manifest.shards))
    (path / MANIFEST).write_bytes(manifest.dump())


def report(bench: Bench) -> None:
    path, page = made_up(bench.scratch, _DOCUMENTS), bench.scratch / "report.html"
    _add_marks(path)
    seconds = bench.laps({"report": [*TOKENMILL, "report", path, "-o", page]})["report"]
    timed = f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
    table(
        f"A report on {_DOCUMENTS:,} documents, with three columns and the marks of dedup",
        ("", "Measured", "Target"),
        [("Seconds", timed, "under 15"), ("Size", f"{page.stat().st_size / 1e3:,.0f} kB", "under 2 MB")],
    )
