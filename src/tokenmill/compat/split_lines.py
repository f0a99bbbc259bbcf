"""`split-lines`: cutting files into shards of whole lines, as GNU `split -C` does. Nothing is tokenized.

Unlike GNU's, it never cuts an overlong line. Only the bytes around each cut are read.
"""

import glob
import io
import json
import logging
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from typing_extensions import Unpack

from tokenmill.core.paths import STAGED
from tokenmill.core.schema import File, digest, load
from tokenmill.errors import TokenmillError, UsageError, explain_os_errors
from tokenmill.keywords import SplitLinesKeywords
from tokenmill.options import WHERE_TO_RUN, RunOptions, only, parse, takes
from tokenmill.pipeline.base import Pipeline
from tokenmill.pipeline.executors import process
from tokenmill.pipeline.executors.base import executor_for
from tokenmill.pipeline.publishing import Publication
from tokenmill.pipeline.runner import run
from tokenmill.pipeline.stage import Advance, Item, ListedStage, Stage
from tokenmill.pipeline.states import check_room, names_in
from tokenmill.pipeline.workspace import Workspace
from tokenmill.storage import is_url, open_folder
from tokenmill.storage.disk import unique
from tokenmill.storage.folder import Folder
from tokenmill.values import PathLike, Paths, as_list, parse_size, text

log = logging.getLogger(__name__)


_WINDOW = 1 << 16


def suffix(number: int) -> str:
    """GNU's numbering, in which text order is number order: 00 to 89, 9000 to 9899, 990000..."""
    nines, width = "", 2
    while number >= 9 * 10 ** (width - 1):
        number, nines, width = number - 9 * 10 ** (width - 1), nines + "9", width + 1
    return f"{nines}{number:0{width}}"


def _shard_end(source: int, start: int, size: int, total: int) -> int:
    """After the last line that fits or, if none does, after the first."""
    if total - start < size:
        return total
    for stop in range(start + size, start, -_WINDOW):
        begin = max(stop - _WINDOW, start)
        if after := os.pread(source, stop - begin, begin).rfind(b"\n") + 1:
            return begin + after
    for begin in range(start + size, total, _WINDOW):
        if after := os.pread(source, _WINDOW, begin).find(b"\n") + 1:
            return begin + after
    return total


def _shard_ends(source: int, size: int, total: int) -> Iterator[int]:
    """`source` is an open file of `total` bytes."""
    end = 0
    while end < total:
        end = _shard_end(source, end, size, total)
        yield end


_COPY = 64 << 20  # The bytes in one call, and about the least in one item.


def _file_version(source: int) -> list[int]:
    status = os.fstat(source)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class _CutRecord(Struct, array_like=True):
    """What a file's shards were made from."""

    path: str
    version: tuple[int, int, int]
    size: int
    shards: int | None = None  # tokenmill 0.1.0 did not store their number.


class CutFile(Struct):
    """One input, and where its shards end."""

    path: str
    stem: str  # How its shards' paths begin, relative to the output folder.
    version: list[int]
    size: int
    ends: list[int]
    skipped: bool = False  # Whether its shards were already there.

    def shards(self) -> dict[str, tuple[int, int]]:
        """By path, each shard's range of the input."""
        ranges = pairwise([0, *self.ends])
        return {f"{self.stem}.shard_{suffix(number)}": each for number, each in enumerate(ranges)}

    def sizes(self) -> dict[str, int]:
        """By path, the size that each shard should have."""
        return {path: end - start for path, (start, end) in self.shards().items()}

    def overlong(self) -> list[str]:
        """The paths of the shards whose one line is longer than the size."""
        return [path for path, size in self.sizes().items() if size > self.size]

    @property
    def _record(self) -> str:
        directory, name = posixpath.split(self.stem)
        # The Byte Latent Transformer takes anything that matches *.jsonl.shard* for a shard, so this may not.
        return posixpath.join(directory, ".tokenmill", name.replace(".", "_._")[-200:], "record")

    @property
    def _complete(self) -> str:
        return f"{self.stem}.shard.COMPLETE"

    def markers(self) -> dict[str, str]:
        """The record of what was cut and into how many shards, and the file that the trainer waits for."""
        return {
            self._record: json.dumps([self.path, self.version, self.size, len(self.ends)]),
            self._complete: "",
        }

    def _recorded(self, output: Folder) -> _CutRecord | None:
        with suppress(TokenmillError):
            return load(output.find(self._record) or b"", _CutRecord, self._record)
        return None

    def names_taken(self, output: Folder) -> list[str]:
        """The paths that are in use among those that its shards and its marker could have."""
        directory, name = posixpath.split(self.stem)
        own = re.compile(re.escape(name) + r"\.shard(_\d+|\.COMPLETE)").fullmatch
        return [posixpath.join(directory, each) for each in filter(own, names_in(output, directory))]

    def _sizes_in(self, output: Folder) -> dict[str, int]:
        directory = posixpath.dirname(self.stem)
        return {posixpath.join(directory, name): size for name, size in output.sizes(directory).items()}

    def made_earlier(self, output: Folder) -> list[str]:
        """The marker and the shards that the record lists."""
        if (record := self._recorded(output)) is None:
            return []
        there, paths, left = self._sizes_in(output), [self._complete], record.version[0]
        for number in range(len(there) if record.shards is None else record.shards):
            # Where the record has no count, the shards are the first ones, as far as they add up to the input.
            if record.shards is None and left <= 0:
                break
            paths.append(f"{self.stem}.shard_{suffix(number)}")
            left -= there.get(paths[-1], record.size)
        return [path for path in paths if path in there]

    def is_done(self, output: Folder) -> bool:
        record = self._recorded(output)
        made_from = record and (record.path, list(record.version), record.size)
        if made_from != (self.path, self.version, self.size):
            return False
        there = self._sizes_in(output)
        found = {path: there.get(path) for path in self.names_taken(output)}
        return found == self.sizes() | {self._complete: 0}


