"""A tar archive is a folder."""

import gzip
import io
import json
import os
import tarfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from read_back import documents

import tokenmill as tm
from tokenmill.pipeline.workspace import Workspace
from tokenmill.storage import tar


def packed(members, compression=""):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return sink.getvalue()


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(texts):
    pq.write_table(pa.table({"text": texts}), sink := io.BytesIO(), row_group_size=50)
    return sink.getvalue()


def build(source, out, **options):
    return tm.build(source, out, **{"tokenizer": "bytes", "eos": False, "workers": 1} | options)


def stored(folder, name, data, remote=False):
    url = f"memory://{folder.name}/{name}" if remote else str(folder / name)
    with fsspec.open(url, "wb") as file:
        file.write(data)
    return url


def note(path, word):
    """Workers are forked, so what they do is noted in a file."""
    with path.open("a") as file:
        return file.write(f"{word}\n")


MEMBERS = {
    "./z.txt": b"one",
    "README.md": b"about",
    "d/._b.txt": b"resource fork",
    "d/b.jsonl.gz": gzip.compress(jsonl(["two", "three"])),
    "../../up.parquet": parquet(["four"]),
    "/" + "long" * 50 + ".csv": b"id,text\n1,five\n",
}


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("name", ["w.tar", "w.tar.gz", "W.TGZ", "w.tar.xz", "w.tar.bz2", "w.tar.zst"])
def test_each_member_is_read_by_its_own_name(tmp_path, name, remote):
    suffix = {"TGZ": "gz", "tar": "", "zst": ""}.get(ending := name.split(".")[-1], ending)
    data = packed(MEMBERS, suffix)
    url = stored(tmp_path, name, pa.compress(data, "zstd", asbytes=True) if ending == "zst" else data, remote)
    built = build(url, tmp_path / "out")
    assert documents(built) == ["one", "two", "three", "four", "five"]
    assert [str(built.origin(n)) for n in (2, 3)] == [f"{url}/d/b.jsonl.gz:2", f"{url}/up.parquet:1"]
    assert {path.name for path in tmp_path.iterdir()} <= {name, "out"}


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("compression", ["", "gz"])
def test_large_members_in_small_pieces(tmp_path, compression, remote):
    texts = [f"text {n}" * 5 for n in range(900)]
    members = {
        "a.jsonl": jsonl(texts[:300]),
        "b.parquet": parquet(texts[300:600]),
        "c.jsonl": jsonl(texts[600:]),
    }
    url = stored(tmp_path, f"w.tar.{compression}".rstrip("."), packed(members, compression), remote)
    built = build(url, tmp_path / "out", piece_size=2048, workers=1 if remote else 2)
    assert documents(built) == texts
    assert str(built.origin(899)) == f"{url}/c.jsonl:300"


def test_headers_are_never_text(tmp_path):
    data = packed({"1": b"one", "2.dat": b"two"})
    assert documents(build(stored(tmp_path, "w.tar", data), tmp_path / "a", input_format="text")) == [
        "one",
        "two",
    ]
    for name, content in {
        "w.bin": data,
        "w.gz": gzip.compress(data),
        "n.tar": packed({"w.tar": data}),
    }.items():
        with pytest.raises(tm.TokenmillError, match="is a tar archive, not text"):
            build(
                stored(tmp_path, name, content),
                tmp_path / f"{name}.out",
                input_format="text",
                encoding="cp1252",
            )


TWO = packed({"1.txt": b"one", "2.txt": b"two"})


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (packed({"a.jsonl": b'{"text": "a"}\n{'}), r"w\.tar/a\.jsonl, line 2"),
        (TWO[:1024], "w.tar is damaged, cut short.*no end mark"),
        (TWO[:1200], "w.tar is damaged"),
        (TWO[:1538], "w.tar is damaged"),
        (TWO[:1024] + b"x" + TWO[1025:], "w.tar is damaged.*byte 1,024"),
        (b"", "w.tar is damaged"),
        (packed({"a.jpg": b"x"}), "w.tar has no data files"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_faults_are_named(tmp_path, data, words):
    with pytest.raises(tm.TokenmillError, match=words):
        build(stored(tmp_path, "w.tar", data), tmp_path / "out")


def test_joined_archives_links_and_replaced_members(tmp_path, caplog):
    link = tarfile.TarInfo("link.txt")
    link.type, link.linkname = tarfile.SYMTYPE, "1.txt"
    data = TWO + link.tobuf() + packed({"1.txt": b"new"})
    assert documents(build(stored(tmp_path, "w.tar", data), tmp_path / "out")) == ["two", "new"]
    assert "1 link" in caplog.text and "same name replaces" in caplog.text


def test_a_compressed_archive_is_read_a_fixed_number_of_times(tmp_path, monkeypatch):
    passes, decompress = tmp_path / "passes", tar.decompress
    monkeypatch.setattr(tar, "decompress", lambda *given: note(passes, "pass") and decompress(*given))
    members = {f"{n}.txt": b"%512d" % n for n in range(2000, 0, -1)} | {"p.parquet": parquet(["end"])}
    built = build(stored(tmp_path, "w.tgz", packed(members, "gz")), tmp_path / "out", piece_size=1 << 16)
    assert len(built) == 2001 and passes.read_text().split() == ["pass", "pass"]


@pytest.mark.parametrize("name", ["w.tar", "w.tar.gz"])
def test_update_append_and_moving(tmp_path, name):
    compression, out = name[6:], tmp_path / "out"
    url = stored(tmp_path, name, packed({"1.txt": b"one", "2.txt": b"two"}, compression))
    build(url, out)
    os.utime(url, (1, 1))
    assert documents(build(url, out)) == ["one", "two"]
    stored(tmp_path, name, packed({"1.txt": b"one", "2.txt": b"TWO"}, compression))
    with pytest.raises(tm.TokenmillError, match=r"changed: .*2\.txt"):
        build(url, out)
    assert documents(build(url, out, update=True)) == ["one", "TWO"]
    stored(tmp_path, name, packed({"0.txt": b"new", "1.txt": b"one", "2.txt": b"TWO"}, compression))
    assert documents(build(url, out, append=True)) == ["one", "TWO", "new"]
    os.unlink(url)
    assert documents(build(url, out, append=True)) == ["one", "TWO", "new"]


def test_resuming_inside_a_compressed_archive(tmp_path, monkeypatch):
    texts = [f"{n:1000}" for n in range(900)]
    members = {f"{n}.jsonl": jsonl(texts[n : n + 300]) for n in (0, 300, 600)}
    url, save, saved = (
        stored(tmp_path, "w.tgz", packed(members, "gz")),
        Workspace.save_receipt,
        tmp_path / "parts",
    )

    def stop_once(self, key, part, receipt):
        save(self, key, part, receipt)
        note(saved, part)
        if part == 3:
            raise tm.TokenmillError("stopped")

    monkeypatch.setattr(Workspace, "save_receipt", stop_once)
    with pytest.raises(tm.TokenmillError, match="stopped"):
        build(url, tmp_path / "out", piece_size=1 << 16)
    assert documents(build(url, tmp_path / "out", piece_size=1 << 16)) == texts
    parts = list(map(int, saved.read_text().split()))
    assert len(parts) > 4 and parts == list(range(len(parts)))
