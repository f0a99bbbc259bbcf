"""`preprocess_data.py`'s outputs, made by our build.

Records are tokenized into the staged pieces of a hidden folder beside the prefix, in parallel and resumably,
with each sequence as one document. The pieces are then strung together into a `.bin`/`.idx` pair for each key.
"""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from msgspec import Struct

from tokenmill.arrays import ORIGIN, Array, Documents, offsets_of
from tokenmill.compat.megatron.indexed import IndexedDatasetBuilder
from tokenmill.dataset.manifest import WORK, Contents, TokenizerInfo
from tokenmill.dataset.shard import OwnShard
from tokenmill.engines import Encoder, EngineMismatch
from tokenmill.errors import TokenmillError, UsageError, explain_os_errors
from tokenmill.inputs.discover import discover
from tokenmill.mill.batch import Batch, RecordError, RecordKind
from tokenmill.mill.build_job import BuildJob, placed_shards
from tokenmill.mill.plan import make_plan
from tokenmill.mill.rerun import begin
from tokenmill.mill.workspace import read_json
from tokenmill.options import Arrangement, Recipe, Run
from tokenmill.schema import Accounts, digest, dump
from tokenmill.storage import is_url, locate, open_folder
from tokenmill.storage.lease import Lease
from tokenmill.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# A staged sequence's `pivot` is the number of its key, plus this if it is the last of its record.
ENDS_DOCUMENT = 1 << 31
_DONE, _REJECTED = "done.json", "rejected.jsonl"


class Handler(ABC):
    """A kind of record that also knows how its staged sequences become pairs."""

    fields: tuple[str, ...] | None
    required: tuple[str, ...]
    dtype: str
    encoder: Callable[[], Encoder]
    names: list[str]  # of the pairs, after the prefix and an underscore
    advice: ClassVar[
        dict[str, str]
    ]  # for each kind of loss or damage that the original passes over in silence

    def check(self) -> None:
        return None

    def content(self, row: Any) -> bytes:
        raise UsageError("preprocess has no option that compares records.")

    @abstractmethod
    def extract(self, batch: Batch) -> None: ...

    @abstractmethod
    def encode(self, batch: Batch) -> Documents: ...

    @abstractmethod
    def export(self, shards: Sequence[OwnShard], builders: Sequence[IndexedDatasetBuilder]) -> None: ...


def encode_all(encoder: Encoder, texts: list[str], rows: Sequence[int]) -> tuple[Array, Array]:
    """`rows` says which row of the batch each text is from."""
    try:
        ids, offsets, failed = encoder.encode(texts)
    except EngineMismatch as error:
        raise RecordError(rows[error.index], str(error)) from None
    for text, why in failed.items():
        raise RecordError(rows[text], f"The tokenizer fails on it: {why}. Remove the record.")
    return ids, offsets


def as_sequences(batch: Batch, ids: Array, offsets: Array, rows: Array, keys: Array) -> Documents:
    """Every row must have at least one sequence for every key. One of no tokens only marks the document."""
    origins = batch.origins[rows] if len(rows) else np.empty(0, ORIGIN)
    last = np.r_[(rows[1:] != rows[:-1]) | (keys[1:] != keys[:-1]), True][: len(rows)]
    origins["pivot"] = keys + last * ENDS_DOCUMENT
    return Documents(ids, offsets, origins)


def _read_ahead(shards: Sequence[OwnShard]) -> Iterator[Documents]:
    """The next batch is read while this one is written, since the other cores are idle by now."""
    batches = (batch for shard in shards for batch in shard.batches())
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = thread.submit(next, batches, None)
            yield batch


def string_together(
    shards: Sequence[OwnShard], builders: Sequence[IndexedDatasetBuilder], deal: int = 1
) -> None:
    """With `deal`, records are dealt to that many partitions, which then follow one another."""
    for partition in range(deal):
        seen = [0] * len(builders)
        for batch in _read_ahead(shards):
            ends, keys = np.divmod(batch.origins["pivot"], ENDS_DOCUMENT)
            for key, builder in enumerate(builders):
                own = np.flatnonzero(keys == key)
                records = seen[key] + offsets_of(ends[own])
                own, seen[key] = own[records[:-1] % deal == partition], int(records[-1])
                chosen = batch[own]
                present = chosen.lengths > 0
                builder.add_sequences(chosen.ids, chosen.lengths[present], present.cumsum()[ends[own] > 0])


