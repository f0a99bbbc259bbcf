"""The preprocess pipeline: encode the pieces, export them as pairs, and publish those at the prefix.

Its workspace is a hidden folder beside the prefix.
"""

import logging
import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from tokenmill import engines
from tokenmill.compat.megatron.indexed import IndexedDatasetBuilder
from tokenmill.compat.preprocess.handler import Conversion, Handler
from tokenmill.config.options import Arrangement, RunOptions
from tokenmill.core.paths import STAGED, WORK, WORK_TOKENIZER
from tokenmill.core.schema import Accounts, File, digest, dump
from tokenmill.dataset.manifest import Contents, TokenizerInfo
from tokenmill.dataset.shard import OwnShard
from tokenmill.errors import TokenmillError, UsageError, explain_os_errors
from tokenmill.executors.choice import executor_for
from tokenmill.executors.stage import Advance, Item, Stage
from tokenmill.inputs.discover import discover
from tokenmill.mill.encode.listing import rejected_lines
from tokenmill.mill.encode.parts import placed_shards
from tokenmill.mill.encode.stage import EncodeStage
from tokenmill.mill.plan.model import Plan
from tokenmill.mill.plan.pieces import with_piece_size, with_pieces
from tokenmill.pipeline.base import Pipeline
from tokenmill.pipeline.publishing import Publication, within
from tokenmill.pipeline.room import check_room, names_in, stored_in
from tokenmill.pipeline.run import run
from tokenmill.pipeline.stage import ListedStage
from tokenmill.pipeline.status import prefix_folder
from tokenmill.pipeline.workspace import Workspace
from tokenmill.storage import is_url, locate, open_folder
from tokenmill.storage.folder import Folder, unique
from tokenmill.storage.secrets import hide_each
from tokenmill.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_DONE, _REJECTED, _FLAGS = "done.json", "rejected.jsonl", f"{WORK}/flags.json"
_SUFFIXES = (".bin", ".idx")


class Done(Struct):
    """What was published. The pairs count as up to date only while their sizes and times are these."""

    plan: str
    files: dict[str, tuple[int, int]]  # By name and not by path, since the folder may be copied or moved.
    records: Accounts
    earlier: list[str] = []  # What runs with other keys or handlers wrote at this prefix.


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


class ExportStage(ListedStage[list[File]]):
    """Strings the encoded parts into pairs. Its receipt lists every `.bin` file and then every `.idx` file."""

    name, single, receipt_type = "export", True, list[File]

    def __init__(self, workspace: Workspace, encode: EncodeStage, handler: Callable[[], Handler]) -> None:
        super().__init__(workspace)
        self._encode, self._handler = encode, handler

    def files(self, receipt: list[File]) -> list[File]:
        return receipt

    def work(self, item: Item, advance: Advance) -> list[File]:
        folder, handler, parts = self.workspace.folder, self._handler(), self._encode.parts()
        self._encode.bad_records.check_all(parts)
        stems = [f"{STAGED}/{unique()}" for _ in handler.names]
        shards = [OwnShard(folder, shard, self._encode.plan.contents) for shard in placed_shards(parts)]
        dtype = np.dtype(handler.dtype).type
        builders = [IndexedDatasetBuilder(folder.draft(f"{stem}.bin"), dtype) for stem in stems]
        try:
            handler.export(shards, builders)
            for builder, stem in zip(builders, stems):
                builder.finalize(folder.path(f"{stem}.idx"))
        except OSError as error:  # A failed write does not say which file it was for.
            raise OSError(error.errno, error.strerror, error.filename or folder.path(STAGED)) from None
        finally:
            for builder in builders:
                with suppress(OSError):
                    builder.data_file.close()
        for stem, name in zip(stems, handler.names):
            if not os.path.getsize(folder.path(f"{stem}.bin")):
                accounts = self._encode.accounts(parts)
                why = ", ".join(f"{n:,} {what}" for what, n in (accounts.dropped | accounts.repaired).items())
                raise TokenmillError(
                    f"{name} would have no tokens ({why}). Check the input and --seq-length."
                )
        paths = [stem + suffix for suffix in _SUFFIXES for stem in stems]
        return [File(path, os.path.getsize(folder.path(path)), "") for path in paths]


