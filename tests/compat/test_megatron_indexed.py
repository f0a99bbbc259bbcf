import gc
import pickle

import numpy as np
import pytest
import torch
from megatron_core import megatron

from tokenmill.compat import megatron as ours
from tokenmill.errors import TokenmillError, UsageError

DTYPES = [np.uint8, np.int8, np.int16, np.int32, np.int64, np.float64, np.float32, np.uint16]


def write(side, prefix, seed, dtype, multimodal, merged=None):
    rng = np.random.default_rng(seed)
    builder = side.IndexedDatasetBuilder(f"{prefix}.bin", dtype, multimodal)
    for _ in range(30):
        lengths = rng.integers(0, 9, rng.integers(4)).tolist()
        modes = rng.integers(3, size=len(lengths)).tolist()
        if rng.random() < 0.5:
            builder.add_document(rng.integers(100, size=sum(lengths)).tolist(), lengths, modes)
            continue
        for length, mode in zip(lengths, modes):
            builder.add_item(torch.from_numpy(rng.integers(100, size=length)), mode)
        builder.end_document()
    if merged:
        builder.add_index(merged)
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def plain(value):
    return list(map(plain, value)) if isinstance(value, list | tuple) else (value.dtype, value.tolist())


@pytest.mark.parametrize("multimodal", [False, True])
@pytest.mark.parametrize(("seed", "dtype"), list(enumerate(DTYPES)))
def test_each_side_writes_and_reads_the_others_pair(tmp_path, seed, dtype, multimodal):
    theirs = megatron("indexed_dataset")
    for side, name in ((ours, "a"), (theirs, "b")):
        part = write(side, tmp_path / f"{name}-part", seed + 100, dtype, multimodal)
        write(side, tmp_path / name, seed, dtype, multimodal, part)
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"a.{suffix}").read_bytes() == (tmp_path / f"b.{suffix}").read_bytes()
    got = pickle.loads(pickle.dumps(ours.IndexedDataset(tmp_path / "b", multimodal, mmap=seed % 2 == 0)))
    want = theirs.IndexedDataset(str(tmp_path / "a"), multimodal)
    assert len(got) == len(want)
    for name in ["sequence_lengths", "document_indices", *["sequence_modes"] * multimodal]:
        assert plain(getattr(got, name)) == plain(getattr(want.index, name))
    for key in [*range(len(want)), -1, slice(3, 11), slice(None)]:
        assert plain(got[key]) == plain(want[key])
    for number in np.flatnonzero(want.sequence_lengths > 3):
        assert plain(got.get(number, 1, 2)) == plain(want.get(number, 1, 2))


def test_arrays_outlive_their_dataset_and_misuse_is_refused(tmp_path):
    builder = ours.IndexedDatasetBuilder(tmp_path / "a.bin", np.uint16)
    with pytest.raises(UsageError, match="does not fit"):
        builder.add_item(torch.tensor([70_000]))
    builder.add_document([1, 2, 3, 4], [3, 1])
    builder.finalize(tmp_path / "a.idx")
    tokens = ours.IndexedDataset(tmp_path / "a")[0]
    gc.collect()
    assert tokens.tolist() == [1, 2, 3]
    with pytest.raises(IndexError):
        ours.IndexedDataset(tmp_path / "a").get(0, 2, 2)
    with pytest.raises(TokenmillError, match="no modes"):
        ours.IndexedDataset(tmp_path / "a", multimodal=True)
    with pytest.raises(TokenmillError, match="missing"):
        ours.IndexedDataset(tmp_path / "b")
    assert [ours.IndexedDataset.exists(tmp_path / name) for name in ("a", "b", "c/d")] == [True, False, False]
