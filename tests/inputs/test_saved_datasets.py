"""What `datasets` saves is read as `datasets` reads it."""

import shutil

import byte_chats
import datasets
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from read_back import documents

import tokenmill as tm
from tokenmill.inputs import read_blocks
from tokenmill.inputs.base import Kind, Reading


def built(source, out, **options):
    return documents(tm.build(source, out, tokenizer="bytes", eos=False, workers=1, **options))


def rows(path, format):
    size, reading = path.stat().st_size, Reading(fields=None)
    with path.open("rb") as file:
        blocks = list(read_blocks(file, path.name, size, Kind(format), 0, size, reading))
    return [row for block in blocks for row in block.decode(reading).rows]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    datasets.Dataset.from_dict({"text": list("abcdef")}).save_to_disk(root / "one", num_shards=3)
    one = datasets.load_from_disk(root / "one")
    changed = one.map(lambda row: {"n": 1}).shuffle(1).select(range(5)).filter(lambda row: row["text"] != "c")
    changed.save_to_disk(root / "changed")
    held_out = datasets.Dataset.from_dict({"text": ["held out"]})
    datasets.DatasetDict(train=one, test=held_out).save_to_disk(root / "both")
    datasets.load_from_disk(root / "both").shuffle(2)
    assert list(root.glob("one/cache-*")) and list(root.glob("both/train/cache-*"))
    return root


@pytest.mark.parametrize("name", ["one", "changed", "both/test"])
def test_only_the_listed_files_are_read(root, tmp_path, caplog, name):
    assert built(root / name, tmp_path) == list(datasets.load_from_disk(root / name)["text"])
    assert not caplog.text


@pytest.mark.parametrize("where", ["local", "remote", "archive"])
def test_the_training_split_is_the_default(root, tmp_path, caplog, where):
    source = str(root / "both")
    if where == "remote":
        fsspec.filesystem("memory").put(source, source := f"memory://{tmp_path.name}/both", recursive=True)
    elif where == "archive":
        source = shutil.make_archive(tmp_path / "both", "gztar", source)
    assert built(source, tmp_path / "a") == list("abcdef")
    assert "and not: test" in caplog.text
    for _ in range(2):
        assert built(source, tmp_path / "b", hub_split="test") == ["held out"]


def test_refusals(root, tmp_path):
    with pytest.raises(tm.TokenmillError, match="has no split 'dev'"):
        built(root / "both", tmp_path / "a", hub_split="dev")
    with pytest.raises(tm.TokenmillError, match="--hub-split chooses"):
        built(root / "one", tmp_path / "a", hub_split="test")
    shutil.copytree(root / "one", tmp_path / "cut", ignore=shutil.ignore_patterns("data-00001*"))
    with pytest.raises(tm.TokenmillError, match=r"data-00001-of-00003\.arrow is missing"):
        built(tmp_path / "cut", tmp_path / "a")


def test_json_columns_at_any_depth(tmp_path):
    json = datasets.Json()
    features = datasets.Features(
        meta=json, items=datasets.List(json), deep={"in": datasets.List({"x": json})}
    )
    records = [
        {"meta": {"body": "é", "n": None}, "items": [{"a": 1}, [2]], "deep": {"in": [{"x": {"y": [1.5]}}]}},
        {"meta": {"body": "b"}, "items": [], "deep": {"in": [{"x": None}]}},
    ]
    data = datasets.Dataset.from_list(records, features=features)
    data.save_to_disk(tmp_path / "saved")
    data.to_parquet(tmp_path / "a.parquet")
    assert list(datasets.load_from_disk(tmp_path / "saved")) == records
    assert rows(next(tmp_path.glob("saved/*.arrow")), "arrow") == records
    assert rows(tmp_path / "a.parquet", "parquet") == records
    assert built(tmp_path / "saved", tmp_path / "out", text_key="meta.body") == ["é", "b"]


def test_parquets_own_json_type_and_a_bad_value(tmp_path):
    column = pa.array(['"a"', "{", r'"\ud83d"', '"b"'], pa.json_())
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(tm.TokenmillError, match="row 2: A value cannot be read"):
        built(tmp_path / "a.parquet", tmp_path / "a")
    assert built(tmp_path / "a.parquet", tmp_path / "b", max_bad=2) == ["a", "b"]


def test_a_null_that_json_holds_reaches_the_template(tmp_path):
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": None}}}
    records = [
        {"messages": [*byte_chats.turns("q"), {"role": "assistant", "content": "", "tool_calls": [call]}]}
    ]
    features = datasets.Features(messages=datasets.List(datasets.Json()))
    datasets.Dataset.from_list(records, features=features).save_to_disk(tmp_path / "saved")
    found = byte_chats.chats(byte_chats.build(tmp_path / "a", tmp_path / "saved"))
    assert found == byte_chats.chats(byte_chats.build(tmp_path, records)) and '"x": null' in found[0]
