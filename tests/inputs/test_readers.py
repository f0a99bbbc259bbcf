"""Every reader, through read_blocks and Block.decode."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import random
import subprocess
import sys
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenmill import inputs
from tokenmill.core.fields import MISSING, column
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.inputs import base, parquet
from tokenmill.inputs.base import Kind, Reading
from tokenmill.inputs.jsonl import JsonLines

TEXTS = ["plain", 'a "quote", a\ttab; a | bar', "two\r\nlines\n\n", "é \u2028 \x85 😀", " padded "]
VIEWS = [pa.string_view()] if hasattr(pa, "string_view") else []
COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def blocks(name, data, start=0, end=None, forced=None, **options):
    end = len(data) if end is None else end
    kind = inputs.identify(name, forced)
    return inputs.read_blocks(io.BytesIO(data), name, len(data), kind, start, end, Reading(**options))


def read(name, data, cuts=(), forced=None, **options):
    """Each record's text, or its reason for rejection in a tuple, by position."""
    found, before, reading = {}, 0, Reading(**options)
    for start, end in zip([0, *cuts], [*cuts, len(data)]):
        if cuts and name.endswith(("jsonl", "parquet", "txt")) and not data.startswith((b"[", b"{\n")):
            assert inputs.positions_before(io.BytesIO(data), inputs.identify(name), start) == before
        for block in blocks(name, data, start, end, forced, **options):
            records = pickle.loads(pickle.dumps(block)).decode(reading)
            values = column(records.rows, (reading.fields or ["text"])[0])
            for number, value in [*zip(records.numbers, values), *((r[0], r[1:2]) for r in records.rejects)]:
                assert before + number not in found
                found[before + number] = value
            before += records.count
    return dict(sorted(found.items()))


def jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def written(suffix, texts, kind=None):
    rows = [{"id": number, "text": text} for number, text in enumerate(texts)]
    if suffix == "jsonl":
        return jsonl(texts)
    if suffix == "json":
        return json.dumps(rows, indent=1, ensure_ascii=False).encode()
    if suffix in ("csv", "tsv"):
        out = io.StringIO()
        csv.writer(out, delimiter="," if suffix == "csv" else "\t").writerows(
            [["id", "text"], *enumerate(texts)]
        )
        return out.getvalue().encode()
    table, sink = pa.table({"id": range(len(texts)), "text": pa.array(texts, kind)}), io.BytesIO()
    if suffix == "parquet":
        pq.write_table(table, sink, row_group_size=3 if len(texts) < 100 else None)
    else:
        with (pa.ipc.new_file if suffix == "feather" else pa.ipc.new_stream)(sink, table.schema) as writer:
            writer.write_table(table)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a/B.JSONL.GZ", Kind("jsonl", "gzip")),
        ("x.jsonl.shard_00", Kind("jsonl")),
        ("x.ndjson.3.zst", Kind("jsonl", "zstd")),
        ("x.gz.parquet", Kind("parquet")),
        ("x.jsonl.bak", None),
        ("x.csv/json", None),
        ("x.gz", None),
    ],
)
def test_identify(name, kind):
    assert inputs.identify(name) == kind


def test_forced_format():
    assert inputs.identify("x.gz", "tsv-unquoted") == Kind("tsv-unquoted", "gzip")
    with pytest.raises(UsageError, match="parquet"):
        inputs.identify("x", "parqet")


def test_column():
    rows = [{"a.b": 1, "a": {"b": 2}}, {"a": {"b": 2}}, {"a": None}, {"a": 3}, {}]
    assert column(rows, "a.b") == [1, 2, None, MISSING, MISSING]
    assert read("x.jsonl", b'{"a": {"b": "x"}}\n{"a.b": "y"}', fields=("a.b",)) == {0: "x", 1: "y"}


@pytest.mark.parametrize("block_size", [1, 7, 1 << 20])
@pytest.mark.parametrize("compression", [None, *COMPRESS])
@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet", "arrow", "feather"])
def test_text_is_unchanged(suffix, compression, block_size):
    name, data = f"x.{suffix}", written(suffix, TEXTS)
    if compression:
        name, data = f"{name}.{compression}", COMPRESS[compression](data)
    assert list(read(name, data, block_size=block_size).values()) == TEXTS
    assert 0 <= sum(block.progress for block in blocks(name, data, block_size=block_size)) <= len(data)