class SplitPlan(Struct):
    files: list[CutFile]

    @property
    def to_split(self) -> list[CutFile]:
        return [file for file in self.files if not file.skipped]

    @property
    def id(self) -> str:
        return digest(self.to_split)


def copy_range(source: int, start: int, end: int, target: str) -> None:
    with io.FileIO(target, "w") as file:
        while start < end:
            count = min(end - start, _COPY)
            try:
                copied = os.copy_file_range(source, file.fileno(), count, start)
            except (AttributeError, OSError):
                # This is not Linux, or not one file system. A real fault fails this way too.
                copied = file.write(os.pread(source, min(count, 1 << 20), start))
            start = start + copied if copied else end  # The file shrank, which the caller finds out.


class CopyStage(ListedStage[list[File]]):
    name, title, receipt_type = "copy", "Splitting", list[File]

    def __init__(self, workspace: Workspace, plan: SplitPlan) -> None:
        super().__init__(workspace)
        self._plan = plan

    def items(self) -> list[Item]:
        items: list[Item] = []
        for file in self._plan.to_split:
            shards, count = list(file.shards().items()), max(_COPY // file.size, 1)
            for first in range(0, len(shards), count):
                own = dict(shards[first : first + count])
                size = sum(end - start for start, end in own.values())
                items.append(Item(len(items), file.path, size, (file.path, file.version, own)))
        return items

    def files(self, receipt: list[File]) -> list[File]:
        return receipt

    def work(self, item: Item, advance: Advance) -> list[File]:
        (path, version, shards), folder, staged = item.detail, self.workspace.folder, []
        with io.FileIO(path) as source:
            for name, (start, end) in shards.items():
                staged.append(File(f"{STAGED}/{unique()}", end - start, ""))
                try:
                    copy_range(source.fileno(), start, end, folder.draft(staged[-1].path))
                except OSError as error:
                    raise OSError(error.errno, error.strerror, folder.path(name)) from None
                advance(end - start, 0)
            if _file_version(source.fileno()) != version:
                raise TokenmillError(f"{path} changed while it was being split. Run the command again.")
        return staged


class SplitLines(Pipeline[dict[str, Any]]):
    name, plan_type = "split-lines", SplitPlan
    plan: SplitPlan

    def __init__(self, folder: Folder, plan: SplitPlan, options: RunOptions) -> None:
        super().__init__(folder, plan, options)
        self._copy = CopyStage(self.workspace, plan)

    @property
    def stages(self) -> list[Stage]:
        return [self._copy]

    def check_room(self) -> None:
        files = self.plan.to_split
        taken = [path for file in files for path in file.names_taken(self.output)]
        ours = {path for file in files for path in file.made_earlier(self.output)}
        check_room(self.output, taken, ours, [file.path for file in self.plan.files])

    def publication(self) -> Publication:
        files, staged = self.plan.to_split, [file for receipt in self._copy.results() for file in receipt]
        paths = [path for file in files for path in file.shards()]
        return Publication(
            {file.path: replace(file, path=path) for file, path in zip(staged, paths, strict=True)},
            [path for file in files for path in file.made_earlier(self.output)],
            markers={path: content for file in files for path, content in file.markers().items()},
        )

    def result(self) -> dict[str, Any] | None:
        if not all(file.is_done(self.output) for file in self.plan.to_split):
            return None
        files = [
            {
                "input": file.path,
                "shards": list(map(self.output.path, file.shards())),
                "overlong": len(file.overlong()),
                "skipped": file.skipped,
            }
            for file in self.plan.files
        ]
        return {"path": self.output.url, "files": files}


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
        version = _file_version(file.fileno())
        if version[0] // size > _MOST_SHARDS:
            raise UsageError(f"{path} would make over {_MOST_SHARDS:,} shards. Raise --size.")
        return CutFile(str(path), stem, version, size, list(_shard_ends(file.fileno(), size, version[0])))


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


@takes(only(RunOptions, *WHERE_TO_RUN))
def split_lines(
    inputs: Paths,
    output: PathLike,
    size: int | str = "2500m",
    workers: int | str | None = None,
    overwrite: bool = False,
    **options: Unpack[SplitLinesKeywords],
) -> dict[str, Any]:
    """Write `NAME.shard_00`, `NAME.shard_01`... and then `NAME.shard.COMPLETE` for each file.

    A folder stands for its `*.chunk.*.jsonl`, whose shards go to a folder of its name under `output`.
    A file that is done and unchanged is skipped. `options` say where the work runs, as for a build.
    """
    given = {**options, "workers": workers, "overwrite": overwrite}
    arguments = as_list(inputs, "input"), text(output, "-o"), size, given
    return process.call_for(parse(RunOptions, given), split_here, *arguments)
