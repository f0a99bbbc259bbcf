"""Each format, read by its trainer's own reader or by one written from that trainer's source."""

import csv
import gzip

import numpy as np
import pytest
from megatron_core import megatron
from run_command import run
from sample_data import texts, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers

import tokenmill as tm
from tokenmill.shards.formats import FORMATS


def numbers(path, largest):
    """A tokenizer for which the word "7" is id 7, with the largest id as "eos"."""
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(largest)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["eos"])
    tokenizer.save(str(path))
    return path


@pytest.fixture(scope="module", params=[65535, 65536])
def build(request, tmp_path_factory):
    folder, eos = tmp_path_factory.mktemp("formats"), request.param
    tokenizer = numbers(folder / "tokenizer.json", eos)
    source = write_jsonl(folder / "in.jsonl", ["1", "65534 2", "3 4 5 6 40000"])

    def build(out, format, *options):
        return run(
            "build",
            source,
            "-o",
            out,
            "--tokenizer",
            tokenizer,
            "--eos-token",
            "eos",
            "--format",
            format,
            *options,
        )

    build.eos, build.tokenizer, build.width = eos, tokenizer, 2 if eos < 65536 else 4
    build.documents = [[1, eos], [65534, 2, eos], [3, 4, 5, 6, 40000, eos]]
    build.ids = [id for document in build.documents for id in document]
    return build


def test_megatron(build, tmp_path):
    build(tmp_path, "megatron", "--name", "web")
    read = megatron("indexed_dataset").IndexedDataset(str(tmp_path / "web_train_00000"))
    assert [read[n].tolist() for n in range(len(read))] == build.documents
    assert (read.document_indices.tolist(), read[0].itemsize) == ([0, 1, 2, 3], build.width)


def test_npy(build, tmp_path):
    build(tmp_path, "npy")
    read = np.load(tmp_path / "train_00000.npy")
    assert (read.tolist(), read.dtype) == (build.ids, f"<u{build.width}")


def test_nanogpt_takes_16_bits_only(build, tmp_path):
    result = build(tmp_path / "out", "nanogpt")
    if build.width == 2:
        assert np.fromfile(tmp_path / "out/train_00000.bin", "<u2").tolist() == build.ids
    else:
        assert result.returncode == 2 and "65,536" in result.stderr and "nanogpt" in result.stderr
        assert not (tmp_path / "out").exists()


def test_llmc(build, tmp_path):
    build(tmp_path, "llmc")
    data = (tmp_path / "train_00000.bin").read_bytes()
    variant = [20240520, 1] if build.width == 2 else [20240801, 7]
    assert np.frombuffer(data[:1024], "<i4").tolist() == [*variant, 11, *[0] * 253]
    assert np.frombuffer(data[1024:], f"<u{build.width}").tolist() == [build.eos, *build.ids[:-1]]


def test_datatrove(build, tmp_path):
    from datatrove.utils.dataset import DatatroveFolderDataset

    build(tmp_path, "datatrove")
    assert (
        tmp_path / "train_00000.ds.metadata"
    ).read_text() == f"{build.tokenizer}|{build.width}\n11\n11.0 T"
    read = DatatroveFolderDataset(str(tmp_path), 10, token_size=build.width, return_positions=True)
    assert (len(read), read[0]["input_ids"].tolist()) == (1, build.ids)
    assert read[0]["positions"].tolist() == [0, 1, 0, 1, 2, 0, 1, 2, 3, 4, 5]


def test_olmo(build, tmp_path):
    build(tmp_path, "olmo")
    ids = np.fromfile(tmp_path / "train_00000.npy", f"<u{build.width}")
    with gzip.open(tmp_path / "train_00000.csv.gz", "rt") as rows:
        assert [ids[int(start) : int(end)].tolist() for start, end in csv.reader(rows)] == build.documents


def test_parquet(build, tmp_path):
    from datasets import Dataset

    build(tmp_path / "out", "parquet")
    read = Dataset.from_parquet(str(tmp_path / "out/*.parquet"), cache_dir=str(tmp_path / "cache"))
    assert [row["input_ids"] for row in read] == build.documents


@pytest.mark.parametrize("format", sorted(FORMATS))
def test_there_and_back_with_no_wrap_around(build, tmp_path, format):
    build(tmp_path / "a", "megatron")
    narrow = run("convert", tmp_path / "a", "-o", tmp_path / "n", "--format", format, "--dtype", "uint16")
    assert narrow.returncode == (0 if build.width == 2 else 2)
    if build.width == 4:
        assert "65,536" in narrow.stderr and not (tmp_path / "n").exists()
    if build.width == 2 or format != "nanogpt":
        there = tm.convert(tmp_path / "a", tmp_path / "b", format=format, shard_tokens=5)
        back = tm.convert(tmp_path / "b", tmp_path / "c", format="megatron", shard_tokens="all")
        assert [ids.tolist() for ids in there] == build.documents
        assert there.fingerprint == back.fingerprint == tm.verify(tmp_path / "a")["fingerprint"]
        assert tm.verify(tmp_path / "b")["ok"]
        for name in ("train_00000.bin", "train_00000.idx"):
            assert (tmp_path / "c" / name).read_bytes() == (tmp_path / "a" / name).read_bytes()


@pytest.mark.parametrize("options", [{}, {"shard_tokens": "all"}, {"shuffle": True}])
def test_llmc_starts_a_new_shard_at_its_limit(tmp_path, monkeypatch, options):
    assert FORMATS["llmc"].max_tokens == np.iinfo(np.int32).max
    source = write_jsonl(tmp_path / "in.jsonl", texts(50))
    whole = tm.build(source, tmp_path / "a", tokenizer="bytes", format="llmc", workers=1, **options)
    monkeypatch.setattr(type(FORMATS["llmc"]), "max_tokens", 1000)
    cut = tm.build(source, tmp_path / "b", tokenizer="bytes", format="llmc", workers=1, **options)
    assert len(cut._split.shards) > 1 and all(0 < shard.tokens <= 1000 for shard in cut._split.shards)
    assert tm.verify(tmp_path / "b")["fingerprint"] == whole.fingerprint
    with pytest.raises(tm.TokenmillError, match="too long for llmc"):
        tm.build(
            write_jsonl(source, ["x" * 1000]), tmp_path / "c", tokenizer="bytes", format="llmc", **options
        )