class Preprocess(Pipeline[dict[str, Any]]):
    name, plan_type = "preprocess", Plan

    def __init__(self, folder: Folder, plan: Plan, options: RunOptions) -> None:
        super().__init__(folder, plan, options)
        directory, _, hidden = folder.url.rpartition("/")
        self.output, self._prefix = open_folder(directory or "/"), hidden[1:].removesuffix(".tokenmill")
        self._encode = EncodeStage(self.workspace, plan, options, lambda: self.handler)
        self._export = ExportStage(self.workspace, self._encode, lambda: self.handler)

    @property
    def stages(self) -> list[Stage]:
        return [self._encode, self._export]

    @cached_property
    def request(self) -> tuple[dict[str, Any], Tokenizer]:
        """The flags and the tokenizer. `write_pairs` sets this. A task reads what was handed over."""
        folder = self.workspace.folder
        tokenizer = Tokenizer.load(folder.read(WORK_TOKENIZER), self.plan.contents.tokenizer.name)
        return folder.read_json(_FLAGS, dict[str, Any]) or {}, tokenizer

    def hand_over(self) -> None:
        flags, tokenizer = self.request
        self.workspace.folder.write(_FLAGS, dump(flags | {"input": ""}))  # The plan has it, with no secret.
        self.workspace.folder.write(WORK_TOKENIZER, tokenizer.dump())

    @cached_property
    def handler(self) -> Handler:
        tokenizer, handler, recipe, _ = conversion = _conversion(*self.request)
        if _versions(conversion) != self.plan.versions:
            raise TokenmillError(
                "The file of templates changed after this work began. Run the command again."
            )
        handler.encoder = cache(partial(engines.choose, tokenizer, recipe.special_text, self.options.engine))
        return handler

    @property
    def _names(self) -> list[str]:
        return [f"{self._prefix}_{name}{suffix}" for suffix in _SUFFIXES for name in self.handler.names]

    def _written_before(self) -> set[str]:
        with suppress(TokenmillError):
            if done := self.workspace.folder.read_json(_DONE, Done):
                return {*done.files, *done.earlier} & {*self.output.sizes("")}
        return set()

    def check_room(self) -> None:
        taken = {*self._names} & {*names_in(self.output, "")}
        inputs = stored_in(self.plan.inputs)
        check_room(self.output, taken, taken & self._written_before(), inputs, "--output-prefix")

    def publication(self) -> Publication:
        self._encode.prepare()  # This counts the reused pieces, even if none was left to encode.
        parts, inside = self._encode.parts(), partial(within, self.output, self.workspace)
        names = self._names
        staged = dict(zip(names, self._export.results()[0]))
        moves = {inside(file.path): replace(file, path=name) for name, file in staged.items()}
        stamps = {name: _stamp(self.workspace.folder.path(file.path)) for name, file in staged.items()}
        done = Done(
            self.plan.id, stamps, self._encode.accounts(parts), sorted(self._written_before() - {*names})
        )
        lines = rejected_lines(self.workspace.folder, self.plan, parts)
        rejected = self.workspace.new_file().write_all(lines)
        moves[inside(rejected.path)] = replace(rejected, path=inside(_REJECTED))
        # A pair needs its index to open. Indices are removed first and placed last, so old and new never mix.
        return Publication(moves, reversed(names), markers={inside(_DONE): dump(done).decode()})

    def result(self) -> dict[str, Any] | None:
        with suppress(TokenmillError, OSError):
            done = self.workspace.folder.read_json(_DONE, Done)
            if not done or done.plan != self.plan.id:
                return None
            if all(_stamp(self.output.path(name)) == stamp for name, stamp in done.files.items()):
                prefixes = [self.output.path(f"{self._prefix}_{name}") for name in self.handler.names]
                reused = self._encode.pieces_reused is None
                return {"prefixes": prefixes, "records": done.records, "reused": reused}
        return None


def _conversion(flags: dict[str, Any], tokenizer: Tokenizer) -> Conversion:
    project = resolve_name(f"tokenmill.compat.{flags['project']}.preprocess")
    return project.conversion(Namespace(**flags), tokenizer)


def _versions(conversion: Conversion) -> dict[str, str]:
    tokenizer, handler, _, settings = conversion
    return {
        "preprocess": digest(
            [settings, handler.names, tokenizer.named_tokens, tokenizer.eos_id, tokenizer.wraps]
        )
    }


def write_pairs(
    inputs: Sequence[str], flags: dict[str, Any], tokenizer: Tokenizer, options: RunOptions
) -> dict[str, Any]:
    """Make the pairs unless they are up to date. `flags` are those of `flags["project"]`'s script."""
    if is_url(prefix := locate(flags["output_prefix"])):
        raise UsageError("--output-prefix must be a local path. `tokenmill build` writes to S3.")
    folder, executor = prefix_folder(prefix), executor_for(options)
    final, handler, recipe, _ = conversion = _conversion(flags, tokenizer)
    with explain_os_errors():
        contents = Contents("nanogpt", handler.dtype, TokenizerInfo.of(final))  # type: ignore[arg-type]
        files = discover(hide_each(inputs), recipe, lambda url: False)
        plan = Plan(
            with_piece_size(recipe, files), Arrangement(), contents, files, versions=_versions(conversion)
        )
        pipeline = Preprocess(folder, with_pieces(plan, plan.piece_size), options)
        pipeline.request = flags, tokenizer
        result = run(pipeline, executor)
    if accounts := result.get("records"):
        for reason, count in (accounts.dropped | accounts.repaired).items():
            what = handler.advice.get(reason, reason.replace("_", " ") + ".")
            listed = f" They are listed in {folder.path(_REJECTED)}." if reason in accounts.dropped else ""
            log.warning("%s of %s records: %s%s", f"{count:,}", f"{accounts.read:,}", what, listed)
    return result
