"""The split-lines pipeline: the kernel copies each shard, and a marker for each file is published last."""

import io
import json
import os
import posixpath
import re
from itertools import pairwise
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tokenmill.config.options import RunOptions
from tokenmill.core.paths import STAGED
from tokenmill.core.schema import File, digest
from tokenmill.errors import TokenmillError
from tokenmill.executors.stage import Advance, Item, Stage
from tokenmill.lines.cuts import suffix
from tokenmill.pipeline.base import Pipeline
from tokenmill.pipeline.publishing import Publication
from tokenmill.pipeline.stage import ListedStage
from tokenmill.pipeline.workspace import Workspace
from tokenmill.storage.folder import Folder, unique

_COPY = 64 << 20  # The bytes in one call, and about the least in one item.


def file_version(source: int) -> list[int]:
    status = os.fstat(source)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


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

    def markers(self) -> dict[str, str]:
        """The record of what the shards were made from, and the file that the trainer waits for."""
        directory, name = posixpath.split(self.stem)
        # The Byte Latent Transformer takes anything that matches *.jsonl.shard* for a shard, so this may not.
        record = posixpath.join(directory, ".tokenmill", name.replace(".", "_._")[-200:], "record")
        return {record: json.dumps([self.path, self.version, self.size]), f"{self.stem}.shard.COMPLETE": ""}

    def shards_in(self, output: Folder) -> dict[str, int]:
        """By path, the sizes of the files that are there under its shards' names."""
        directory, name = posixpath.split(self.stem)
        own = re.compile(re.escape(name) + r"\.shard_\d+").fullmatch
        there = output.sizes(directory)
        return {posixpath.join(directory, each): size for each, size in there.items() if own(each)}

    def is_done(self, output: Folder) -> bool:
        marked = all(output.find(path) == content.encode() for path, content in self.markers().items())
        return marked and self.shards_in(output) == self.sizes()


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
            if file_version(source.fileno()) != version:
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

    def publication(self) -> Publication:
        files, staged = self.plan.to_split, [file for receipt in self._copy.results() for file in receipt]
        paths = [path for file in files for path in file.shards()]
        return Publication(
            {file.path: replace(file, path=path) for file, path in zip(staged, paths, strict=True)},
            [path for file in files for path in file.shards_in(self.output)],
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
