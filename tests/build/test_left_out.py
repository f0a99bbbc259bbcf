"""No input goes missing without a word: it is counted, or the command refuses."""

import json
import os
import shutil
import tarfile

import pytest
from byte_chats import build as build_chats
from byte_chats import turns
from fault_injection import command, spare_the_start_up
from run_command import run
from sample_data import texts, write_jsonl

import tokenmill as tm


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    spare_the_start_up(monkeypatch)
    monkeypatch.setattr("os.fsync", lambda number: None)
    monkeypatch.chdir(tmp_path)


def build(source, out, *options):
    return run(*command(source, out, "--workers", 1, "-q", *options))


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"The text of {name!r}.")


def listed(out, below):
    rows = map(json.loads, run("inspect", out, "--left-out", "--json").stdout.splitlines())
    return {row["file"].removeprefix(f"{below}/"): row["reason"] for row in rows}


def test_texts_with_the_names_of_notes_are_counted_and_listed(tmp_path):
    write(raw := tmp_path / "raw", "a.txt", "notice.txt", "copying.txt")
    assert "left out     2 files (2 note)" in build(raw, "out", "--dry-run").stdout
    assert "left out     2 files (2 note)" in build(raw, "out").stdout
    assert run("inspect", "out", "--left-out").stdout == f"{raw}/copying.txt\tnote\n{raw}/notice.txt\tnote\n"
    assert tm.convert("out", "copy", workers=1).summary()["left_out"] == {"note": 2}
    named = tm.build([raw, raw / "notice.txt"], "out", tokenizer="bytes", workers=1, append=True)
    assert len(named) == 2 and listed("out", raw) == {"copying.txt": "note"}
    (raw / "copying.txt").unlink()
    (raw / "notice.txt").unlink()
    assert "left out" not in build(raw, "out", "--overwrite").stdout and listed("out", raw) == {}


def test_every_kind_of_file_that_is_left_out_is_listed(tmp_path):
    expected = {".a.txt": "hidden", ".git/x/b.txt": "hidden", "README": "note", "c.pdf": "other_format"}
    write(raw := tmp_path / "raw", "a.txt", *expected, os.fsdecode(b".\xff"))
    os.mkfifo(raw / "pipe")
    with tarfile.open(raw / "t.tar", "w") as archive:
        for name in ("a.txt", "README", "c.pdf", ".a.txt"):
            archive.add(raw / name, name)
        link = tarfile.TarInfo("link.txt")
        link.type, link.linkname = tarfile.SYMTYPE, "a.txt"
        archive.addfile(link)
    build(raw / "a.txt", raw / "old", "--format", "npy")
    expected |= {f"t.tar/{name}": expected[name] for name in ("README", "c.pdf", ".a.txt")}
    expected |= {"t.tar/link.txt": "link", "pipe": "not_a_file", ".\\udcff": "hidden"}
    expected |= dict.fromkeys(["old/tokenmill.json", "old/train_00000.npy"], "earlier_output")
    for options in ([], ["--overwrite"]):  # The second run meets its own output, which does not count.
        summary = json.loads(build(raw, raw / "out", "--json", *options).stdout)
        assert listed(raw / "out", raw) == expected
        assert summary["documents"] == 2 and sum(summary["left_out"].values()) == len(expected)


@pytest.mark.parametrize("also", ["nothing", "--shuffle", "a lost shard"])
def test_update_drops_a_vanished_input_only_when_told_to(tmp_path, also):
    for seed, name in enumerate("ab"):
        write_jsonl(tmp_path / f"raw/{name}.jsonl", texts(3 + seed, seed))
    options = ["--shuffle"] if also == "--shuffle" else []
    build("raw", "out", *options)
    (tmp_path / "raw/b.jsonl").unlink()
    if also == "a lost shard":
        (tmp_path / "out/train_00000.idx").unlink()
    before = (tmp_path / "out/train_00000.bin").read_bytes()
    refusal = build("raw", "out", "--update", *options)
    assert refusal.returncode == 1 and "b.jsonl" in refusal.stderr and "--drop-missing" in refusal.stderr
    assert build("raw", "out", "--drop-missing", *options).returncode == 2
    assert (tmp_path / "out/train_00000.bin").read_bytes() == before
    assert build("raw", "out", "--update", "--drop-missing", *options).returncode == 0
    assert len(tm.open("out")) == 3


def test_a_conversion_drops_a_dataset_only_when_told_to(tmp_path):
    for seed, name in enumerate("ab"):
        build(write_jsonl(tmp_path / f"{name}.jsonl", texts(3 + seed, seed)), name)
    tm.convert(["a", "b"], "out", workers=1)
    os.rename("b", "moved")
    assert len(tm.convert(["a", "moved"], "out", workers=1, update=True)) == 7
    again = ("convert", "a", "-o", "out", "--workers", 1, "--update")
    for refusal in (run(*again), build("a.jsonl", "out", "--update")):
        assert refusal.returncode == 1 and "--drop-missing" in refusal.stderr
    assert len(tm.open("out")) == 7
    assert run(*again, "--drop-missing").returncode == 0 and len(tm.open("out")) == 3


@pytest.mark.parametrize("kind", ["text", "chat"])
def test_a_copy_without_the_hidden_folder_names_its_lost_columns(tmp_path, kind, caplog):
    if kind == "text":
        build(write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "score": 1}]), "out", "--keep", "score")
    else:
        build_chats(tmp_path, [{"messages": turns("q", "a"), "score": 1}], keep="score")
    shutil.copytree("out", "copy", ignore=shutil.ignore_patterns(".*"))
    copy = tm.open("copy")
    assert "the column 'score'" in caplog.text and ("loss masks" in caplog.text) == (kind == "chat")
    for condition, lost in (("score > 0", "'score'"), ("record == 1", "origins")):
        with pytest.raises(tm.TokenmillError, match=rf"lacks its hidden \.tokenmill folder.*{lost}"):
            copy.where(condition)
    for arguments in (
        ["convert", "copy", "-o", "e", "--where", "score > 0"],
        ["inspect", "copy", "--dropped"],
    ):
        assert "lacks its hidden" in run(*arguments).stderr.partition("error:")[2]


@pytest.mark.parametrize(
    "mistake",
    [
        "eos = 3",
        "each_turn = true",
        'text_key = "body"',
        'filter = "nowhere:ok"',
        'tokenizer = "./none.json"',
    ],
)
def test_an_error_says_which_dataset_of_a_config_file_it_is_about(tmp_path, mistake):
    write_jsonl(tmp_path / "a.jsonl", ["a"])
    tables = "".join(f'[[dataset]]\ninputs = "a.jsonl"\noutput = "{name}"\n' for name in ("one", "two"))
    (tmp_path / "c.toml").write_text(f'tokenizer = "bytes"\nworkers = 1\n{tables}{mistake}')
    result = run("build", "--config", "c.toml")
    assert result.returncode and "error: c.toml, dataset 2 (two): " in result.stderr
