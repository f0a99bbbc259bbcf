"""The cost of work on columns, at one size and at ten times that. Time should be linear, and memory flat.

`python -m benchmarks.columns 0.01` runs it alone, at that share of the sizes.
"""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import TOKENMILL, Bench, Command, call, table

Commands = Iterator[tuple[str, Command]]  # Each is run before the next is asked for.

_ROWS_AT_A_TIME = 10_000
_MOST_CELLS = 9_999


def _write(path: Path, count: int, columns: Callable[[np.ndarray], dict[str, object]]) -> Path:
    """A Parquet file, whose `columns` are a function of the rows' numbers."""
    with pq.ParquetWriter(path, pa.table(columns(np.arange(1))).schema) as writer:
        for first in range(0, count, _ROWS_AT_A_TIME):
            writer.write_table(pa.table(columns(np.arange(first, min(first + _ROWS_AT_A_TIME, count)))))
    return path


def _texts(count: int, size: int, seed: int) -> list[str]:
    """Random letters, in words of seven."""
    letters = np.random.default_rng(seed).integers(ord("a"), ord("z") + 1, (count, size), np.uint8)
    letters[:, 7::8] = ord(" ")
    return [row.tobytes().decode() for row in letters]


def _short_documents(numbers: np.ndarray) -> dict[str, object]:
    return {"id": numbers, "text": pa.array(numbers).cast(pa.string())}


def _build(folder: Path, *options: object) -> Command:
    return [*TOKENMILL, "build", folder / "raw", "-o", folder / "data", "--tokenizer", "bytes", *options]


def _annotate(folder: Path) -> Command:
    return [*TOKENMILL, "annotate", folder / "data", "--from", folder / "table.parquet", "--on", "id"]


def _report(folder: Path) -> Command:
    return [*TOKENMILL, "report", folder / "data", "-o", folder / "report.html"]


def _decontaminate(folder: Path) -> Command:
    (folder / "items.jsonl").write_text(json.dumps({"text": _texts(1, 200, seed=2**40)[0]}))
    return [
        *TOKENMILL,
        "decontaminate",
        folder / "data",
        "--key",
        "text",
        "--benchmark",
        folder / "items.jsonl",
    ]


def _many_shards(folder: Path, shards: int) -> Commands:
    _write(folder / "raw/a.parquet", 10 * shards, lambda n: {"id": n, "text": _texts(len(n), 199, n[0])})
    call(_build(folder, "--keep", "id", "--shard-tokens", 2000))
    yield "`decontaminate`", _decontaminate(folder)


def _many_columns(folder: Path, columns: int) -> Commands:
    _write(folder / "raw/a.parquet", 1000, _short_documents)
    _write(
        folder / "table.parquet", 1000, lambda n: {"id": n} | {f"c{c}": (n + c) % 7 for c in range(columns)}
    )
    call(_build(folder, "--keep", "id"))
    call(_annotate(folder))
    yield "`report`", _report(folder)


def _long_column(folder: Path, documents: int) -> Commands:
    _write(folder / "raw/a.parquet", documents, _short_documents)
    _write(folder / "table.parquet", documents, lambda n: {"id": n, "note": _texts(len(n), 1000, n[0])})
    call(_build(folder, "--keep", "id"))
    yield "`annotate`", _annotate(folder)
    (folder / "table.parquet").unlink()
    yield "`report`", _report(folder)
    yield "`inspect --by`", [*TOKENMILL, "inspect", folder / "data", "--by", "note"]
    _write(folder / "raw/0.parquet", 10, lambda n: _short_documents(n + documents))
    yield "`build --update`", _build(folder, "--keep", "id", "--update")


def _joins(folder: Path, documents: int) -> Commands:
    _write(folder / "raw/a.parquet", documents, _short_documents)
    call(_build(folder, "--keep", "id"))
    _write(
        folder / "table.parquet",
        10,
        lambda n: {"id": n * (documents // 10), "note": _texts(len(n), 20_000, 0)},
    )
    yield "`annotate` of 10 values of 20 kB", _annotate(folder)
    _write(folder / "table.parquet", documents, lambda n: {"id": documents - 1 - n, "score": n / documents})
    yield "`annotate --on` with a row for each", _annotate(folder)


def _many_cells(folder: Path, documents: int) -> Commands:
    """Two columns make the cells, whose values could be combined in 10^8 ways."""
    _write(
        folder / "raw/a.parquet",
        documents,
        lambda n: _short_documents(n) | dict.fromkeys("ab", n % _MOST_CELLS),
    )
    call(_build(folder, "--keep", "a,b"))
    (folder / "mix.toml").write_text('seq_len = 1\n[[source]]\npath = "data"\nby = ["a", "b"]\n')
    yield f"`by` with up to {_MOST_CELLS:,} cells", [*TOKENMILL, "mix", folder / "mix.toml"]


def _one_document(folder: Path, size: int) -> Commands:
    """A record is held whole, so the build's memory is the mark to compare with."""
    (folder / "raw/a.txt").write_text(*_texts(1, size, 0))
    yield "`build`", _build(folder)
    yield "`dedup`", [*TOKENMILL, "dedup", folder / "data"]
    yield "`decontaminate`", _decontaminate(folder)


class _Case(NamedTuple):
    commands: Callable[[Path, int], Commands]
    size: int
    unit: str


_CASES = [
    _Case(_many_shards, 600, "shards"),
    _Case(_many_columns, 1000, "columns"),
    _Case(_long_column, 300_000, "documents with a text column of 1 kB"),
    _Case(_joins, 1_000_000, "documents"),
    _Case(_many_cells, 12_000, "documents"),
    _Case(_one_document, 20_000_000, "bytes in one document"),
]


def _measured(bench: Bench, case: _Case, size: int) -> dict[str, tuple[float, float]]:
    """The seconds of each command, and the peak MB of its largest process."""
    folder, figures = bench.scratch / "columns", {}
    (folder / "raw").mkdir(parents=True)
    for name, command in case.commands(folder, size):
        started = time.perf_counter()
        peak = bench.memory(command, clear=False)[0]
        figures[name] = time.perf_counter() - started, peak
    shutil.rmtree(folder)
    return figures


def _rows(bench: Bench, share: float) -> Iterator[list[str]]:
    for case in _CASES:
        size = max(round(case.size * share), 1)
        small, large = _measured(bench, case, size), _measured(bench, case, 10 * size)
        for name in small:
            seconds, peaks = zip(small[name], large[name])
            yield [
                name,
                f"{size:,} {case.unit}",
                *(f"{each:.1f}" for each in seconds),
                *(f"{each:.0f}" for each in peaks),
            ]


def costs(bench: Bench, share: float = 1) -> None:
    header = ("Work", "Size", "Seconds", "At ten times the size", "Peak MB", "At ten times the size")
    table("The cost of work on columns", header, _rows(bench, share))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        costs(Bench(Path(directory), Path(directory), rounds=1), float(sys.argv[1]) if sys.argv[1:] else 1)
