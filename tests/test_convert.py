"""Merging and refusing. Each format's way there and back is in tests/formats."""

import json

import pytest
import tiny_tokenizers
from read_back import documents
from run_command import run
from sample_data import texts, write_jsonl

import tokenmill as tm
from tokenmill.shards.formats import FORMATS


@pytest.fixture
def sources(tmp_path):
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", texts(30, seed)) for seed, name in enumerate("ab")]
    for path in paths:
        tm.build(path, path.with_suffix(""), tokenizer="bytes", piece_size="2KiB", workers=1)
    return paths


def origins(dataset):
    return {dataset.text(n): dataset.origin(n) for n in range(len(dataset))}


@pytest.mark.parametrize("format", sorted(FORMATS))
def test_merging_equals_one_build(tmp_path, sources, format):
    options = {"format": format, "shard_tokens": 3000, "workers": 1}
    one = tm.build(sources, tmp_path / "one", tokenizer="bytes", eos=True, **options)
    merged = tm.convert([tmp_path / "a", tmp_path / "b"], tmp_path / "merged", **options)
    assert (merged.fingerprint, merged.records, origins(merged)) == (
        one.fingerprint,
        one.records,
        origins(one),
    )
    shards = [
        {p.name: p.read_bytes() for p in (tmp_path / name).glob("train_*")} for name in ("one", "merged")
    ]
    assert shards[0] == shards[1] != {}


def test_origins_survive_one_conversion_after_another(tmp_path, sources):
    tm.convert(tmp_path / "b", tmp_path / "c", shuffle=True, format="parquet")
    merged = tm.convert([tmp_path / "a", tmp_path / "c"], tmp_path / "d", shuffle=True)
    assert origins(merged) == {
        text: (str(path), n) for seed, path in enumerate(sources) for n, text in enumerate(texts(30, seed), 1)
    }


def test_different_tokenizers_are_refused_naming_both(tmp_path, sources):
    tm.build(sources[0], tmp_path / "c", tokenizer=tiny_tokenizers.train("qwen", tmp_path / "qwen"))
    result = run("convert", tmp_path / "a", tmp_path / "c", "-o", tmp_path / "out")
    assert result.returncode == 1 and "bytes" in result.stderr and "qwen" in result.stderr
    assert not (tmp_path / "out").exists()


def test_two_versions_of_one_vocabulary_keep_the_first(tmp_path, sources):
    folder = tiny_tokenizers.train("qwen", tmp_path / "qwen")
    first = tm.build(sources[0], tmp_path / "c", tokenizer=folder)
    changed = json.loads((folder / "tokenizer.json").read_text()) | {"normalizer": None}
    (folder / "tokenizer.json").write_text(json.dumps(changed))
    tm.build(sources[1], tmp_path / "d", tokenizer=folder)
    tm.convert([tmp_path / name for name in "cdc"], tmp_path / "out")
    assert tm.verify(tmp_path / "out")["tokenizer"]["hash"] == first._split.contents.tokenizer.hash


def test_an_input_is_never_the_output(tmp_path, sources):
    assert run("convert", tmp_path / "a", "-o", tmp_path / "a", "--overwrite").returncode == 2
    assert documents(tm.open(tmp_path / "a")) == texts(30)


def test_dedup_does_not_drop_a_validation_split(tmp_path, sources):
    tm.build(sources[0], tmp_path / "held", tokenizer="bytes", val=0.3)
    tm.convert([tmp_path / "a", tmp_path / "held"], tmp_path / "both", dedup=True)
    for split in ("train", "val"):
        held, both = (tm.open(tmp_path / name, split=split) for name in ("held", "both"))
        assert documents(both) == documents(held)


def test_the_versions_that_made_the_ids_are_merged(tmp_path, sources):
    for name, versions in [("a", {"tokenizers": "0.1", "jinja2": "3.0"}), ("b", {"tokenizers": "0.2"})]:
        manifest = json.loads((path := tmp_path / name / "tokenmill.json").read_text())
        del manifest["seal"]  # As in the first release, so that the edit is not damage.
        path.write_text(json.dumps(manifest | {"versions": versions}))
    merged = tm.convert([tmp_path / name for name in "aba"], tmp_path / "merged", workers=1)
    assert merged._split.manifest.versions == {
        "tokenmill": tm.__version__,
        "tokenizers": "0.1, 0.2",
        "jinja2": "3.0",
    }
