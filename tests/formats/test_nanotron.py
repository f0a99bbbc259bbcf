"""nanotron trains on every `.ds` of a folder, and on every token of each."""

import os
import shutil

import pytest
from read_back import documents
from run_command import run
from sample_data import texts, write_jsonl

import tokenmill as tm
from tokenmill.shards.formats.datatrove import Datatrove

OPTIONS = {"tokenizer": "bytes", "format": "datatrove", "workers": 1}


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", texts(60))


def read_by_nanotron(folder):
    """The files and the count of tokens that datatrove's class finds, searching as `build_dataset` does.

    nanotron puts the folder before the pattern, which this version of datatrove does by itself.
    """
    from datatrove.utils.dataset import DatatroveFolderDataset

    found = DatatroveFolderDataset(str(folder), 0, filename_pattern="*.ds", recursive=False)
    return sorted(os.path.basename(file.file_path) for file in found.files), len(found)


def as_released(source, out, monkeypatch):
    """Version 0.1.0 put the validation shards among the others."""
    with monkeypatch.context() as patch:
        patch.setattr(Datatrove, "validation_folder", "")
        return tm.build(source, out, val=0.3, **OPTIONS)


@pytest.mark.parametrize("prefix", ["", "web_"])
def test_it_finds_each_split_by_itself(source, tmp_path, prefix, caplog):
    out = tmp_path / "out"
    train = tm.build(source, out, val=0.3, name=prefix[:-1] or None, **OPTIONS)
    assert tm.verify(out)["ok"] and "nanotron" not in caplog.text
    val = tm.open(out, split="val")
    assert read_by_nanotron(out) == ([f"{prefix}train_00000.ds"], train.num_tokens)
    assert read_by_nanotron(out / "val") == ([f"{prefix}val_00000.ds"], val.num_tokens)
    assert sorted(documents(train) + documents(val)) == sorted(texts(60))


@pytest.mark.parametrize("rerun", ["update", "overwrite"])
def test_a_rerun_removes_old_validation_shards_and_nothing_else(source, tmp_path, rerun):
    out = tmp_path / "out"
    tm.build(source, out, val=0.3, shard_tokens=500, **OPTIONS)
    assert (out / "val/val_00001.ds").exists()
    theirs = ["notes.txt", "train_00000.ds", "val_00000.bin"]
    for name in theirs:
        (out / "val" / name).write_text("theirs")
    tm.build(source, out, val=0.2, **OPTIONS, **{rerun: True})
    assert tm.verify(out)["ok"] and not (out / "val/val_00001.ds").exists()
    tm.build(source, out, tokenizer="bytes", workers=1, **{rerun: True})
    assert sorted(os.listdir(out / "val")) == theirs


def test_a_stray_validation_shard_is_noticed(source, tmp_path):
    out = tmp_path / "out"
    tm.build(source, out, val=0.3, **OPTIONS)
    shutil.copy(out / "val/val_00000.ds", out / "val/val_00001.ds")
    with pytest.raises(tm.TokenmillError, match=r"val/val_00001\.ds is no part"):
        tm.verify(out)
    shutil.copytree(out / "val", tmp_path / "other/val")
    with pytest.raises(tm.TokenmillError, match="from another build"):
        tm.build(source, tmp_path / "other", **OPTIONS)


def test_the_shards_alone_keep_their_splits(source, tmp_path):
    out, copy = tmp_path / "out", tmp_path / "copy"
    tm.build(source, out, val=0.3, **OPTIONS)
    shutil.copytree(out, copy, ignore=shutil.ignore_patterns("*tokenmill*"))
    for split in ("train", "val"):
        assert documents(tm.open(copy, split=split, tokenizer="bytes")) == documents(
            tm.open(out, split=split)
        )
    assert len(tm.open(copy / "val")) == len(tm.open(out, split="val"))


def test_a_released_dataset_opens_with_a_warning_and_can_be_mended(source, tmp_path, monkeypatch):
    old, new = tmp_path / "old", tmp_path / "new"
    built = as_released(source, old, monkeypatch)
    assert read_by_nanotron(old)[0] == ["train_00000.ds", "val_00000.ds"]
    checked = run("verify", old)
    assert checked.returncode == 0 and "nanotron would train on val_00000.ds" in checked.stderr
    assert tm.convert(old, new).fingerprint == built.fingerprint
    assert documents(tm.open(new, split="val")) == documents(tm.open(old, split="val"))
    tm.build(source, old, val=0.3, overwrite=True, **OPTIONS)
    assert read_by_nanotron(old) == read_by_nanotron(new) == (["train_00000.ds"], built.num_tokens)