@pytest.mark.parametrize("compression", COMPRESS)
def test_concatenated_and_damaged_compression(compression):
    name, member = f"x.jsonl.{compression}", COMPRESS[compression](jsonl("abc"))
    assert "".join(read(name, member * 2).values()) == "abcabc"
    for damaged in (member[: len(member) // 2], member + member[:-3], member + b"?" + member[1:], b""):
        with pytest.raises(TokenmillError, match=rf"{name}.*byte \d+"):
            read(name, damaged)


def test_bad_lines_cost_only_themselves():
    lines = [b'\xef\xbb\xbf{"text": "a", "n": NaN}', b"", b'{"text": ', b'{"text": "\xff"}', b"[1]"]
    lines += [b'{"x": ' + b"[" * 100_000, b'{"body": 1}', b'{"text": null, "more": {}}']
    bad = {2: ("bad_json",), 3: ("bad_encoding",), 4: ("not_an_object",), 5: ("too_deep",)}
    assert read("x.jsonl", b"\r\n".join(lines)) == {0: "a", **bad, 6: MISSING, 7: None}
    assert next(blocks("x.jsonl", b"\n".join(lines))).describe(6) == (["body"], '{"body": 1}')


def test_lone_surrogate():
    data = b'{"text": "a\\ud83d"}\n{"text": "\\ud83d\\ude00", "x": "\\ud83d"}\n'
    data += b'{"text": "\\ude00\\ud83d\\u0041"}\n'
    records = next(blocks("x.jsonl", data)).decode(Reading())
    assert column(records.rows, "text") == ["a\ufffd", "😀", "\ufffd\ufffdA"]
    assert records.repaired == {"lone_surrogate": [0, 2]}


@pytest.mark.parametrize("name", ["x.json", "x.jsonl"])
@pytest.mark.parametrize(
    "data", [b'[{"text":"a"},{"text":"b"}]', b'{\n "text": "a"\n}\n{\n "text": "b"\n}', jsonl("ab")]
)
def test_json_layouts(name, data):
    assert read(name, data) == {0: "a", 1: "b"}
    if name == "x.jsonl":
        assert read(name, data, cuts=[5, 20]) == {0: "a", 1: "b"}


@pytest.mark.parametrize("tail", [b"", b",", b', {"text": "b', b' {"text": "b"}]', b"," + b"[" * 100_000])
def test_broken_array(tail):
    with pytest.raises(TokenmillError, match=r"x\.json, line 2, record 2"):
        read("x.json", b'[\n{"text": "a"}' + tail)


@pytest.mark.parametrize("seed", range(25))
def test_any_cut_gives_each_record_once(seed):
    rng = random.Random(seed)
    texts = [f"{number}" + "é" * rng.choice([0, 3, 200]) for number in range(rng.randint(2, 30))]
    files = {"x.txt": "\r\n".join(texts).encode()} | {
        f"x.{s}": written(s, texts) for s in ("jsonl", "parquet")
    }
    for name, data in files.items():
        cuts = sorted(rng.sample(range(1, len(data)), min(len(data) - 1, rng.choice([1, 8, 60]))))
        found = read(name, data, cuts, text_unit="line", block_size=rng.choice([1, 50, 4096]))
        assert found == dict(enumerate(texts))


def test_row_groups_belong_to_their_offsets():
    data = written("parquet", TEXTS)
    second = parquet.row_group_starts(io.BytesIO(data))[1]
    assert [block.decode(Reading()).count for block in blocks("x.parquet", data, second, second + 1)] == [2]


@pytest.mark.parametrize("block_size", [1, 3, 100])
def test_text_units(block_size):
    data = b"a\r\nb\r\n \r\n\r\nc\xc2\x85\n\n\xff"
    bad = {6: ("bad_encoding",)}
    assert read("x.txt", data[:-1], block_size=block_size) == {0: data[:-1].decode()}
    assert read("x.txt", data, text_unit="line", block_size=block_size) == {0: "a", 1: "b", 4: "c\x85", **bad}
    assert read("x.txt", data, text_unit="paragraph", block_size=block_size) == {
        0: "a\nb",
        4: "c\x85",
        **bad,
    }


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
def test_encodings(suffix):
    data = written(suffix, TEXTS).decode().encode("utf-16")
    assert list(read(f"x.{suffix}", data, encoding="utf-16", block_size=5).values()) == TEXTS
    with pytest.raises(TokenmillError, match="--encoding"):
        read(f"x.{suffix}", data)
    data = written(suffix, ["é", "?"]).decode().encode("cp1252").replace(b"?", b"\x81")
    assert list(read(f"x.{suffix}", data, encoding="cp1252").values()) == ["é", ("bad_encoding",)]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b'sep=;\nReport;\n\n ID ; Text \n;\n1;"a;\nb"\n2;c,d\n', {5: "a;\nb", 7: "c,d"}),
        (b'id, text\n1, a\n2, "b,\nc"\n', {1: "a", 2: "b,\nc"}),
        (b"id|text\r1|a\r2|b", {1: "a", 2: "b"}),
        (b'text\n""\n5" nail\n' + b'"' + b"x" * 200_000 + b'"', {1: "", 2: '5" nail', 3: "x" * 200_000}),
        (b'id,text\n1\n2,a,b\n3,"a"b\n4,d\n5,"e\n', dict.fromkeys((1, 2, 3, 5), ("bad_row",)) | {4: "d"}),
    ],
    ids=["spreadsheet", "typed", "macintosh", "one column", "bad rows"],
)
def test_csv(data, expected):
    assert read("x.csv", data) == read("x.csv", data, block_size=64) == expected


