"""A plan being carried out in a folder: stages, each run to its end, and then publishing."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from tokenmill.dataset.manifest import VERSION, WORK, Manifest, fingerprint
from tokenmill.dataset.reading import Dataset, open_own
from tokenmill.engines.versions import version_of
from tokenmill.errors import TokenmillError
from tokenmill.executors import local
from tokenmill.executors.base import Advance, Item, Stage
from tokenmill.mill.arrange.fates import Source
from tokenmill.mill.arrange.stages import Arranger
from tokenmill.mill.plan import Plan
from tokenmill.mill.publish import name_shards, publish
from tokenmill.mill.rerun import already_built, begin
from tokenmill.mill.workspace import PENDING, Pending, Workspace, read_json
from tokenmill.options import Run
from tokenmill.progress import Progress
from tokenmill.schema import Accounts, Shard
from tokenmill.storage.folder import Folder
from tokenmill.storage.lease import Lease
from tokenmill.units import show_size

log = logging.getLogger(__name__)

_TITLES = {"encode": "Tokenizing", "hash": "Hashing", "scatter": "Shuffling", "write": "Writing"}


class Job(ABC):
    def __init__(self, folder: Folder, plan: Plan, run: Run) -> None:
        self.folder, self.plan, self.run = folder, plan, run
        self.workspace = Workspace(folder)
        self.report: dict[str, Any] = {}

    @property
    @abstractmethod
    def stages(self) -> list[Stage]: ...

    @abstractmethod
    def sources(self) -> Sequence[Source]:
        """The documents to arrange, once the stages before have made them ready."""

    @abstractmethod
    def check(self) -> None:
        """Refuse what can be refused before any work, and say what the work will need."""

    @abstractmethod
    def publish(self) -> Dataset: ...

    @cached_property
    def arranger(self) -> Arranger:
        return Arranger(self.workspace, self.plan, self.sources)

    def stage(self, name: str) -> Stage:
        return next(stage for stage in self.stages if stage.name == name)

    def settled(self) -> Dataset | None:
        """The dataset, if there is nothing to do. That needs no lease, so a read-only dataset serves too."""
        pending = None
        with suppress(TokenmillError):  # `begin` deals with a damaged one
            pending = read_json(self.folder, PENDING, Pending)
        if (
            not self.run.overwrite
            and not self.folder.sizes(WORK)
            and (dataset := already_built(self.folder, self.plan))
        ):
            return dataset
        if not pending or pending.plan.id != self.plan.id:
            self.check()
        return None

    def start(self) -> None:  # noqa: B027
        """Set going whatever can go on without this process."""

    def finish(self) -> Dataset | dict[str, Any]:
        """The dataset; or the build's status, where the caller asked not to wait for it."""
        if (dataset := self.settled()) is None:
            with Lease(self.folder) as lease:
                dataset = begin(self.folder, self.plan, self.run, lease.waited) or self.complete(lease)
        dataset.report = self.report
        return dataset

    def announce(self, sizes: dict[str, int]) -> None:
        if not self.run.quiet:
            scratch, disk = show_size(sizes["scratch"]), show_size(sizes["disk"])
            log.info("This needs up to about %s of scratch disk, besides %s for the dataset.", scratch, disk)

    def run_stages(self) -> None:
        for stage in self.stages:
            while items := stage.pending():
                self.execute(stage, items)

    def complete(self, lease: Lease) -> Dataset:
        self.run_stages()
        lease.check()
        return self.publish()

    def execute(self, stage: Stage, items: Sequence[Item]) -> None:
        done, tokens = stage.progress()
        quiet = self.run.quiet or stage.name not in _TITLES
        total = done + sum(item.size for item in items)
        with Progress(_TITLES.get(stage.name, ""), total, done, tokens, quiet) as progress:
            self.map(stage, items, progress.advance)

    def map(self, stage: Stage, items: Sequence[Item], advance: Advance) -> None:
        local.run(stage, items, self.run.workers, advance)

    def versions(self) -> dict[str, str]:
        return {"tokenmill": version_of("tokenmill")}

    def manifest(self, staged: Sequence[Shard], accounts: Accounts) -> Manifest:
        plan = self.plan
        shards = name_shards(staged, plan.contents, plan.arrangement.name)
        return Manifest(
            VERSION, plan.contents, fingerprint(shards), plan.settings, accounts, shards, self.versions()
        )

    def arranged(self, accounts: Iterable[Accounts]) -> tuple[list[Shard], Accounts]:
        """The arranged shards, and the accounts once what arranging dropped is entered."""
        dropped, before = self.arranger.selected.dropped, Accounts.total(accounts)
        kept = Accounts(before.read, before.written - sum(dropped.values()), before.dropped, before.repaired)
        return self.arranger.shards(), Accounts.total([kept, Accounts(dropped=dropped)])

    def put_in_place(
        self, manifest: Manifest, moves: Iterable[tuple[Shard, Shard]], extras: dict[str, Iterable[bytes]]
    ) -> Dataset:
        publish(self.folder, manifest, moves, extras)
        self.folder.remove(WORK)
        return open_own(self.folder, manifest)
