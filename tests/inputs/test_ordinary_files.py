"""Files that people have every day: WET, tables with no header, WebDataset, and Arrow from Polars."""

import gzip
import io
import json
import tarfile

import pyarrow as pa
import pytest
from run_command import run
from warcio.warcwriter import WARCWriter

import tokenmill as tm

PAGES = {"http://a.example/": "Grüße\r\n\r\nWARC/1.0\nis only text", "http://b.example/": "Second page\n"}


def build(source, *options):
    output = source.parent / "out"
    return run("build", source, "-o", output, "--tokenizer", "bytes", "--workers", 1, *options)


def built(source, *options):
    result = build(source, *options)
    assert result.returncode == 0, result.stderr
    return tm.open(source.parent / "out")


def texts(dataset):
    return [dataset.text(number) for number in range(len(dataset))]


def refusal(source, *options):
    result = build(source, *options)
    assert result.returncode
    return " ".join(result.stderr.split())


def warc(kind="conversion", compressed=False):
    writer = WARCWriter(out := io.BytesIO(), gzip=compressed)
    writer.write_record(writer.create_warcinfo_record("crawl", {"isPartOf": "a crawl"}))
    for url, text in PAGES.items():
        payload = io.BytesIO((b"HTTP/1.1 200 OK\r\n\r\n" if kind == "response" else b"") + text.encode())
        headers = {"WARC-Date": "2024-02-03T04:05:06Z"}
        writer.write_record(writer.create_warc_record(url, kind, payload, warc_headers_dict=headers))
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.warc.wet.gz", warc(compressed=True)), ("a.wet", warc()), ("a.warc.gz", gzip.compress(warc()))],
    ids=["by record", "plain", "gzipped whole"],
)
def test_each_page_of_a_wet_file_is_a_document(tmp_path, name, data):
    (source := tmp_path / name).write_bytes(data)
    dataset = built(source, "--keep", "url,date", "--where", "date >= '2024-02-01'")
    assert texts(dataset) == list(PAGES.values())
    assert dataset.table(["url", "date", "record"]).to_pylist() == [
        {"url": url, "date": "2024-02-03T04:05:06Z", "record": number} for number, url in enumerate(PAGES, 1)
    ]


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("a.warc.gz", warc("response", compressed=True), [], "raw HTML"),
        ("a.wet.gz", warc(compressed=True), ["--input-format", "text"], "--input-format wet"),
        ("a.wet", warc()[:-8], [], "cut short"),
        ("a.wet", warc()[:-200], [], "cut short"),
        ("a.wet", b"Some text\n", [], "not WET"),
        ("wiki_00", b'<doc id="1" url="u" title="A">\nA\n</doc>\n', ["--input-format", "text"], "--json"),
        ("wiki.txt", b'<doc id="1" revid="2" url="u" title="A">\nA\n</doc>\n', [], "wikiextractor"),
    ],
    ids=["html", "as text", "cut in a page", "cut in a header", "other", "wiki", "wiki as txt"],
)
def test_markup_and_damage_are_refused_by_what_they_are(tmp_path, name, data, options, message):
    (source := tmp_path / name).write_bytes(data)
    assert message in refusal(source, *options)


@pytest.mark.parametrize(
    ("content", "header"),
    [
        ('0,first\n1,"second, too"\n', "id,text"),
        ("0;first\n1;second, too\n", "id,text"),
        ('0, first\r\n1, "second, too"\r\n', "id,text"),
        ('0, first, 2\n1, "second, too", 3\n', "id,text,n"),
        ("sep=|\n0|first\n1|second, too\n", "id,text"),
        ('ID,Text\n0,first\n1,"second, too"\n', "id,text"),
        ('first\n"second, too"\n', "text"),
    ],
)
def test_header_names_the_columns(tmp_path, content, header):
    (source := tmp_path / "a.csv").write_bytes(content.encode())
    assert texts(built(source, "--header", header)) == ["first", "second, too"]


def test_a_number_in_the_first_row_is_not_taken_for_a_name(tmp_path):
    (source := tmp_path / "a.csv").write_text("first,0\nsecond,1\n")
    assert "--header" in refusal(source, "--text-key", "0")
    assert "--header" in refusal(source)
    assert "has no column 'text'" in refusal(source, "--header", "a,b")
    assert texts(built(source, "--header", "0,1", "--text-key", "0")) == ["first", "second"]
    result = run("decontaminate", tmp_path / "out", "--benchmark", source, "--key", "0")
    assert result.returncode
    assert "looks like a value" in " ".join(result.stderr.split())


def test_the_numbers_that_pandas_writes_are_a_header(tmp_path):
    (source := tmp_path / "a.csv").write_text(",0,1\n0,first,x\n1,second,y\n")
    assert texts(built(source, "--text-key", "0")) == ["first", "second"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_dictionary_of_views_is_read(tmp_path, nested):
    names = pa.array(["en", "a name that is too long to be inline"], pa.string_view())
    language = pa.DictionaryArray.from_arrays(pa.array([1, None, 0], pa.uint32()), names)
    if nested:
        language = pa.LargeListArray.from_arrays([0, 1, 2, 3], language)
    table = pa.table({"text": pa.array(["a", "b", "c"], pa.string_view()), "language": language})
    with pa.ipc.new_file(source := tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    kept = built(source, "--keep", "language").table(["language"])
    assert kept["language"].to_pylist() == language.to_pylist()


def tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as archive:
        for name, content in members.items():
            data = content.encode() if isinstance(content, str) else content
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return path


@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
def test_a_webdataset_sample_is_one_record(tmp_path, name):
    members = {
        "README.txt": "About",
        "0.txt": "first",
        "0.json": json.dumps({"id": 7, "meta": {"language": "en"}}, indent=2),
        "1.json": '{"id": 8}',
        "._1.json": b"\0\5",
        "2.txt": "alone",
        "1.jpg": b"\xff\xd8",
        "1.txt.gz": gzip.compress(b"second"),
    }
    dataset = built(tar(tmp_path / name, members), "--keep", "id,language=meta.language")
    assert texts(dataset) == ["first", "second", "alone"]
    assert dataset.table(["id", "language", "record"]).to_pydict() == {
        "id": [7, 8, None],
        "language": ["en", None, None],
        "record": [1, 2, 3],
    }


def test_a_sample_with_bad_json_is_named(tmp_path):
    source = tar(tmp_path / "a.tar", {"0.txt": "a", "0.json": "{}", "1.txt": "b", "1.json": '{"id": '})
    assert "sample 2: 1.json" in refusal(source)


def test_json_with_a_longer_suffix_belongs_to_its_sample(tmp_path):
    members = {
        "d.1/0.meta.json": '{"id": 7}',
        "d.1/0.txt": "first",
        "d.1/0.json": '{"score": 2}',
        "1.txt": "second",
        "1.meta.json": '{"id": 8}',
        "1.b.txt": "third",
        "1.b.json": '{"id": 9}',
    }
    dataset = built(tar(tmp_path / "a.tar", members), "--keep", "id,score")
    assert texts(dataset) == ["first", "second", "third"]
    assert dataset.table(["id", "score"]).to_pydict() == {"id": [7, 8, 9], "score": [2, None, None]}


def test_two_members_of_a_sample_may_not_disagree(tmp_path):
    source = tar(tmp_path / "a.tar", {"0.txt": "a", "0.json": '{"id": 1}', "0.meta.json": '{"id": 2}'})
    assert "0.meta.json and another member of its sample differ in 'id'" in refusal(source)
