"""`tokenmill.split_lines`: which files are meant, and the plan for cutting them."""

import glob
import io
import logging
import os
from pathlib import Path
from typing import Any

from tokenmill.config.options import WHERE_TO_RUN, RunOptions, parse
from tokenmill.config.units import parse_size
from tokenmill.config.values import PathLike, Paths, as_list, text
from tokenmill.errors import TokenmillError, UsageError, choices, explain_os_errors
from tokenmill.executors import fresh
from tokenmill.executors.choice import executor_for
from tokenmill.lines.cuts import shard_ends
from tokenmill.lines.pipeline import CutFile, SplitLines, SplitPlan, file_version
from tokenmill.pipeline.run import run
from tokenmill.storage import is_url, open_folder

log = logging.getLogger(__name__)

_CHUNKS = "*.chunk.*.jsonl"
_COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".parquet", ".arrow")
_MOST_SHARDS = 1_000_000


def _find_files(source: str, output: Path) -> list[tuple[Path, Path]]:
    """Each file, with the folder for its shards."""
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if path.is_file():
        if path.name.lower().endswith(_COMPRESSED):
            raise TokenmillError(
                f"{path} is compressed or columnar, so it has no lines to cut. Unpack it first."
            )
        return [(path, output)]
    if not path.is_dir():
        if matches := sorted(set(glob.glob(source)) - {source}):
            return [each for match in matches for each in _find_files(match, output)]
        raise TokenmillError(f"{source} does not exist here. Give a local file, or a folder of {_CHUNKS}.")
    for folders in ([path], sorted(filter(Path.is_dir, path.iterdir()))):  # One dataset, or a folder of them.
        files = [file for folder in folders for file in sorted(folder.iterdir())]
        found = [file for file in files if file.match(_CHUNKS) and not file.name.startswith(".")]
        if found:
            if bare := sorted({*folders} - {file.parent for file in found} - {output}):
                log.warning("%d folder(s) have no %s, such as %s.", len(bare), _CHUNKS, bare[0])
            return [(file, output / file.parent.name) for file in found]
    raise TokenmillError(f"{source} has no {_CHUNKS} files. Check the folder, or name the files themselves.")


def _cut_file(path: Path, stem: str, size: int) -> CutFile:
    with io.FileIO(path) as file:
        version = file_version(file.fileno())
        if version[0] // size > _MOST_SHARDS:
            raise UsageError(f"{path} would make over {_MOST_SHARDS:,} shards. Raise --size.")
        return CutFile(str(path), stem, version, size, list(shard_ends(file.fileno(), size, version[0])))


def split_here(inputs: list[str], output: str, size: int | str, given: dict[str, Any]) -> dict[str, Any]:
    """Carry out the request in this process, which forks the workers."""
    if is_url(output):
        raise UsageError(f"split-lines writes to a local folder, not to {output}.")
    # Changed inputs are always followed, because a shard is only a copy.
    folder, options = open_folder(output), parse(RunOptions, given | {"update": True})
    limit, executor = parse_size(size, "--size"), executor_for(options)
    with explain_os_errors():
        owners: dict[str, Path] = {}
        for path, into in (each for source in inputs for each in _find_files(source, Path(folder.url))):
            stem = os.path.relpath(into / path.name, folder.url)
            if owners.setdefault(stem, path) != path:
                raise UsageError(
                    f"{owners[stem]} and {path} would get the same shards. Give each its own -o."
                )
        files = [_cut_file(path, stem, limit) for stem, path in owners.items()]
        for file in files:
            file.skipped = not options.overwrite and file.is_done(folder)
        result = run(SplitLines(folder, SplitPlan(files), options), executor)
    for file in files:
        if not file.skipped and (overlong := file.overlong()):
            message = "%s has %d line(s) longer than --size. Each is whole in a shard of its own, as in %s."
            log.warning(message, file.path, len(overlong), os.path.basename(overlong[0]))
    return result


def split_lines(
    inputs: Paths,
    output: PathLike,
    size: int | str = "2500m",
    workers: int | str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Write `NAME.shard_00`, `NAME.shard_01`... and then `NAME.shard.COMPLETE` for each file.

    A folder stands for its `*.chunk.*.jsonl`, whose shards go to a folder of its name under `output`.
    A file that is done and unchanged is skipped. `options` say where the work runs, as for a build.
    """
    if unknown := options.keys() - WHERE_TO_RUN:
        raise UsageError(f"There is no option {min(unknown)!r}. {choices(min(unknown), WHERE_TO_RUN)}")
    given = options | {"workers": workers, "overwrite": overwrite}
    arguments = as_list(inputs, "input"), text(output, "-o"), size, given
    return fresh.call_for(parse(RunOptions, given), split_here, *arguments)
