"""Working out which chats belong together from their tokens, where a dataset has no group hashes."""

from collections.abc import Callable, Sequence

import numpy as np

from tokenmill.core.arrays import Array, Documents, hashes_of
from tokenmill.core.schema import File
from tokenmill.dataset.split import DatasetSplit
from tokenmill.errors import TokenmillError
from tokenmill.pipeline.stage import Advance, Item, ListedStage
from tokenmill.pipeline.workspace import Workspace
from tokenmill.shards.manifest import VAL_KEYS
from tokenmill.shards.reader import ShardReader

_RECORD_BITS = np.uint64(40)
_ADVICE = "Build it again with --overwrite, and then --val works in build and in convert."


def refuse_lost_groups(dataset: DatasetSplit) -> None:
    """Raise if some documents belong together, and nothing that is stored tells which."""
    recipe = dataset.manifest.recipe if dataset.manifest else {}
    by_field = recipe.get("val_by") and (recipe["val_by"] != "prompt" or dataset.contents.kind == "text")
    stored = all(VAL_KEYS in shard.files for shard in dataset.all_shards)
    if not stored and (by_field or (recipe.get("each_turn") and dataset.missing)):
        option = "--val-by" if by_field else "--each-turn"
        raise TokenmillError(
            f"{dataset.path} does not record which documents {option} keeps together, "
            f"so --val would part them. {_ADVICE}"
        )


def _prompt_hashes(chats: Documents) -> Array:
    """A hash of each chat's ids before the first that is trained, or 0 if there are none."""
    assert chats.mask is not None
    starts, trained = chats.offsets[:-1], np.r_[np.flatnonzero(chats.mask), len(chats.ids)]
    stops, ids = trained[trained.searchsorted(starts)], chats.ids.astype("<u4")
    hashes = hashes_of(ids[start:stop].tobytes() for start, stop in zip(starts.tolist(), stops.tolist()))
    return np.where(stops > starts, hashes[:, 0], np.uint64(0))


def _least_linked(labels: Array, links: Sequence[Array]) -> Array:
    """For each document, the least label among all that it reaches through equal links. 0 links nothing."""
    linked = [np.flatnonzero(link) for link in links]
    sets = [np.unique(link[own], return_inverse=True)[1] for link, own in zip(links, linked)]
    while True:
        before, labels = labels, labels.copy()
        for own, numbers in zip(linked, sets):
            least = np.full(len(own), np.iinfo(np.uint64).max, np.uint64)
            np.minimum.at(least, numbers, labels[own])
            labels[own] = least[numbers]
        if np.array_equal(labels, before):
            return labels


class PromptGroupStage(ListedStage[list[File]]):
    """Its receipt has a file of group hashes for each shard, or none if every chat has its own already.

    Chats are of one group if they share the tokens of a prompt, a record, or a stored group hash.
    """

    name, single, receipt_type = "group", True, list[File]

    def __init__(self, workspace: Workspace, shards: Callable[[], Sequence[ShardReader]]) -> None:
        super().__init__(workspace)
        self._shards = shards

    def files(self, receipt: list[File]) -> list[File]:
        return receipt

    def work(self, item: Item, advance: Advance) -> list[File]:
        shards = self._shards()
        if all(shard.val_keys(0, shard.documents)[:, 0].all() for shard in shards):
            return []
        links = []
        for shard in shards:
            for first, last in shard.ranges():
                chats, stored = shard.read(first, last), shard.val_keys(first, last)[:, 0]
                prompts = _prompt_hashes(chats)
                if not (prompts | stored).all():
                    raise TokenmillError(
                        f"{shard.files['tokens'].url} trains every token and does not record its prompts, "
                        f"so --val could part two answers to one. {_ADVICE}"
                    )
                records = chats.origins["input"].astype(np.uint64) << _RECORD_BITS | chats.origins["record"]
                links.append(np.stack([prompts, stored, records]))
        prompts, stored, records = np.hstack(links)
        first_keys = prompts.copy()
        np.copyto(first_keys, stored, where=prompts == 0)
        groups = _least_linked(first_keys, [prompts, stored, records])
        by_shard = np.split(groups, np.cumsum([shard.documents for shard in shards])[:-1])
        return [self.workspace.new_file().write_all([own.repeat(2)]) for own in by_shard]
