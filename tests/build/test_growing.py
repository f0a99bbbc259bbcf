"""A finished dataset outlives its inputs, and grows with --append."""

import gzip
import json
import os
import shutil
import signal
import tarfile
from pathlib import Path

import pytest
from byte_chats import chats, template, turns
from fault_injection import Child, command
from read_back import documents, published
from run_command import run
from sample_data import texts, write_jsonl

import tokenmill as tm
from tokenmill.builder import plan

RELEASED = Path(__file__).parents[1] / "data/released/0.1.0"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda number: None)


@pytest.fixture
def raw(tmp_path):
    for seed, name in enumerate("abc"):
        write_jsonl(tmp_path / f"home/raw/{name}.jsonl", texts(5 + seed, seed))
    return tmp_path / "home/raw"


@pytest.fixture
def out(raw):
    build(raw, raw.with_name("out"))
    return raw.with_name("out")


def attempt(source, out, *options):
    return run(*command(source, out, "--workers", 1, "--json", *options))


def build(source, out, *options):
    result = attempt(source, out, *options)
    assert result.returncode == 0, result.stderr
    return result


def stamps(folder, pattern="**/*"):
    """These change if a file is written again, even with the same bytes."""
    found = {
        path: path.stat() for path in folder.glob(pattern) if path.is_file() and "lease" not in path.parts
    }
    return {path: (stat.st_ino, stat.st_mtime_ns) for path, stat in found.items()}


def fingerprint(folder):
    return json.loads((folder / "tokenmill.json").read_text())["fingerprint"]


def killed(arguments, word):
    """Run a command until it first renames a file to a path with that word in it."""

    def hook(operation, path):
        if operation == "replace" and word in path:
            os.killpg(0, signal.SIGKILL)  # The child leads a process group of its own.

    assert Child(arguments, hook).wait().returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    "moment", ["/receipts/", "/journal.json", "/train_", "/built.json", "/tokenmill.json"]
)
def test_three_monthly_appends_equal_one_build(tmp_path, moment):
    raw, out, options = tmp_path / "raw", tmp_path / "out", ["--dedup", "--val", "20%"]
    for month in range(4):
        said = texts(30, month) + texts(8, seed=0) + texts(4, max(month - 1, 0))
        for folder in (raw, tmp_path / "all"):
            write_jsonl(folder / f"{month}.jsonl", said)
        old_shards = stamps(out, "*.bin")
        if month == 2:
            killed(command(raw, out, "--append", *options), moment)
            assert len(tm.open(out)) + len(tm.open(out, "val")) in (60, 90)
        build(raw, out, "--append", *options)
        assert old_shards.items() < stamps(out, "*.bin").items()
        before = stamps(out)
        build(raw, out, "--append", *options)
        shutil.rmtree(raw)
        build(raw, out, "--append", *options)
        assert stamps(out) == before
    build(tmp_path / "all", once := tmp_path / "once", *options)
    assert fingerprint(out) == fingerprint(once)
    for split in ("train", "val"):
        assert documents(tm.open(out, split)) == documents(tm.open(once, split)) != []
    assert tm.open(out).records == tm.open(once).records
    assert run("verify", out).returncode == 0


def test_a_month_of_nothing_but_duplicates_is_counted(tmp_path):
    out = tmp_path / "out"
    build(write_jsonl(tmp_path / "a.jsonl", texts(9)), out, "--dedup")
    before = fingerprint(out)
    build(write_jsonl(tmp_path / "b.jsonl", texts(4)), out, "--dedup", "--append")
    assert (fingerprint(out), sum(tm.open(out).records.dropped.values())) == (before, 4)
    build(write_jsonl(tmp_path / "c.jsonl", texts(10)), out, "--dedup", "--append")
    assert documents(tm.open(out)) == texts(10)
    assert run("verify", out).returncode == 0


def test_chats_are_appended_with_their_masks(tmp_path):
    out, options = (
        tmp_path / "out",
        ["--kind", "chat", "--template", template(tmp_path), "--dedup", "--append"],
    )
    for name, answers in {"a": "xy", "b": "yz"}.items():
        records = [{"messages": turns("q", answer)} for answer in answers]
        build(write_jsonl(tmp_path / f"{name}.jsonl", records), out, *options)
    assert chats(tm.open(out)) == ["Uq.A[x.]", "Uq.A[y.]", "Uq.A[z.]"]


def test_shuffle_moves_only_the_new_documents(raw, out):
    old, new = documents(tm.open(out)), texts(30, seed=7)
    write_jsonl(raw / "d.jsonl", new)
    assert "shuffles only the new" in build(raw, out, "--append", "--shuffle").stderr
    now = documents(tm.open(out))
    assert now[: len(old)] == old and now[len(old) :] != new and sorted(now[len(old) :]) == sorted(new)


