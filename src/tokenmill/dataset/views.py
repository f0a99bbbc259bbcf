"""Opening views: choosing their documents, or finding the list that another process has made of them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tokenmill.core.schema import digest
from tokenmill.dataset.cautions import warn_of_text
from tokenmill.dataset.choosing import Choice, Values, check_fresh, choose
from tokenmill.dataset.columns import AT_A_TIME, Columns
from tokenmill.dataset.manifest import Contents
from tokenmill.dataset.shard import OwnShard
from tokenmill.dataset.view_index import ViewRecipe, find_index
from tokenmill.dataset.view_shard import ViewShard
from tokenmill.query.syntax import equality

_VERSION = 2  # Raise this when an index, or the answer to a condition, changes.


def _key(columns: Columns, choices: Sequence[Choice], contents: Contents) -> str:
    """It covers the files by content, so a copy of a dataset shares its views."""
    files = [
        [blob.checksum or (blob.url, blob.version) for blob in shard.all_files()] for shard in columns.shards
    ]
    origins = [
        (shard.first_input, isinstance(shard, OwnShard) and shard.shard.records_before)
        for shard in columns.shards
    ]
    # The contents say how another tool's files are cut into documents.
    return digest([_VERSION, choices, contents, files, columns.files, origins])


def open_views(
    columns: Columns, given: Sequence[tuple[tuple[str, ...], tuple[str, ...]]], contents: Contents
) -> Iterator[tuple[int, Values, tuple[str, ...], ViewShard]]:
    """Each cell: the number of its choice, its values, the conditions that describe it, and its documents."""
    choices = [Choice(*each) for each in given]
    check_fresh(columns, [name for choice in choices for name in choice.fields])
    warn_of_text(columns, (condition for choice in choices for condition in choice.conditions))
    key = _key(columns, choices, contents)
    index = find_index(ViewRecipe(key, columns.shards, AT_A_TIME, partial(choose, columns, choices)))
    for cell in index.cells:
        choice, values = choices[cell.choice], tuple[Any, ...](cell.values)
        conditions = (*choice.conditions, *map(equality, choice.by, values))
        yield cell.choice, values, conditions, ViewShard(columns.shards, index, cell, contents.dtype)