def test_csv_header():
    with pytest.raises(TokenmillError, match=r"'kind', 'body'.*--text-key"):
        read("x.csv", b"kind,body\ntext,a\nimage,b\n")
    with pytest.raises(TokenmillError, match="two columns"):
        read("x.csv", b"text,text\na,b\n")
    assert read("x.tsv", b'text\tid\n"a\t1\n', forced="tsv-unquoted") == {1: '"a'}
    whole = Reading(fields=None, required=("messages", "prompt"))
    block = next(blocks("x.csv", b"Title\nPrompt,n\na,1\n", **vars(whole)))
    assert block.decode(whole).rows == [{"prompt": "a", "n": "1"}]


def test_too_large(monkeypatch):
    monkeypatch.setattr(base, "MAX_RECORD", 1000)
    texts, refused = ["a", "x" * 5000, "b"], ("too_large",)
    for suffix in ("jsonl", "parquet", "arrow"):
        assert read(f"x.{suffix}", written(suffix, texts), block_size=64) == {0: "a", 1: refused, 2: "b"}
    data = b"a\n\n" + b"x\n" * 2000 + b"\nb"
    assert read("x.txt", data, text_unit="paragraph", block_size=64) == {0: "a", 2: refused, 2003: "b"}
    assert "--text-unit line" in next(blocks("x.txt", data)).decode(Reading()).rejects[0].detail
    for suffix in ("json", "csv"):
        with pytest.raises(TokenmillError, match="is over"):
            read(f"x.{suffix}", written(suffix, ["a", "x\n" * 5000]), block_size=64)