def test_a_released_dataset_grows(tmp_path):
    out = shutil.copytree(RELEASED / "text", tmp_path / "out")
    before = [text for split in ("train", "val") for text in documents(tm.open(out, split))]
    old_shards, new = stamps(out, "*.bin"), texts(20, seed=5)
    build(write_jsonl(tmp_path / "new.jsonl", new), out, "--append", "--val", "20%")
    after = [text for split in ("train", "val") for text in documents(tm.open(out, split))]
    assert sorted(after) == sorted(before + new)
    assert old_shards.items() < stamps(out, "*.bin").items()
    assert run("verify", out).returncode == 0


def test_an_append_that_does_not_fit_is_refused(raw, out):
    before = stamps(out)
    write_jsonl(raw / "d.jsonl", ["new"])
    assert "--eos was 256" in attempt(raw, out, "--append", "--no-eos").stderr
    assert "token budget" in attempt(raw, out, "--append", "--max-tokens", 99).stderr
    write_jsonl(raw / "a.jsonl", ["edited"])
    assert "a.jsonl has changed" in attempt(raw, out, "--append").stderr
    assert stamps(out) == before


def copy_and_back(raw):
    shutil.copytree(raw, spare := raw.with_name("spare"))
    shutil.rmtree(raw)
    spare.rename(raw)


HARMLESS = {
    "touch": lambda raw: os.utime(raw / "a.jsonl", (1, 1)),
    "chmod": lambda raw: (raw / "a.jsonl").chmod(0o400),
    "ln": lambda raw: os.link(raw / "a.jsonl", raw.with_name("link")),
    "cp -a": copy_and_back,
}


@pytest.mark.parametrize("options", [[], ["--update"], ["--append"]], ids=str)
@pytest.mark.parametrize("change", HARMLESS)
def test_a_harmless_change_to_the_inputs_changes_nothing(raw, out, change, options):
    before = stamps(out)
    HARMLESS[change](raw)
    build(raw, out, *options)
    assert stamps(out) == before


def test_touched_inputs_keep_their_pieces_under_update(raw, out):
    copy_and_back(raw)
    write_jsonl(raw / "d.jsonl", ["new"])
    report = json.loads(build(raw, out, "--update").stdout)["pieces"]
    assert report == {"total": 4, "reused": 3}


