"""A plan being carried out in a folder."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from msgspec.structs import replace

from tokenmill import engines
from tokenmill.dataset.manifest import INPUTS, REJECTED, TOKENIZER, VERSION, WORK, Manifest, fingerprint
from tokenmill.dataset.reading import Dataset, open_own
from tokenmill.errors import TokenmillError
from tokenmill.executors import local
from tokenmill.mill.encode import EncodeStage, is_finished
from tokenmill.mill.plan import Plan
from tokenmill.mill.publish import name_shards, publish
from tokenmill.mill.text import TextKind
from tokenmill.mill.workspace import BUILT, Built, Workspace
from tokenmill.options import Run
from tokenmill.progress import Progress
from tokenmill.schema import Accounts, Piece, Receipt, dump
from tokenmill.storage.folder import Folder
from tokenmill.storage.lease import Lease
from tokenmill.tokenizer import Tokenizer

Finished = list[tuple[Piece, Receipt]]


def records_before(finished: Finished) -> Iterator[int]:
    """For each part, the lines or rows of its file that come before its piece."""
    seen: Counter[int] = Counter()
    for piece, receipt in finished:
        yield seen[piece.spans[0].input]
        if receipt.last and len(piece.spans) == 1:
            seen[piece.spans[0].input] += receipt.end.records


class Job:
    def __init__(self, folder: Folder, plan: Plan, tokenizer: Tokenizer, run: Run) -> None:
        self.folder, self.plan, self.tokenizer, self.run = folder, plan, tokenizer, run
        self.workspace = Workspace(folder)

    @cached_property
    def encoder(self) -> engines.Encoder:
        return engines.choose(self.tokenizer, self.plan.recipe.special_text, self.run.engine)

    @cached_property
    def encode(self) -> EncodeStage:
        return EncodeStage(self.workspace, self.plan, TextKind(self.plan, self.encoder), self.run.max_bad)

    def complete(self, lease: Lease) -> Dataset:
        stage = self.encode
        stage.refresh()
        reused = sum(map(is_finished, stage.parts.values()))
        if items := stage.pending():
            total = sum(piece.size for piece in self.plan.pieces)
            done, tokens = total - sum(i.size for i in items), sum(r.tokens for _, r in stage.finished())
            with Progress("Tokenizing", total, done, tokens, self.run.quiet) as progress:
                local.run(stage, items, self.run.workers, progress.advance)
        stage.check_bad(stage.finished())
        lease.check()
        dataset = self._publish(stage.finished())
        dataset.report = {
            "pieces": {"total": len(self.plan.pieces), "reused": reused},
            "engine": self.encoder.engine,
            "engine_note": self.encoder.note,
        }
        return dataset

    def _rejected(self, finished: Finished) -> Iterator[bytes]:
        for (piece, receipt), before in zip(finished, records_before(finished)):
            lines = []
            for record in receipt.rejected:
                file = self.plan.inputs[piece.spans[record.input].input].url
                line = {"file": file, "record": before + record.record, "reason": record.reason}
                lines.append(
                    line | ({"problem": record.problem, "raw": record.raw} if record.problem else {})
                )
            yield b"".join(dump(line) + b"\n" for line in lines)

    def _publish(self, finished: Finished) -> Dataset:
        plan, accounts = self.plan, Accounts.total(receipt.accounts for _, receipt in finished)
        if not accounts.written:
            why = ", ".join(f"{count:,} {reason}" for reason, count in accounts.dropped.items())
            found = f"Every record was dropped ({why})" if why else "There is no record in the input"
            raise TokenmillError(
                f"{found}, so there is no document. Check {plan.inputs[0].url} and the options."
            )
        staged = [
            replace(shard, first_input=piece.spans[0].input, records_before=before)
            for (piece, receipt), before in zip(finished, records_before(finished))
            for shard in receipt.shards
        ]
        shards = name_shards(staged, plan.contents, None)
        manifest = Manifest(VERSION, plan.contents, fingerprint(shards), plan.settings, accounts, shards)
        named = iter(shards)
        receipts = [replace(r, shards=[next(named) for _ in r.shards]) for _, r in finished]
        extras = {
            INPUTS: [dump(plan.inputs)],
            TOKENIZER: [self.tokenizer.dump()],
            REJECTED: self._rejected(finished),
            BUILT: [dump(Built(plan, receipts))],
        }
        publish(self.folder, manifest, staged, extras)
        self.folder.remove(WORK)
        return open_own(self.folder, manifest)
