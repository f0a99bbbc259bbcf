"""What `build` and `convert` share: their result is a dataset, whose making is recorded beside it."""

import logging
import posixpath
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from tokenmill.core.paths import BUILT, DOCUMENTS, MANIFEST
from tokenmill.core.schema import Accounts, Shard
from tokenmill.dataset.manifest import VERSION, Manifest, fingerprint, merge_versions, read_manifest
from tokenmill.dataset.reading import Dataset, open_own
from tokenmill.dataset.shard_files import shard_files
from tokenmill.engines.versions import version_of
from tokenmill.errors import TokenmillError
from tokenmill.formats import find_format
from tokenmill.mill.arrange.stages import WriteStage
from tokenmill.mill.plan.differences import refusal
from tokenmill.mill.plan.model import Built, Plan
from tokenmill.pipeline.base import Pipeline
from tokenmill.pipeline.publishing import Publication
from tokenmill.pipeline.states import Finding, State

log = logging.getLogger(__name__)


class DatasetPipeline(Pipeline[Dataset]):
    plan: Plan
    plan_type = Plan

    def result(self) -> Dataset | None:
        with suppress(TokenmillError):  # `obstacle` names the damage.
            built = self.output.read_json(BUILT, Built)
            if built and built.plan.id == self.plan.id and (manifest := read_manifest(self.output)):
                return open_own(self.output, manifest)
        return None

    def obstacle(self, unfinished: Pipeline[Any] | None) -> Finding | None:
        folder = self.output
        try:
            manifest = read_manifest(folder)
            built = folder.read_json(BUILT, Built) if manifest else None
        except TokenmillError as error:
            return Finding(State.UNREADABLE, str(error))
        if manifest and built and built.plan.id != self.plan.id:
            return Finding(State.OTHER_RESULT, refusal(f"{folder.url} was built", built.plan, self.plan))
        if manifest and built:
            try:
                open_own(folder, manifest)
            except TokenmillError as error:
                return Finding(State.DAMAGED_RESULT, str(error))
        elif not unfinished and (there := [MANIFEST] if manifest else shard_files(folder)):
            advice = "Give --overwrite, or another -o."
            return Finding(State.FOREIGN_FILES, f"{folder.path(there[0])} is from another build. {advice}")
        return None

    def manifest(
        self, shards: Sequence[Shard], accounts: Accounts, versions: list[dict[str, str]]
    ) -> Manifest:
        """The manifest of some staged shards, with the paths that they will have once published."""
        format, prefix = find_format(self.plan.contents.format), self.plan.arrangement.name
        counts: Counter[str] = Counter()
        digits = max(5, len(str(len(shards) - 1)))  # The names must always sort into data order.
        named = []
        for shard in shards:
            stem = f"{prefix + '_' if prefix else ''}{shard.split}_{counts[shard.split]:0{digits}}"
            counts[shard.split] += 1
            directory = format.validation_folder if shard.split == "val" else ""
            visible = {
                role: posixpath.join(directory, stem + suffix) for role, suffix in format.suffixes.items()
            }
            named.append(renamed(shard, stem, visible))
        for warning in format.warnings(named):
            log.warning("%s", warning)
        plan, software = self.plan, merge_versions([{"tokenmill": version_of("tokenmill")}, *versions])
        return Manifest(VERSION, plan.contents, fingerprint(named), plan.settings, accounts, named, software)

    def dataset_publication(
        self, manifest: Manifest, shards: Iterable[tuple[Shard, Shard]], extras: Mapping[str, Iterable[bytes]]
    ) -> Publication:
        """`shards` has each shard as it lies now and as it is to lie. `extras` are other files' contents."""
        moves = {file.path: final.files[role] for now, final in shards for role, file in now.files.items()}
        for name, chunks in extras.items():
            file = self.workspace.new_file().write_all(chunks)
            moves[file.path] = replace(file, path=name)
        hidden = [f"{DOCUMENTS}/{name}" for name in self.output.sizes(DOCUMENTS)]
        return Publication(moves, [*shard_files(self.output), *hidden], manifest)


def renamed(shard: Shard, stem: str, visible: Mapping[str, str]) -> Shard:
    """The shard with its published paths. A file whose role is not in `visible` is hidden from trainers."""
    files = {
        role: replace(file, path=visible.get(role, f"{DOCUMENTS}/{stem}.{role}"))
        for role, file in shard.files.items()
    }
    return replace(shard, files=files)


def arranged(write: WriteStage, before: Accounts) -> tuple[list[Shard], Accounts]:
    """The arranged shards, and the accounts once what the select stage dropped is entered."""
    dropped = write.select.selected.dropped
    kept = replace(before, written=before.written - sum(dropped.values()))
    shards = [shard for shards in write.results() for shard in shards]
    return shards, Accounts.total([kept, Accounts(dropped=dropped)])
