"""A build: tokenize the pieces, arrange them if an option asks for that, and publish."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from tokenmill import engines
from tokenmill.dataset.manifest import INPUTS, REJECTED, TOKENIZER
from tokenmill.dataset.reading import Dataset
from tokenmill.dataset.shard import OwnShard
from tokenmill.errors import TokenmillError
from tokenmill.executors.base import Stage
from tokenmill.executors.pool import Pool
from tokenmill.inputs import reader_of
from tokenmill.inputs.discover import kind_of
from tokenmill.mill.arrange.fates import Fates, Source
from tokenmill.mill.batch import RecordKind
from tokenmill.mill.encode import EncodeStage, Finished
from tokenmill.mill.job import Job
from tokenmill.mill.plan import Plan
from tokenmill.mill.preview import Estimate, check_where, estimate
from tokenmill.mill.publish import keep_as
from tokenmill.mill.text import TextKind
from tokenmill.mill.workspace import BUILT, Built
from tokenmill.options import Run
from tokenmill.schema import Accounts, Shard, dump
from tokenmill.storage.folder import Folder
from tokenmill.storage.lease import Lease
from tokenmill.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_ADVICE = {"nothing_to_learn": " A chat needs a turn of the assistant: see --map, or give --train-on all."}


def _records_before(finished: Finished) -> Iterator[int]:
    """For each part, the lines or rows of its file that come before its piece."""
    seen: Counter[int] = Counter()
    for piece, receipt in finished:
        yield seen[piece.spans[0].input]
        if receipt.last and len(piece.spans) == 1:
            seen[piece.spans[0].input] += receipt.end.records


def placed_shards(finished: Finished) -> list[Shard]:
    """The staged shards, each knowing where in the inputs its origins count from."""
    return [
        replace(shard, first_input=piece.spans[0].input, records_before=before)
        for (piece, receipt), before in zip(finished, _records_before(finished))
        for shard in receipt.shards
    ]


class BuildJob(Job):
    def __init__(self, folder: Folder, plan: Plan, tokenizer: Tokenizer, run: Run) -> None:
        super().__init__(folder, plan, run)
        self.tokenizer = tokenizer
        self.report["pieces"] = {"total": len(plan.pieces), "reused": len(plan.pieces)}

    @cached_property
    def encoder(self) -> engines.Encoder:
        # A template's markers are always tokens. Those in a message are dealt with before it is rendered.
        special_text = self.plan.recipe.special_text if self.plan.contents.kind == "text" else "token"
        return engines.choose(self.tokenizer, special_text, self.run.engine)

    @cached_property
    def kind(self) -> RecordKind:
        if self.plan.contents.kind == "text":
            return TextKind(self.plan, lambda: self.encoder)
        from tokenmill.mill.chats import ChatKind

        return ChatKind(self.plan, self.tokenizer, lambda: self.encoder)

    @cached_property
    def encode(self) -> EncodeStage:
        return EncodeStage(self.workspace, self.plan, self.kind, self.run, self._shortfall)

    @property
    def stages(self) -> list[Stage]:
        return [self.encode, *(self.arranger.stages if self.plan.arrangement.regroups else [])]

    def check(self) -> None:
        self.kind.check()
        if self.plan.recipe.where:
            check_where(self.plan, self.encode)
        if self.plan.arrangement.regroups and not self.run.quiet:
            self.announce(self.sample(quick=True).sizes)

    def sample(self, quick: bool = False) -> Estimate:
        """In a worker: a long text can start an engine's threads, and later forks would wait on them for ever."""
        self.load_engine()
        with Pool(1, lambda *_: estimate(self.plan, self.encode, quick)) as pool:
            found: Estimate = pool.result(pool.submit("a sample of the input", None))
        return found

    def complete(self, lease: Lease) -> Dataset:
        self.report["pieces"]["reused"] = self.encode.count_finished()
        self.load_engine()
        return super().complete(lease)

    def load_engine(self) -> None:
        """This loads the reader and the engine before any worker is forked, or each would do so."""
        reader_of(kind_of(self.plan.inputs[0].url, self.plan.recipe.input_format))
        self.report |= {"engine": self.encoder.engine, "engine_note": self.encoder.note}

    def versions(self) -> dict[str, str]:
        templates = self.plan.contents.kind != "text"
        return super().versions() | engines.versions_used(self.tokenizer, self.encoder.engine, templates)

    def _sources_of(self, finished: Finished) -> list[Source]:
        shards = [
            OwnShard(self.folder, shard, self.plan.staged_contents) for shard in placed_shards(finished)
        ]
        return [Source(shard, shard.files.get("keys")) for shard in shards]

    def sources(self) -> Sequence[Source]:
        self.accounts(self.encode.prefix())
        return self._sources_of(self.encode.prefix())

    def _shortfall(self, prefix: Finished) -> int | None:
        """Roughly how many more tokens must be read to meet the budget; 0 exactly when it is met."""
        arrangement = self.plan.arrangement
        if not arrangement.max_tokens:
            return None
        read = sum(receipt.tokens for _, receipt in prefix)
        if read <= arrangement.max_tokens:
            return arrangement.max_tokens - read + 1
        missing = Fates(self._sources_of(prefix), arrangement, self.workspace.scratch).shortfall
        # Where much is dropped, much more must be read for each token that is missing.
        return missing * read // max(arrangement.max_tokens - missing, read // 8, 1) + bool(missing)

    def accounts(self, finished: Finished) -> Accounts:
        accounts = Accounts.total(receipt.accounts for _, receipt in finished)
        if not self.plan.arrangement.max_tokens:  # under a budget, not until it is known what counts as read
            self.encode.check_bad(finished)
        if not accounts.written:
            why = ", ".join(f"{count:,} {reason}" for reason, count in accounts.dropped.items())
            found = f"Every record was dropped ({why})" if why else "There is no record in the input"
            rejected = (self.encode.place(piece, record) for piece, r in finished for record in r.rejected)
            advice = _ADVICE.get(max(accounts.dropped, key=accounts.dropped.__getitem__, default=""), "")
            raise TokenmillError(
                f"{found}, so there is no document. "
                f"Check {next(rejected, self.plan.inputs[0].url)} and the options.{advice}"
            )
        return accounts

    def _needed(self) -> Finished:
        """The parts that count as read: under a budget, those up to the one that meets it."""
        prefix = self.encode.prefix()
        if not self.plan.arrangement.max_tokens or not self.arranger.selected.dropped["max_tokens"]:
            return prefix
        sources = self.arranger.selected.sources
        return prefix[
            : next(n for n, (_, r) in enumerate(prefix) if (sources := sources - len(r.shards)) <= 0) + 1
        ]

    def rejected(self, finished: Finished) -> Iterator[bytes]:
        for (piece, receipt), before in zip(finished, _records_before(finished)):
            lines = []
            for record in receipt.rejected:
                file = self.plan.inputs[piece.spans[record.input].input].url
                line = {"file": file, "record": before + record.record, "reason": record.reason}
                lines.append(
                    line | ({"problem": record.problem, "raw": record.raw} if record.problem else {})
                )
            yield b"".join(dump(line) + b"\n" for line in lines)

    def publish(self) -> Dataset:
        finished = self._needed()
        self.encode.check_bad(finished)
        accounts, pieces = self.accounts(finished), placed_shards(finished)
        if self.plan.arrangement.regroups:
            staged, accounts = self.arranged([accounts])
            manifest = self.manifest(staged, accounts)
            remembered = finished if self.run.keep_pieces else []
            kept = keep_as("piece", pieces) if remembered else []
            moves = [*zip(staged, manifest.shards), *zip(pieces, kept)]
        else:
            manifest = self.manifest(pieces, accounts)
            remembered, kept, moves = finished, manifest.shards, list(zip(pieces, manifest.shards))
        for reason, count in accounts.repaired.items():
            if reason.endswith("_not_rendered"):
                what = reason.removesuffix("_not_rendered").replace("_", " ")
                log.warning(
                    "The template leaves out the %s of %d chat(s). Another --template may not.", what, count
                )
        named = iter(kept)
        receipts = [
            replace(receipt, shards=[next(named) for _ in receipt.shards]) for _, receipt in remembered
        ]
        extras = {
            INPUTS: [dump(self.plan.inputs)],
            TOKENIZER: [self.tokenizer.dump()],
            REJECTED: self.rejected(finished),
            BUILT: [dump(Built(self.plan, receipts))],
        }
        return self.put_in_place(manifest, moves, extras)
