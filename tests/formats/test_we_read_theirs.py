"""Files that other tools wrote, with no manifest."""

import gzip
import shutil

import numpy as np
import pytest
import tiny_tokenizers
from megatron_core import megatron
from run_command import run
from sample_data import texts, write_jsonl

import tokenmill as tm
from tokenmill.shards.formats import FORMATS

SEP = 50256


def ids(dataset):
    return [document.tolist() for document in dataset]


def write_megatron(prefix, documents, dtype=np.uint16):
    builder = megatron("indexed_dataset").IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for sequences in documents:
        builder.add_document(np.concatenate(sequences), [len(sequence) for sequence in sequences])
    builder.finalize(f"{prefix}.idx")


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_megatron_with_wiki_beside_wiki2(tmp_path, dtype):
    write_megatron(tmp_path / "wiki", [[[1, 2], [3]], [[4]]], dtype)
    write_megatron(tmp_path / "wiki2", [[[9]]], dtype)
    for name in ("wiki", "wiki.bin", "wiki.idx"):
        assert ids(tm.open(tmp_path / name)) == [[1, 2, 3], [4]]
    assert tm.verify(tmp_path / "wiki*")["documents"] == 3
    assert ids(tm.convert(tmp_path / "wiki", tmp_path / "out", format="npy")) == [[1, 2, 3], [4]]


@pytest.mark.parametrize("options", [{"format": "npy", "dtype": "uint16"}, {"format": "nanogpt"}])
def test_narrowing_with_no_tokenizer_checks_each_id(tmp_path, options):
    write_megatron(tmp_path / "small", [[[1, 65535]]], np.int32)
    write_megatron(tmp_path / "large", [[[1, 65536]]], np.int32)
    narrow = tm.convert(tmp_path / "small", tmp_path / "a", **options)
    assert (ids(narrow), narrow._split.contents.dtype) == ([[1, 65535]], "uint16")
    with pytest.raises(tm.TokenmillError, match="uint16"):
        tm.convert(tmp_path / "large", tmp_path / "b", **options)


def test_datatrove_with_an_empty_task_and_its_merger(tmp_path):
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer, DocumentTokenizerMerger

    tokenizer, words = tiny_tokenizers.train("qwen", tmp_path / "tokenizer"), texts(20)
    for rank, part in enumerate([words[:12], [], words[12:]]):
        step = DocumentTokenizer(
            str(tmp_path / "ds"),
            str(tokenizer / "tokenizer.json"),
            eos_token=tiny_tokenizers.EOS,
            shuffle_documents=False,
        )
        step.run((Document(text, "id") for text in part), rank, 3)
    DocumentTokenizerMerger(str(tmp_path / "ds"), str(tmp_path / "merged"), "web", shuffle=False).run()
    ours = tm.build(write_jsonl(tmp_path / "in.jsonl", words), tmp_path / "ours", tokenizer=tokenizer)
    for name in ("ds", "merged"):
        assert tm.verify(tmp_path / name)["fingerprint"] == ours.fingerprint
        assert words[13] in run("inspect", tmp_path / name, "--doc", 13).stdout
        tm.convert([tmp_path / name, tmp_path / "ours"], tmp_path / f"{name}-and-ours")
        assert tm.verify(tmp_path / f"{name}-and-ours")["documents"] == 40


@pytest.mark.parametrize(
    ("header", "dtype", "sep"),
    [((20240520, 1), "<u2", SEP), ((20240801, 7), "<u4", 128000), (None, "<u2", SEP)],
)
def test_llmc_and_build_nanogpt(tmp_path, header, dtype, sep):
    for name, tokens in {"web_val_000000": [sep, 1, sep, 2], "web_train_000001": [3, sep, sep, 4]}.items():
        data = np.array(tokens, dtype)
        if header:
            (tmp_path / f"{name}.bin").write_bytes(
                np.array([*header, 4, *[0] * 253], "<i4").tobytes() + data.tobytes()
            )
        else:
            np.save(tmp_path / name, data)
    options = {} if header else {"eos_id": sep}
    assert ids(tm.open(tmp_path, split="val", **options)) == [[sep, 1], [sep, 2]]
    assert ids(tm.open(tmp_path, **options)) == [[3], [sep], [sep, 4]]


def test_nanogpt(tmp_path):
    np.array([1, SEP, 2, 3, SEP], "<u2").tofile(tmp_path / "train.bin")
    np.array([4, SEP], "<u2").tofile(tmp_path / "val.bin")
    assert ids(tm.open(tmp_path, dtype="uint16", eos_id=SEP)) == [[1, SEP], [2, 3, SEP]]
    assert ids(tm.open(tmp_path, split="val", dtype="uint16", eos_id=SEP)) == [[4, SEP]]
    assert "--eos-id" in run("inspect", tmp_path, "--dtype", "uint16").stderr


def test_dolma(tmp_path):
    np.array([70000, 0, 2, 3, 0], "<u4").tofile(tmp_path / "part-0.npy")
    (tmp_path / "part-0.csv.gz").write_bytes(gzip.compress(b'0,2,"a,\nb",s.gz,1\r\n2,5,c,s.gz,2\r\n'))
    assert ids(tm.open(tmp_path, dtype="uint32")) == [[70000, 0], [2, 3, 0]]
    assert "--dtype uint16 is wrong" in run("verify", tmp_path, "--dtype", "uint16").stderr


@pytest.mark.parametrize("name", ["a.bin", "a.npy", "a.ds"])
def test_a_width_is_never_guessed(tmp_path, name):
    np.arange(8, dtype="<u4").tofile(tmp_path / name)
    for command in (["inspect"], ["verify"], ["convert", "-o", tmp_path / "out"]):
        result = run(*command, tmp_path / name)
        assert result.returncode == 2 and "--dtype" in result.stderr
    assert ids(tm.open(tmp_path / name, dtype="uint32")) == [list(range(8))]


@pytest.mark.parametrize("format", sorted(FORMATS))
def test_damage_is_named(tmp_path, format):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    built = tm.build(write_jsonl(tmp_path / "in.jsonl", texts(9)), ours, tokenizer="bytes", format=format)
    shutil.copytree(ours, theirs, ignore=shutil.ignore_patterns("*tokenmill*"))
    options = ["--tokenizer", "bytes", "--dtype", "uint16"]
    assert tm.verify(theirs, tokenizer="bytes", dtype="uint16")["fingerprint"] == built.fingerprint
    for path in theirs.iterdir():
        whole = path.read_bytes()
        for data in (whole[:7], whole[: len(whole) // 4 | 1], b"\xff" * len(whole)):
            path.write_bytes(data)
            result = run("verify", theirs, *options)
            assert result.returncode == 1 and "train_00000" in result.stderr, (path, data, result)
        path.write_bytes(whole)
