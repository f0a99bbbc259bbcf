"""The datasets that a curation names, in a form from which a task on another machine opens them again."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from tokenmill.core.schema import digest
from tokenmill.curate.adding import writable_manifest
from tokenmill.curate.naming import Named
from tokenmill.dataset.split import DatasetSplit, open_dataset, without_columns
from tokenmill.errors import TokenmillError, UsageError


class Member(Struct, frozen=True):
    path: str
    options: dict[str, Any]  # What another tool's files do not record.
    splits: list[str]  # Validation comes before training.
    version: str  # It changes with the shards, and not with the columns.
    is_target: bool  # Whether it gets the columns. Otherwise it is only read.


class MemberSplit(NamedTuple):
    """One split of a member, open."""

    member: Member
    dataset: DatasetSplit


def _version(dataset: DatasetSplit) -> str:
    if dataset.manifest:
        return digest(without_columns(dataset.manifest))
    files = [
        (blob.url, blob.size, blob.version) for shard in dataset.all_shards for blob in shard.all_files()
    ]
    return digest([files, dataset.contents])


def _check_readable(dataset: DatasetSplit) -> None:
    if dataset.contents.tokenizer is None:
        raise UsageError(f"{dataset.path} does not say which tokenizer made it. Give --tokenizer.")
    if not dataset.knows_documents:
        raise UsageError(f"{dataset.path} has no index, so its documents are unknown. Give --eos-id.")


def find_members(
    targets: Iterable[Named], others: Iterable[Named], foreign: Mapping[str, Any]
) -> list[Member]:
    """Those that are only read come first. `foreign` has the options for any that are another tool's files."""
    members, seen = [], set[str]()
    for named, is_target in [*((each, False) for each in others), *((each, True) for each in targets)]:
        dataset = open_dataset(named.path, **{**foreign, **named.options})
        _check_readable(dataset)
        if is_target and dataset.manifest:
            writable_manifest(dataset)
        files = {os.path.realpath(shard.files["tokens"].url) for shard in dataset.all_shards}
        # Copies of a dataset may share their shards through links, and are still two datasets.
        identity = {os.path.realpath(dataset.path)} if dataset.manifest else files
        if identity & seen:
            raise UsageError(f"{dataset.path} is named twice. Name each dataset once.")
        seen |= identity
        splits = sorted({shard.split for shard in dataset.all_shards}, key=lambda split: split == "train")
        members.append(Member(dataset.path, dataset.options, splits, _version(dataset), is_target))
    if foreign and not any(member.options for member in members):
        given = ", ".join("--" + name.replace("_", "-") for name in foreign)
        raise UsageError(f"Leave out {given}: these datasets record how they were made.")
    return members


def open_splits(members: Iterable[Member]) -> list[MemberSplit]:
    """Every split: those that are only read, then the validation splits, then the training splits."""
    splits = []
    for member in members:
        for name in member.splits:
            dataset = open_dataset(member.path, name, **member.options)
            if _version(dataset) != member.version:
                raise TokenmillError(
                    f"{member.path} has changed since this work began. Run the command again."
                )
            splits.append(MemberSplit(member, dataset))
    return sorted(splits, key=lambda each: each.member.is_target * (1 + (each.dataset.split == "train")))
