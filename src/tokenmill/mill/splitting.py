"""`tokenmill.split_lines`: cut line-oriented files into shards of whole lines.

The cuts are those of GNU `split -C SIZE -d`, except that an overlong line is never cut. Only the bytes
around each cut are read here; the kernel copies the rest. This module keeps clear of NumPy and its kin,
because importing them would take as long as the job.
"""

import fcntl
import fnmatch
import io
import json
import logging
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any

from tokenmill.errors import TokenmillError, UsageError, explain_os_errors
from tokenmill.units import parse_count, parse_size
from tokenmill.values import Sources, as_list, text

log = logging.getLogger(__name__)

_CHUNKS = "*.chunk.*.jsonl"
_COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".parquet", ".arrow")
_WINDOW = 1 << 16
_COPY = 64 << 20
_MOST_SHARDS = 1_000_000


def suffix(number: int) -> str:
    """GNU's numbering, in which text order is number order: 00 to 89, 9000 to 9899, 990000..."""
    nines, width = "", 2
    while number >= 9 * 10 ** (width - 1):
        number, nines, width = number - 9 * 10 ** (width - 1), nines + "9", width + 1
    return f"{nines}{number:0{width}}"


def _ends(source: int, total: int, size: int) -> Iterator[int]:
    start = 0
    while start < total:
        end = total if total - start < size else 0
        for stop in range(start + size, start, -_WINDOW) if not end else ():
            begin = max(stop - _WINDOW, start)
            if after := os.pread(source, stop - begin, begin).rfind(b"\n") + 1:
                end = begin + after
                break
        for begin in range(start + size, total, _WINDOW) if not end else ():
            if after := os.pread(source, _WINDOW, begin).find(b"\n") + 1:
                end = begin + after
                break
        yield (start := end or total)


def _copy(source: int, start: int, end: int, target: Path, stop: Event) -> None:
    with io.FileIO(target, "w") as file:
        while start < end and not stop.is_set():
            count = min(end - start, _COPY)
            try:
                copied = os.copy_file_range(source, file.fileno(), count, start)
            except (AttributeError, OSError):  # not Linux, or two file systems; a real fault recurs below
                copied = file.write(os.pread(source, min(count, 1 << 20), start))
            start = start + copied if copied else end  # the file shrank, which the caller finds out


def _version(source: int) -> list[int]:
    status = os.fstat(source)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _split(path: Path, folder: Path, size: int, overwrite: bool, stop: Event) -> dict[str, Any]:
    # BLT takes anything that matches *.jsonl.shard* for a shard, so no name in here may.
    private = folder / ".tokenmill" / path.name.replace(".", "_._")[-200:]
    private.mkdir(parents=True, exist_ok=True)
    marker, record, draft = folder / f"{path.name}.shard.COMPLETE", private / "record", private / "draft"
    with io.FileIO(path) as file, io.FileIO(private / "lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        source = file.fileno()
        version = _version(source)
        if version[0] // size > _MOST_SHARDS:
            raise UsageError(f"{path} would make over {_MOST_SHARDS:,} shards. Raise --size.")
        ends = list(_ends(source, version[0], size))
        shards = {f"{path.name}.shard_{suffix(n)}": pair for n, pair in enumerate(zip([0, *ends], ends))}
        overlong = [name for name, (start, end) in shards.items() if end - start > size]
        result = {
            "input": str(path),
            "shards": [str(folder / name) for name in shards],
            "overlong": len(overlong),
        }
        own = re.compile(re.escape(path.name) + r"\.shard_\d+")
        there = {
            entry.name: entry.stat().st_size for entry in os.scandir(folder) if own.fullmatch(entry.name)
        }
        made_from = json.dumps([str(path), version, size]).encode()
        whole = there == {name: end - start for name, (start, end) in shards.items()}
        if (
            whole
            and not overwrite
            and marker.exists()
            and record.exists()
            and record.read_bytes() == made_from
        ):
            return result | {"skipped": True}
        for stale in (marker, record, *(folder / name for name in there)):
            stale.unlink(missing_ok=True)
        try:
            for name, (start, end) in shards.items():
                _copy(source, start, end, draft, stop)
                if stop.is_set():
                    return result
                if _version(source) != version:
                    raise TokenmillError(f"{path} changed while it was being split. Run the command again.")
                os.replace(draft, folder / name)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            raise OSError(error.errno, error.strerror, str(folder / name)) from None
        record.write_bytes(made_from)
        marker.write_bytes(b"")
    if overlong:
        log.warning(
            "%s has %d line(s) longer than --size. Each is whole, in a shard of its own, such as %s.",
            *(path, len(overlong), overlong[0]),
        )
    return result | {"skipped": False}


def _jobs(source: str, output: Path) -> list[tuple[Path, Path]]:
    """Each file, with the folder for its shards."""
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if path.is_file():
        if path.name.lower().endswith(_COMPRESSED):
            raise TokenmillError(
                f"{path} is compressed or columnar, so it has no lines to cut. Unpack it first."
            )
        return [(path, output)]
    if not path.is_dir():
        import glob

        if matches := sorted(set(glob.glob(source)) - {source}):
            return [job for match in matches for job in _jobs(match, output)]
        raise TokenmillError(f"{source} does not exist here. Give a local file, or a folder of {_CHUNKS}.")
    for folders in ([path], sorted(filter(Path.is_dir, path.iterdir()))):  # one dataset, or a folder of them
        names = (
            (folder, name) for folder in folders for name in sorted(os.listdir(folder)) if name[0] != "."
        )
        if jobs := [
            (folder / name, output / folder.name) for folder, name in names if fnmatch.fnmatch(name, _CHUNKS)
        ]:
            if bare := sorted({*folders} - {file.parent for file, _ in jobs} - {output}):
                log.warning("%d folder(s) have no %s, such as %s.", len(bare), _CHUNKS, bare[0])
            return jobs
    raise TokenmillError(f"{source} has no {_CHUNKS} files. Check the folder, or name the files themselves.")


def split_lines(
    inputs: Sources,
    output: str | os.PathLike[str],
    size: int | str = "2500m",
    workers: int | str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write `NAME.shard_00`, `NAME.shard_01`... and then `NAME.shard.COMPLETE` for each file.

    A folder stands for its `*.chunk.*.jsonl`, whose shards go to a folder of its name under `output`.
    A file that is done and unchanged is skipped.
    """
    limit, threads = parse_size(size, "--size"), parse_count(8 if workers is None else workers, "--workers")
    if "://" in (target := text(output, "-o")):
        raise UsageError(f"split-lines writes to a local folder, not to {target}.")
    folder, stop = Path(os.path.abspath(os.path.expanduser(target))), Event()
    with explain_os_errors():
        owners: dict[Path, Path] = {}
        for path, into in (job for source in as_list(inputs, "input") for job in _jobs(source, folder)):
            if owners.setdefault(into / path.name, path) != path:
                raise UsageError(
                    f"{owners[into / path.name]} and {path} would get the same shards. Give each its own -o."
                )
        with ThreadPoolExecutor(threads) as pool:
            try:
                running = [
                    pool.submit(_split, path, at.parent, limit, overwrite, stop)
                    for at, path in owners.items()
                ]
                return {"path": str(folder), "files": [future.result() for future in running]}
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)
