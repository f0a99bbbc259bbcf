"""What every pipeline shares: spill files, stretches and ranges, each against its plain twin."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

import tokenmill as tm
from tokenmill.core.arrays import ORIGIN, Documents, cut_by_size, expand_ranges, first_equal, offsets_of
from tokenmill.pipeline.spill import Partition, write_partitions
from tokenmill.pipeline.stretches import cut_stretches
from tokenmill.storage import open_folder
from tokenmill.storage.folder import Output


def spill(folder, name, lengths, partitions):
    ids = np.repeat(lengths, lengths).astype("<u2")
    documents = Documents(ids, offsets_of(lengths), np.zeros(len(lengths), ORIGIN), ids % 2 == 0)
    table = pa.table({"length": pa.array(lengths, pa.int64())})
    write_partitions(
        Output(folder, name), np.array(lengths, "<i8"), np.array(partitions), 3, documents, table
    )


def read(folder, names, number):
    partition = Partition([folder.blob(name) for name in names], number)
    table = partition.table()
    return (
        partition.rows("<i8").tolist(),
        partition.ids("<u2").tolist(),
        partition.mask().tolist(),
        table["length"].to_pylist() if table else [],
    )


def test_a_partition_has_its_rows_documents_and_columns_from_every_file(tmp_path):
    folder = open_folder(str(tmp_path))
    spill(folder, "a", [3, 1, 0, 4, 2], [2, 0, 2, 256, 2])
    spill(folder, "b", [5], [0])
    for number, lengths in enumerate([[1, 5], [], [3, 0, 2]]):
        ids = [length for length in lengths for _ in range(length)]
        assert read(folder, "ab", number) == (lengths, ids, [each % 2 == 0 for each in ids], lengths)


def test_no_damaged_byte_changes_what_is_read(tmp_path):
    folder = open_folder(str(tmp_path))
    spill(folder, "a", [3, 1, 2], [2, 0, 2])
    whole, content = [read(folder, "a", number) for number in range(3)], (tmp_path / "a").read_bytes()
    refused = 0
    for place in range(0, len(content), 3):
        name = f"damaged-{place}"
        (tmp_path / name).write_bytes(content[:place] + bytes([content[place] ^ 8]) + content[place + 1 :])
        try:
            assert [read(folder, [name], number) for number in range(3)] == whole
        except tm.TokenmillError as error:
            refused += "is damaged" in str(error)
    assert refused > 0.9 * len(content) / 3  # Only the start of an empty part is of no consequence.


@pytest.mark.parametrize("most_tokens", [None, 500])
def test_stretches_hold_every_document_once_and_keep_to_their_limits(most_tokens):
    random = np.random.default_rng(0)
    for _ in range(200):
        counts = random.integers(0, 90, random.integers(0, 6)).tolist()
        shards = [SimpleNamespace(documents=n, tokens=n * int(random.integers(0, 60))) for n in counts]
        lengths = [shard.tokens // shard.documents for shard in shards for _ in range(shard.documents)]
        stretches = cut_stretches(shards, 25, most_tokens)
        assert [n for first, last, _ in stretches for n in range(first, last)] == list(range(sum(counts)))
        for first, last, tokens in stretches:
            assert tokens == sum(lengths[first:last])
            assert 0 < last - first <= 25 + bool(most_tokens)
            assert not most_tokens or tokens <= most_tokens + lengths[first]


def test_ranges_cuts_and_copies_equal_their_plain_twins():
    random = np.random.default_rng(0)
    for count in range(30):
        starts, sizes = random.integers(0, 50, count), random.integers(0, 9, count)
        expected = [n for start, size in zip(starts, sizes) for n in range(start, start + size)]
        assert expand_ranges(starts, sizes).tolist() == expected
        runs = list(cut_by_size(sizes, 6))
        assert [n for first, last in runs for n in range(first, last)] == list(range(count))
        assert all(sizes[first:last].sum() <= 6 or last == first + 1 for first, last in runs)
        assert all(sizes[first : after + 1].sum() > 6 for (first, _), (after, _) in pairwise(runs))
        keys = random.integers(0, 4, (count, 2)).astype(np.uint64)
        assert first_equal(keys).tolist() == [keys.tolist().index(key) for key in keys.tolist()]
