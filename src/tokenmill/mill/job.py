"""A plan being carried out in a folder: stages, each run to its end, and then publishing."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from tokenmill.dataset.manifest import VERSION, WORK, Manifest, fingerprint
from tokenmill.dataset.reading import Dataset, open_own
from tokenmill.executors import local
from tokenmill.executors.base import Item, Stage
from tokenmill.mill.arrange.fates import Source
from tokenmill.mill.arrange.stages import Arranger
from tokenmill.mill.plan import Plan
from tokenmill.mill.publish import name_shards, publish
from tokenmill.mill.rerun import already_built, begin
from tokenmill.mill.workspace import Workspace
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

    def carry_out(self) -> Dataset:
        folder, plan = self.folder, self.plan
        # With nothing to do there is no need for the lease, so a read-only dataset serves too.
        dataset = None if self.run.overwrite or folder.sizes(WORK) else already_built(folder, plan)
        if dataset is None:
            self.check()
            with Lease(folder) as lease:
                dataset = begin(folder, plan, self.run, lease.waited) or self._complete(lease)
        dataset.report = self.report
        return dataset

    def announce(self, sizes: dict[str, int]) -> None:
        if not self.run.quiet:
            scratch, disk = show_size(sizes["scratch"]), show_size(sizes["disk"])
            log.info("This needs up to about %s of scratch disk, besides %s for the dataset.", scratch, disk)

    def _complete(self, lease: Lease) -> Dataset:
        for stage in self.stages:
            while items := stage.pending():
                self.execute(stage, items)
        lease.check()
        return self.publish()

    def execute(self, stage: Stage, items: Sequence[Item]) -> None:
        done, tokens = stage.progress()
        quiet = self.run.quiet or stage.name not in _TITLES
        total = done + sum(item.size for item in items)
        with Progress(_TITLES.get(stage.name, ""), total, done, tokens, quiet) as progress:
            local.run(stage, items, self.run.workers, progress.advance)

    def manifest(self, staged: Sequence[Shard], accounts: Accounts) -> Manifest:
        plan = self.plan
        shards = name_shards(staged, plan.contents, plan.arrangement.name)
        return Manifest(VERSION, plan.contents, fingerprint(shards), plan.settings, accounts, shards)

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
