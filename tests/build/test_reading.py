"""Files of every kind, through a whole build."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import resource
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from read_back import documents
from run_command import COMMAND, run
from sample_data import texts, write_jsonl

import tokenmill as tm

PACK = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}
FIRST_RECORD = {"jsonl": 1, "json": 1, "parquet": 1, "arrow": 1, "csv": 2, "tsv": 2, "txt": 1}


def serialized(format, items):
    rows = [{"id": number, "text": text} for number, text in enumerate(items)]
    if format in ("parquet", "arrow"):
        sink, table = io.BytesIO(), pa.Table.from_pylist(rows)
        if format == "parquet":
            pq.write_table(table, sink, row_group_size=25)
        else:
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table, 25)
        return sink.getvalue()
    if format in ("csv", "tsv"):
        out = io.StringIO()
        csv.writer(out, "excel" if format == "csv" else "excel-tab").writerows(
            [("id", "text"), *enumerate(items)]
        )
        return out.getvalue().encode()
    if format == "json":
        return json.dumps(rows, indent=1).encode()
    return "\n".join(items if format == "txt" else map(json.dumps, rows)).encode()


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(inputs, output="out", **options):
    return tm.build(inputs, output, tokenizer="bytes", workers=2, **options)


def save(name, data):
    Path(name).write_bytes(data)
    return name


def origins(dataset):
    return [(Path(origin.file).name, origin.record) for origin in map(dataset.origin, range(len(dataset)))]


def rejected(dataset):
    lines = map(json.loads, Path(dataset.summary()["rejected"]).read_text().splitlines())
    return [(Path(line["file"]).name, line["record"], line["reason"]) for line in lines]


@pytest.mark.parametrize("suffix", PACK)
@pytest.mark.parametrize("format", FIRST_RECORD)
def test_every_record_arrives_once_with_its_origin(format, suffix):
    items, first = texts(150), FIRST_RECORD[format]
    items[120] = ""
    names = [save(f"{stem}.{format}{suffix}", PACK[suffix](serialized(format, items))) for stem in "ab"]
    dataset = build(names, piece_size="4KiB", text_unit="line")
    assert documents(dataset) == [text for text in items if text] * 2
    assert origins(dataset) == [(name, n + first) for name in names for n in range(150) if n != 120]
    assert len(dataset._split.shards) > (1 if format == "parquet" and suffix else 2)
    if format != "txt":  # where a blank line is no record
        assert rejected(dataset) == [(name, 120 + first, "empty") for name in names]
    assert tm.verify("out")["ok"]


@pytest.mark.parametrize("suffix", list(PACK)[1:])
def test_joined_streams_are_read_and_a_cut_one_is_refused(suffix):
    whole = PACK[suffix](serialized("jsonl", texts(3)) + b"\n")
    assert documents(build(save(f"a.jsonl{suffix}", whole * 2))) == texts(3) * 2
    with pytest.raises(tm.TokenmillError, match=r"b\.jsonl.*cut short by byte"):
        build(save(f"b.jsonl{suffix}", whole[: len(whole) // 2]), "cut", max_bad="100%")


def test_false_line_ends_and_lone_surrogates():
    lines = ['\ufeff{"text": "a\u2028b\x85c"}', r'{"text": "\ud83d"}', r'{"text": "\ud83d\ude00"}']
    dataset = build(save("a.jsonl", "\r\n".join(lines).encode()))
    assert documents(dataset) == ["a\u2028b\x85c", "\ufffd", "😀"]
    assert dataset.summary()["records"]["repaired"] == {"lone_surrogate": 1}


@pytest.mark.parametrize("piece_size", [4, None])
@pytest.mark.parametrize(
    ("data", "unit", "expected"),
    [
        (b"a\rb\r\rc\r", "line", {1: "a", 2: "b", 4: "c"}),
        (b"a\rb\r\rc\r", "paragraph", {1: "a\nb", 4: "c"}),
        (b"a\rb\r", "file", {1: "a\rb\r"}),
        (b"10%\r20%\nb\n", "line", {1: "10%\r20%", 2: "b"}),
    ],
)
def test_cr_ends_lines_only_where_nothing_else_does(data, unit, expected, piece_size):
    dataset = build(save("a.txt", data), text_unit=unit, piece_size=piece_size)
    assert dict(zip((record for _, record in origins(dataset)), documents(dataset))) == expected


@pytest.mark.parametrize("format", ["jsonl", "json", "csv"])
def test_records_with_cr_line_ends(format):
    data = b"\r".join(serialized(format, texts(30)).splitlines())
    assert documents(build(save(f"a.{format}", data), piece_size="1KiB")) == texts(30)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("line", "reason", "advice"),
    [
        (b'{"text": "cut', "bad_json", "one JSON object a line"),
        (b'{"text": "\xff"}', "bad_encoding", "--encoding"),
        (b'{"body": "a", "id": 1}', "missing_field", "body, id"),
        (b'{"text": 7}', "not_text", "--text-key"),
        (b"[1]", "not_an_object", "not a JSON object"),
    ],
)
def test_a_bad_record_in_a_late_piece_is_named(line, reason, advice, suffix):
    lines = serialized("jsonl", texts(150)).split(b"\n")
    name = save(f"a.jsonl{suffix}", PACK[suffix](b"\n".join([*lines[:129], line, *lines[129:]])))
    result = run("build", name, "-o", "out", "--tokenizer", "bytes", "--piece-size", "4KiB")
    assert result.returncode == 1
    assert all(part in result.stderr for part in (f"{name}, line 130:", advice, "--max-bad"))
    assert not Path("out/tokenmill.json").exists()
    dataset = build(name, piece_size="4KiB", max_bad=1)
    assert (documents(dataset), rejected(dataset)) == (texts(150), [(name, 130, reason)])


@pytest.mark.parametrize(("limit", "status"), [("3", 1), ("4", 0), ("3.9%", 1), ("4%", 0)])
def test_max_bad_counts_over_all_pieces(limit, status):
    write_jsonl(Path("a.jsonl"), [text if n % 25 else {} for n, text in enumerate(texts(100))])
    result = run("build", "a.jsonl", "-o", "out", "--tokenizer=bytes", "--piece-size=1k", "--max-bad", limit)
    assert result.returncode == status
    assert (f"more than --max-bad {limit}" in result.stderr) == bool(status)


def test_empty_records_are_counted_but_are_not_enough():
    empty = [{"text": None}, ""]
    records = build(write_jsonl(Path("a.jsonl"), [*empty, "a"])).summary()["records"]
    assert records == {"read": 3, "written": 1, "dropped": {"empty": 2}, "repaired": {}}
    with pytest.raises(tm.TokenmillError, match="2 empty"):
        build(write_jsonl(Path("b.jsonl"), empty), "none")


def test_schema_drift_and_a_nested_key():
    for name, extra in (("a", None), ("b", {"x": 1})):
        pq.write_table(pa.Table.from_pylist([{"doc": {"body": name}, "meta": extra}]), f"{name}.parquet")
    write_jsonl(Path("c.jsonl"), [{"doc": {"body": "c"}, "more": [1]}])
    assert documents(build(".", text_key="doc.body")) == ["a", "b", "c"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_must_be_named(encoding):
    name = save("a.csv", "text\r\ncafé\r\n".encode(encoding))
    with pytest.raises(tm.TokenmillError, match="--encoding"):
        build(name, "refused")
    assert documents(build(name, encoding=encoding)) == ["café"]


def test_a_folder_is_read_by_name_without_what_lies_beside_the_data():
    for name in ("b.jsonl", "a/z.jsonl", "a/y.jsonl", ".cache/x.jsonl", "README.txt", "dataset_info.json"):
        write_jsonl(Path("in", name), [name])
    expected = ["a/y.jsonl", "a/z.jsonl", "b.jsonl"]
    assert documents(build("in", "in/earlier")) == expected
    for number, inputs in enumerate(["in", "in/*", "in/**", "in/**/*.json*", ["in/a", "in"]]):
        assert documents(build(inputs, f"out{number}")) == expected
    assert documents(build(["in/b.jsonl", "in/a"])) == ["b.jsonl", *expected[:2]]


@pytest.mark.parametrize(
    ("source", "message"),
    [("*.csv", "no data files"), ("b.jsonl", "does not exist"), ("a.dat", "--input-format")],
)
def test_inputs_that_give_nothing_are_refused(source, message):
    write_jsonl(Path("a.dat"), ["a"])
    with pytest.raises(tm.TokenmillError, match=message):
        build(source)
    assert documents(build("a.dat", input_format="jsonl")) == ["a"]


def test_many_small_files_and_a_line_longer_than_a_piece():
    items = [*texts(200), "long " * 20_000]
    for number, text in enumerate(items):
        write_jsonl(Path(f"in/{number:03}.jsonl"), [text])
    dataset = build("in", piece_size="64KiB")
    assert documents(dataset) == items
    assert origins(dataset) == [(f"{number:03}.jsonl", 1) for number in range(201)]


def refusal_under_a_cap(name):
    """RLIMIT_DATA counts what is allocated, and leaves out the libraries."""
    result = subprocess.run(
        [*COMMAND, "build", name, "-o", "out", "--tokenizer", "bytes", "--workers", "1"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (480 << 20,) * 2),
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    return result.stderr


@pytest.mark.parametrize(
    ("name", "head", "filler", "place"),
    [
        ("a.jsonl.gz", b'{"text": "a"}\n{"text": "', b"a", "line 2"),
        ("a.json.gz", b'[{"text": "a"}, {"text": "', b"a" * 1022 + b"\\n", "line 1, record 2"),
        ("a.json.gz", b'{\n"data": [', b'{"text": "%s"},' % (b"a" * 1011), "line 1, record 1"),
        ("a.csv.gz", b'text\na\n"', b"a" * 1023 + b"\n", "line 3"),
        ("a.txt.gz", b"", b"a", "line 1"),
    ],
    ids=["jsonl", "json", "json-wrapper", "csv", "text"],
)
def test_an_endless_record_is_refused_in_bounded_memory(name, head, filler, place):
    save(name, gzip.compress(head) + gzip.compress(filler * ((1 << 20) // len(filler))) * 1024)
    assert f"{name}, {place}: The record is over 256 MiB" in refusal_under_a_cap(name)


@pytest.mark.parametrize("field", ["text", "unused"])
@pytest.mark.parametrize(("name", "frame"), [("a.jsonl", "%s\n"), ("a.json", "[%s]")])
def test_absurd_nesting_is_refused(name, frame, field):
    save(name, (frame % f'{{"{field}": {"[" * 10**6}{"]" * 10**6}}}').encode())
    assert " 1: The record is nested too deeply" in refusal_under_a_cap(name)