def test_an_edit_that_keeps_size_and_time_is_noticed(raw, out):
    path, stat = raw / "a.jsonl", (raw / "a.jsonl").stat()
    path.write_text(path.read_text().replace("doc", "cod"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    refusal = attempt(raw, out)
    assert refusal.returncode == 1 and f"changed: {path}" in refusal.stderr and "open()" in refusal.stderr


@pytest.mark.parametrize("keep_inputs", [True, False])
def test_a_dataset_moves_with_its_inputs(tmp_path, raw, out, keep_inputs):
    moved = raw.parent.rename(tmp_path / "moved")
    if not keep_inputs:
        shutil.rmtree(moved / "raw")
    before = stamps(moved / "out")
    build(moved / "raw", moved / "out")
    assert stamps(moved / "out") == before


@pytest.mark.parametrize("gone", ["a", "abc"])
def test_deleted_inputs_are_warned_of(raw, out, gone):
    before = stamps(out)
    for name in gone:
        (raw / f"{name}.jsonl").unlink()
    assert "cannot be" in build(raw, out).stderr
    assert stamps(out) == before


def test_unreachable_inputs_are_warned_of(raw, out, monkeypatch):
    def unreachable(*_):
        raise OSError("Stale file handle")

    monkeypatch.setattr("tokenmill.inputs.discover.Finder.files", unreachable)
    assert "Stale file handle" in build(raw, out).stderr
    assert attempt(raw, out, "--update").returncode == 1
    assert len(tm.open(out)) == 18


def test_a_mistyped_input_is_not_taken_for_a_deleted_one(raw, out):
    assert attempt(raw.with_name("wrong"), out).returncode == 1


def test_a_dataset_outlives_its_tokenizer(tmp_path, raw):
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {letter: n for n, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(path := str(tmp_path / "tokenizer.json"))
    options = {"tokenizer": path, "eos_token": "<|endoftext|>", "workers": 1}
    tm.build(raw, tmp_path / "out", **options)
    os.unlink(path)
    assert len(tm.build(raw, tmp_path / "out", **options)) == 18
    write_jsonl(raw / "d.jsonl", ["new"])
    assert len(tm.build(raw, tmp_path / "out", append=True, **options)) == 19


def test_update_says_what_it_loses_and_so_does_its_dry_run(raw, out):
    (raw / "b.jsonl").unlink()
    for options, left in ((["--dry-run"], 18), ([], 12)):
        assert "drops 6 documents" in build(raw, out, "--update", "--drop-missing", *options).stderr
        assert len(tm.open(out)) == left


@pytest.mark.parametrize("options", [[], ["--dry-run"]], ids=str)
def test_update_does_not_discard_the_only_copy(raw, out, options):
    before = stamps(out)
    shutil.rmtree(raw)
    write_jsonl(raw / "new.jsonl", ["new"])
    assert "--append" in attempt(raw, out).stderr
    refusal = attempt(raw, out, "--update", *options)
    assert refusal.returncode == 1 and "18 documents" in refusal.stderr and "--append" in refusal.stderr
    assert stamps(out) == before


def test_update_takes_nothing_from_a_grown_dataset(raw, out):
    write_jsonl(raw / "d.jsonl", ["new"])
    build(raw, out, "--append")
    (raw / "a.jsonl").unlink()
    refusal = attempt(raw, out, "--update")
    assert refusal.returncode == 1 and "5 documents" in refusal.stderr
    assert len(tm.open(out)) == 19


def test_update_mends_a_grown_dataset_that_has_its_inputs(raw, out):
    write_jsonl(raw / "d.jsonl", ["new"])
    build(raw, out, "--append")
    clean = published(out)
    (out / "train_00003.bin").write_bytes(bytes(8))
    build(raw, out, "--update")
    assert published(out) == clean


def test_update_says_why_it_tokenizes_everything_again(raw, tmp_path):
    build(raw, tmp_path / "out", "--val", "30%")
    write_jsonl(raw / "d.jsonl", ["new"])
    assert "--keep-pieces" in build(raw, tmp_path / "out", "--val", "30%", "--update").stderr


def test_update_keeps_its_pieces_across_a_size_threshold(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "SMALLEST_PIECE", 4096)
    monkeypatch.setattr(plan, "_PIECES", 4)
    raw, options = tmp_path / "raw", {"tokenizer": "bytes", "workers": 1}
    for name in "abcd":
        write_jsonl(raw / f"{name}.jsonl", [name * 4000])
    tm.build(raw, tmp_path / "out", **options)
    write_jsonl(raw / "e.jsonl", ["e" * 4000])
    assert tm.build(raw, tmp_path / "out", update=True, **options)._split.report["pieces"] == {
        "total": 5,
        "reused": 4,
    }
    assert tm.build(raw, tmp_path / "fresh", **options)._split.manifest.recipe["piece_size"] == 8192


def test_going_back_after_a_killed_update_leaves_nothing_behind(raw, out):
    before = published(out)
    write_jsonl(raw / "d.jsonl", ["new"])
    killed(command(raw, out, "--update"), "/journal.json")
    assert list((out / ".tokenmill/work/staged").iterdir())
    (raw / "d.jsonl").unlink()
    build(raw, out)
    assert published(out) == before


def test_going_back_needs_no_input(raw, out):
    before = published(out)
    killed(command(raw, out, "--update", "--shuffle"), "/journal.json")
    shutil.rmtree(raw)
    build(raw, out)
    assert published(out) == before


@pytest.mark.parametrize("name", ["d.jsonl", "d.tar"])
def test_a_held_file_that_was_compressed_is_not_added_again(raw, out, name):
    member = write_jsonl(out.with_name("d.jsonl"), texts(4, seed=8))
    if name.endswith(".tar"):
        with tarfile.open(raw / name, "w") as archive:
            archive.add(member, member.name)
    else:
        shutil.copy(member, raw)
    build(raw, out, "--append")
    before = fingerprint(out)
    (raw / f"{name}.gz").write_bytes(gzip.compress((raw / name).read_bytes()))
    (raw / name).unlink()
    result = attempt(raw, out, "--append")
    assert result.returncode == 1 and f"took it in as {raw / name}" in result.stderr
    assert fingerprint(out) == before


def test_a_file_that_grew_after_a_move_is_not_added_again(tmp_path, raw, out):
    home = raw.parent.rename(tmp_path / "moved")
    write_jsonl(home / "raw/later/a.jsonl", texts(3, seed=8))
    build(home / "raw", home / "out", "--append")
    assert len(tm.open(home / "out")) == 5 + 6 + 7 + 3
    write_jsonl(home / "raw/a.jsonl", [*texts(5, 0), "one more"])
    result = attempt(home / "raw", home / "out", "--append")
    assert result.returncode == 1 and f"took it in as {raw / 'a.jsonl'}" in result.stderr
