"""The shards on disk: their width, their index, and damage to them."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from megatron_core import megatron
from read_back import documents
from run_command import run
from sample_data import EOS, texts, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers

import tokenmill as tm
from tokenmill.shards.formats.base import Target
from tokenmill.shards.formats.megatron import Index, Megatron
from tokenmill.storage.blob import LocalBlob


def build(tmp_path, items, output="out", tokenizer="bytes", **options):
    source = write_jsonl(tmp_path / f"{output}.jsonl", items)
    return tm.build(source, tmp_path / output, tokenizer=tokenizer, **options)


def test_the_index_agrees_with_the_data(tmp_path):
    build(tmp_path, ["a", "bc", "defgh"])
    shard = megatron("indexed_dataset").IndexedDataset(str(tmp_path / "out/train_00000"))
    assert shard.sequence_lengths.tolist() == [2, 3, 6]
    ids = np.fromfile(tmp_path / "out/train_00000.bin", "<u2")
    assert ids.tolist() == [*b"a", EOS, *b"bc", EOS, *b"defgh", EOS]


@pytest.mark.parametrize(("largest", "dtype"), [(65_535, "uint16"), (65_536, "int32")])
def test_the_width_follows_the_largest_id(tmp_path, largest, dtype):
    library = Tokenizer(models.WordLevel({f"w{n}": n for n in range(largest)}, "w0"))
    library.pre_tokenizer = pre_tokenizers.Whitespace()
    library.add_special_tokens(["<end>"])
    library.save(file := str(tmp_path / "tokenizer.json"))
    build(tmp_path, ["w7"], tokenizer=file, eos_token="<end>")
    shard = megatron("indexed_dataset").IndexedDataset(str(tmp_path / "out/train_00000"))
    assert (shard[0].dtype, shard[0].tolist()) == (dtype, [7, largest])
    if dtype == "int32":
        with pytest.raises(tm.UsageError, match="65,536"):
            build(tmp_path, ["w7"], "narrow", tokenizer=file, eos_token="<end>", dtype="uint16")


def index_of(tmp_path, lengths, dtype):
    ends = np.cumsum(lengths, dtype="<i8")
    ends.tofile(tmp_path / "ends")

    def open_role(role):
        def write(data):
            with (tmp_path / role).open("ab") as file:
                file.write(bytes(data))

        return SimpleNamespace(write=write)

    writer = Megatron.writer(Target(open_role, np.dtype(dtype), ""))
    writer.finish(LocalBlob(str(tmp_path / "ends")), int(ends[-1]))
    return str(tmp_path / "index")


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_offsets_past_32_bits_are_exact(tmp_path, dtype):
    # Enough documents to cross the edge of the writer's chunks, too.
    lengths = np.array([2**30, 2**31 - 1, 5, 2**31 - 1, *[1] * 2**20])
    path, ends = index_of(tmp_path, lengths, dtype), np.cumsum(lengths)
    theirs, ours = megatron("indexed_dataset")._IndexReader(path, False), Index(LocalBlob(path))
    assert np.array_equal(theirs.sequence_pointers, (ends - lengths) * np.dtype(dtype).itemsize)
    assert np.array_equal(theirs.sequence_lengths, lengths)
    assert np.array_equal(ours.document_ends(), ends)
    assert ours.tokens == ends[-1] > 2**32


def test_a_length_that_the_index_cannot_hold_is_refused(tmp_path):
    with pytest.raises(tm.TokenmillError, match=r"2\^31"):
        index_of(tmp_path, [2**31], "uint16")


def test_a_size_limit_starts_a_new_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(Megatron, "max_tokens", 10)
    dataset = build(tmp_path, ["abcd"] * 5)
    assert [shard.tokens for shard in dataset._split.shards] == [10, 10, 5]
    assert [dataset.origin(n).record for n in range(5)] == [1, 2, 3, 4, 5]


def test_the_fingerprint_covers_content_only(tmp_path):
    whole = build(tmp_path, texts(40))
    cut = build(tmp_path, texts(40), "out2", piece_size="1KiB", dtype="int32")
    assert whole.fingerprint == cut.fingerprint != build(tmp_path, texts(40)[::-1], "out3").fingerprint
    assert documents(tm.open(tmp_path / "out")) == documents(cut) == texts(40)


FILES = ["train_00000.bin", "train_00000.idx", ".tokenmill/documents/train_00000.ends"]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("missing", [False, True])
def test_a_short_or_missing_file_is_named_on_opening(tmp_path, name, missing):
    build(tmp_path, texts(5))
    file = tmp_path / "out" / name
    file.unlink() if missing else file.write_bytes(file.read_bytes()[:-2])
    with pytest.raises(tm.TokenmillError, match=name):
        tm.open(tmp_path / "out")


@pytest.mark.parametrize("name", [*FILES, ".tokenmill/documents/train_00000.origins"])
def test_verify_finds_one_flipped_bit(tmp_path, name):
    build(tmp_path, texts(5))
    data = bytearray((tmp_path / "out" / name).read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "out" / name).write_bytes(data)
    result = run("verify", tmp_path / "out", "--json")
    assert (result.returncode, json.loads(result.stdout)["ok"]) == (1, False)
    assert name in result.stderr


def test_verify_finds_a_stray_shard(tmp_path):
    build(tmp_path, ["a"])
    (tmp_path / "out/train_00007.bin").touch()
    with pytest.raises(tm.TokenmillError, match=r"train_00007\.bin is no part"):
        tm.verify(tmp_path / "out")


def test_a_raw_file_named_like_a_shard_is_read_and_never_removed(tmp_path):
    raw = write_jsonl(tmp_path / "train_00000.jsonl", ["kept"])
    for _ in range(2):
        assert tm.build(tmp_path, tmp_path, tokenizer="bytes", overwrite=True).text(0) == "kept"
    assert raw.exists()