def test_too_large_is_refused_before_its_end(monkeypatch):
    monkeypatch.setattr(base, "MAX_RECORD", 1 << 17)
    file, reading = io.BytesIO(b"x" * (1 << 22)), Reading(block_size=1 << 12)
    block = next(inputs.read_blocks(file, "x", 1 << 22, Kind("jsonl"), 0, 1 << 22, reading))
    assert block.decode(reading).rejects[0].reason == "too_large"
    assert file.tell() < 1 << 18


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "feather"])
class TestColumnar:
    @pytest.mark.parametrize(
        "kind", [pa.binary(), pa.large_string(), *VIEWS, pa.dictionary(pa.int32(), pa.string())]
    )
    def test_blocks_hold_only_their_rows(self, suffix, kind):
        texts = [f"{number % 50}" * 5000 for number in range(300)]
        name, data = f"x.{suffix}", written(suffix, texts, kind)
        assert list(read(name, data, block_size=30_000).values()) == texts
        assert max(len(pickle.dumps(block)) for block in blocks(name, data, block_size=30_000)) < 70_000

    @pytest.mark.parametrize("kind", [*VIEWS, pa.dictionary(pa.int32(), pa.string())])
    def test_blocks_of_nested_values_hold_only_their_rows(self, suffix, kind):
        chats = [[{"content": f"{number % 50}" * 5000}] if number % 7 else None for number in range(300)]
        if suffix == "parquet" and kind in VIEWS:  # which Arrow cannot write there
            kind = pa.dictionary(pa.int8(), pa.string())
        name, data = f"x.{suffix}", written(suffix, chats, pa.list_(pa.struct({"content": kind})))
        assert list(read(name, data, block_size=30_000).values()) == chats
        assert max(len(pickle.dumps(block)) for block in blocks(name, data, block_size=30_000)) < 70_000

    def test_bad_utf8(self, suffix):
        for values in (pa.array([b"a", b"\xff"]), pa.array([b"a", b"\xff"]).view(pa.string())):
            assert read(f"x.{suffix}", written(suffix, values)) == {0: "a", 1: ("bad_encoding",)}

    def test_missing_column(self, suffix):
        name, data = f"x.{suffix}", written(suffix, ["a", "b"])
        assert read(name, data, fields=("body",)) == {0: MISSING, 1: MISSING}
        assert next(blocks(name, data, fields=("body",))).describe(0)[0] == ["id", "text"]
        whole = replace(Reading(), fields=None)
        assert next(blocks(name, data, fields=None)).decode(whole).rows[0] == {"id": 0, "text": "a"}

    def test_damage(self, suffix):
        data = written(suffix, TEXTS)
        for damaged in (data[:-40], b"", jsonl(TEXTS)):
            with pytest.raises(TokenmillError, match=f"x.{suffix}"):
                read(f"x.{suffix}", damaged)


@pytest.mark.parametrize(("suffix", "heavy"), [("parquet", "True"), ("jsonl", "False")])
def test_early_stop_and_lazy_imports(tmp_path, suffix, heavy):
    path = tmp_path / f"x.{suffix}"
    path.write_bytes(written(suffix, [f"row {number}" for number in range(100_000)]))
    script = """
import os, sys
from tokenmill.inputs import identify, read_blocks
from tokenmill.inputs.base import Reading
name = sys.argv[1]
size = os.path.getsize(name)
blocks = read_blocks(open(name, "rb"), name, size, identify(name), 0, size, Reading())
print(next(blocks).decode(Reading()).rows[0]["text"], bool({"pyarrow", "isal"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True)
    assert done.stdout == f"row 0 {heavy}\n"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([b'{"text":"a"}{"text":"b"}', b"", b'{"text":"c"}'], {0: ("bad_json",), 2: "c"}),
        ([b'{"text":"a"}{"text":"b"}', b'{"text":', b'"c"}'], dict.fromkeys(range(3), ("bad_json",))),
        ([b'{"text":"a"}{"text":"b"}', b'{"text":"c"}'], {0: ("bad_json",), 1: "c"}),
        ([b'{"x":"}', b'{","text":"a"}{"text":"b"}'], dict.fromkeys(range(2), ("bad_json",))),
    ],
)
@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_a_line_is_one_record_however_many_values_the_block_holds(lines, expected, end):
    records = JsonLines(0, end.join([*lines, b""])).decode(Reading())
    found = {number: row["text"] for number, row in zip(records.numbers, records.rows)}
    assert found | {reject.number: (reject.reason,) for reject in records.rejects} == expected


def test_an_abridged_block_still_describes_each_line():
    data = b'{"text":"a"}\n\n{"text":"' + b"b" * (17 << 20) + b'"}\n{"text":"c"}'
    block = JsonLines(len(data), data)
    block.abridge()
    assert len(block.data) < 1 << 17
    starts = [block.describe(number)[1][:12] for number in range(4)]
    assert starts == ['{"text":"a"}', "", '{"text":"bbb', '{"text":"c"}']