class Done(Struct):
    plan: str
    files: dict[str, tuple[int, int]]  # size and time of modification
    records: Accounts


def _stamps(paths: Iterable[str]) -> dict[str, tuple[int, int]]:
    return {path: (status.st_size, status.st_mtime_ns) for path in paths for status in [os.stat(path)]}


class _PairsJob(BuildJob):
    handler: Handler

    @cached_property
    def kind(self) -> RecordKind:
        self.handler.encoder = lambda: self.encoder
        return self.handler

    def done(self) -> Accounts | None:
        with suppress(TokenmillError, OSError):
            done = read_json(self.folder, _DONE, Done)
            if done and done.plan == self.plan.id and done.files == _stamps(done.files):
                return done.records
        return None

    def export(self, prefixes: Sequence[str], lease: Lease) -> Accounts:
        finished = self.encode.finished()
        accounts = self.accounts(finished)
        shards = [OwnShard(self.folder, shard, self.plan.contents) for shard in placed_shards(finished)]
        drafts = [self.folder.draft(f"{WORK}/pair-{number}") for number in range(len(prefixes))]
        builders = [
            IndexedDatasetBuilder(f"{draft}.bin", np.dtype(self.handler.dtype).type) for draft in drafts
        ]
        self.handler.export(shards, builders)
        for builder, draft, prefix in zip(builders, drafts, prefixes):
            builder.finalize(f"{draft}.idx")
            if not os.path.getsize(f"{draft}.bin"):
                why = ", ".join(
                    f"{n:,} {reason}" for reason, n in (accounts.dropped | accounts.repaired).items()
                )
                raise TokenmillError(
                    f"{prefix} would have no tokens ({why}). Check the input and --seq-length."
                )
        self.folder.write(_REJECTED, b"".join(self.rejected(finished)))
        lease.check()
        # With no index a pair cannot be opened, so old and new files are never read together.
        for path in _paths(prefixes, ".idx", ".bin"):
            with suppress(FileNotFoundError):
                os.unlink(path)
        for draft, path in zip(_paths(drafts, ".bin", ".idx"), _paths(prefixes, ".bin", ".idx")):
            os.replace(draft, path)
        self.folder.write(
            _DONE, dump(Done(self.plan.id, _stamps(_paths(prefixes, ".bin", ".idx")), accounts))
        )
        self.folder.remove(WORK)
        return accounts


def _paths(prefixes: Sequence[str], *suffixes: str) -> Iterator[str]:
    return (prefix + suffix for suffix in suffixes for prefix in prefixes)


def write_pairs(
    inputs: Sequence[str],
    output_prefix: str,
    tokenizer: Tokenizer,
    handler: Handler,
    recipe: Recipe,
    run: Run,
    flags: object,
) -> dict[str, Any]:
    """Make the pairs unless they are up to date. `flags` is whatever else decides their bytes."""
    if is_url(prefix := locate(output_prefix)):
        raise UsageError("--output-prefix must be a local path. `tokenmill build` writes to S3.")
    directory, name = os.path.split(prefix)
    prefixes = [f"{prefix}_{each}" for each in handler.names]
    with explain_os_errors():
        contents = Contents("nanogpt", handler.dtype, TokenizerInfo.of(tokenizer))  # type: ignore[arg-type]
        versions = {
            "preprocess": digest(
                [flags, handler.names, tokenizer.named_tokens, tokenizer.eos_id, tokenizer.wraps]
            )
        }
        plan = make_plan(
            recipe, Arrangement(), contents, discover(inputs, recipe, lambda url: False), versions
        )
        job = _PairsJob(open_folder(f"{directory}/.{name}.tokenmill"), plan, tokenizer, run)
        job.handler = handler
        reused = True
        if (accounts := job.done()) is None:
            with Lease(job.folder) as lease:
                if (accounts := job.done()) is None:
                    begin(job.folder, plan, run, lease.waited)
                    job.load_engine()
                    job.run_stages()
                    accounts, reused = job.export(prefixes, lease), False
    for counts, listed in (
        (accounts.dropped, f" They are listed in {job.folder.path(_REJECTED)}."),
        (accounts.repaired, ""),
    ):
        for reason, count in counts.items():
            what = handler.advice.get(reason, reason.replace("_", " ") + ".")
            log.warning("%s of %s records: %s%s", f"{count:,}", f"{accounts.read:,}", what, listed)
    return {"prefixes": prefixes, "records": accounts, "reused": reused}
