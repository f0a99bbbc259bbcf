"""Files that were joined, titled, cut or saved oddly give the clean result, or a message that names the cause."""

import codecs
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from read_back import documents

import tokenmill as tm
from tokenmill.inputs import read_blocks
from tokenmill.inputs.base import Kind, Reading


def built(folder, files, **options):
    (folder / "in").mkdir()
    for name, data in files.items():
        (folder / "in" / name).parent.mkdir(exist_ok=True)
        (folder / "in" / name).write_bytes(data)
    return documents(
        tm.build(folder / "in", folder / "out", tokenizer="bytes", eos=False, workers=1, **options)
    )


def saved(table, suffix="arrow"):
    sink = io.BytesIO()
    if suffix == "parquet":
        pq.write_table(table, sink)
    else:
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=1)
    return sink.getvalue()


STREAM = saved(pa.table({"text": ["a", "b"]}))
TWINS = pa.table([["a"], ["b"]], names=["text", "text"])
BOM = codecs.BOM_UTF8
# A frame of one raw byte whose header asks for a window of 2 GiB, as `zstd --long=31` writes from a pipe.
LONG_WINDOW = bytes.fromhex("28b52ffd 00 a8 090000") + b"a"


def test_data_is_not_taken_for_a_licence(tmp_path, caplog):
    data = ["LICENSE.jsonl", "notice.jsonl", "readme.ndjson", "state.json"]
    others = [
        "README",
        "README.zh-CN.md",
        "LICENSE-MIT.txt",
        "COPYING.LESSER",
        "licence.txt",
        "x/dataset_info.json",
        "x/state.json",
    ]
    files = {name: b'{"text": "%s"}' % name.encode() for name in data + others}
    assert built(tmp_path, files | {"license-plates.txt": b"plates"}) == [data[0], "plates", *data[1:]]
    assert "Not reading 2 files" in caplog.text


@pytest.mark.parametrize(
    ("name", "data", "options", "expected"),
    [
        ("a.csv", b"id,text\n1,a\n" + BOM + b"id,text\r\n2,b\r\n", {}, ["a", "b"]),
        ("a.csv", b"text\na\ntext\n", {}, ["a", "text"]),
        ("a.csv", b",text,type\n0,a,text\n1,text,text\n", {}, ["a", "text"]),
        ("a.csv", b"text,type,\na,text,\n", {}, ["a"]),
        ("a.txt", BOM + b"a\n" + BOM + b"b\n", {"text_unit": "line"}, ["a", "b"]),
        ("a.txt", b"a\r\nb\r\n\r\nc\r\n", {"text_unit": "paragraph"}, ["a\nb", "c"]),
        ("a.txt", b"a\r\nb\r\n", {}, ["a\r\nb\r\n"]),
        ("a.arrow", STREAM, {}, ["a", "b"]),
        ("a.txt.zst", LONG_WINDOW, {}, ["a"]),
    ],
)
def test_read_cleanly(tmp_path, caplog, name, data, options, expected):
    assert built(tmp_path, {name: data}, **options) == expected
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "data", "options", "words"),
    [
        ("a.csv", b"Text,\nid,text\n1,a\n", {}, "line 1 and line 2 both look like the header"),
        ("a.csv", b"Field:,text,\nDate:,2024,\ntext,id,s\nhi,1,2\n", {}, "line 1 and line 3 both"),
        ("a.csv", b"Reviews, all regions\nid,text\n1,a\n", {}, "If line 2 is the header, remove the title"),
        ("a.txt", BOM + "café".encode(), {"encoding": "cp1252"}, "byte-order mark"),
        ("a.arrow", STREAM * 2, {}, "goes on after its end mark"),
        ("a.feather", b"FEA1" + bytes(40), {}, "version 1 of Feather"),
        ("a.arrow", saved(TWINS), {}, "two columns are named 'text'"),
        ("a.parquet", saved(TWINS, "parquet"), {}, "two columns are named 'text'"),
        ("a.parquet", saved(pa.table({}), "parquet"), {}, "no record in the input"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_refused_with_the_cause(tmp_path, name, data, options, words):
    with pytest.raises(tm.TokenmillError, match=words):
        built(tmp_path, {name: data}, **options)


def test_a_stream_cut_between_batches_is_warned_of(tmp_path, caplog):
    first_batch = len(saved(pa.table({"text": ["a"]}))) - 8
    assert built(tmp_path, {"a.arrow": STREAM[:first_batch]}) == ["a"]
    assert "no end mark" in caplog.text


def test_a_large_dictionary_does_not_shrink_the_blocks():
    texts = pa.array([f"{number:1000}" for number in range(3000)]).dictionary_encode()
    data = saved(pa.table({"text": texts}), "parquet")
    blocks = read_blocks(io.BytesIO(data), "a", len(data), Kind("parquet"), 0, len(data), Reading())
    assert len(list(blocks)) < 30
