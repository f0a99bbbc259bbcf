"""split-lines, against GNU split and against what the Byte Latent Transformer looks for."""

import os
import random
import resource
import subprocess

import pytest
from fault_injection import spare_the_start_up
from run_command import COMMAND, run

import tokenmill as tm
from tokenmill.compat import split_lines

MARKER = "a.jsonl.shard.COMPLETE"


def seen(folder):
    """What BLT's glob finds, even in hidden folders."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("**/*.jsonl.shard*")}


def gnu(source, folder, size):
    folder.mkdir()
    subprocess.run(["split", "-C", str(size), "-d", source, folder / "a.jsonl.shard_"], check=True)
    return seen(folder) | {MARKER: b""}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b"aaa\nbbb\nccc\n")
    return tmp_path / "a.jsonl"


def test_random_files_are_cut_as_gnu_cuts_them(tmp_path, source, monkeypatch):
    monkeypatch.setattr(split_lines, "_WINDOW", 3)
    spare_the_start_up(monkeypatch)
    for seed in range(200):
        rng = random.Random(seed)
        size = rng.randint(1, 20)
        lines = [
            bytes(rng.choices(b"a\r\xff", k=rng.randrange(size))) + b"\n" for _ in range(rng.randrange(12))
        ]
        source.write_bytes(b"".join(lines) + b"z" * rng.choice([0, rng.randint(0, size)]))
        assert tm.split_lines(source, tmp_path / "out", size)["files"][0]["overlong"] == 0
        assert seen(tmp_path / "out") == gnu(source, tmp_path / str(seed), size), seed


def test_suffixes_widen_as_gnus_do(tmp_path, source):
    source.write_bytes(b"a\n" * 995)
    tm.split_lines(source, tmp_path / "out", 2)
    assert seen(tmp_path / "out") == gnu(source, tmp_path / "gnu", 2)
    assert (tmp_path / "out/a.jsonl.shard_990004").exists()


@pytest.mark.parametrize("long", [b"x" * 10 + b"\n", b"x" * 200_000 + b"\n"], ids=["by one", "by far"])
def test_an_overlong_line_gets_its_own_shard(tmp_path, source, long):
    shards = [long, b"a\nb\n", long, long, b"c\n", b"y" * 11]
    source.write_bytes(b"".join(shards))
    assert "4 line(s) longer" in run("split-lines", source, "-o", tmp_path / "out", "--size", 10).stderr
    assert [data for _, data in sorted(seen(tmp_path / "out").items())] == [b"", *shards]


@pytest.mark.parametrize(
    "change", ["shorter", "same size", "--size", "lost shard", "cut shard", "--overwrite"]
)
def test_finished_work_is_skipped_until_something_changes(tmp_path, source, change):
    out = tmp_path / "out"
    assert [tm.split_lines(source, out, 4)["files"][0]["skipped"] for _ in "12"] == [False, True]
    size = 8 if change == "--size" else 4
    if change in ("shorter", "same size"):
        source.write_bytes(b"x\n" if change == "shorter" else source.read_bytes().upper())
        os.utime(source, (1, 1))
    elif change == "lost shard":
        (out / "a.jsonl.shard_01").unlink()
    elif change == "cut shard":
        (out / "a.jsonl.shard_01").write_bytes(b"b")
    assert not tm.split_lines(source, out, size, overwrite=change == "--overwrite")["files"][0]["skipped"]
    assert seen(out) == gnu(source, tmp_path / "gnu", size)


def test_each_dataset_gets_a_folder(tmp_path):
    chunks = [f"{name}/{name}.chunk.0{n}.jsonl" for name in ("web", "code") for n in range(2)]
    for name in [*chunks, "web/web.val.jsonl"]:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(name)
    wanted = {f"{c}.shard_00": c.encode() for c in chunks} | {f"{c}.shard.COMPLETE": b"" for c in chunks}
    tm.split_lines(tmp_path / "in", tmp_path / "a")
    tm.split_lines([tmp_path / "in/web", tmp_path / "in/code"], tmp_path / "b")
    assert seen(tmp_path / "a") == seen(tmp_path / "b") == wanted


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["absent"], 1, "does not exist"),
        (["empty"], 1, "has no *.chunk.*.jsonl"),
        (["a.jsonl.gz"], 1, "compressed"),
        (["a.jsonl", "b/a.jsonl"], 2, "same shards"),
        (["a.jsonl", "--size", "0"], 2, "--size"),
        (["a.jsonl", "--workers", "0"], 2, "--workers"),
    ],
)
def test_mistakes_are_refused_before_any_work(tmp_path, source, monkeypatch, arguments, status, said):
    monkeypatch.chdir(tmp_path)
    for name in ("empty", "b"):
        os.mkdir(name)
    for name in ("a.jsonl.gz", "b/a.jsonl"):
        os.link(source, name)
    result = run("split-lines", *arguments, "-o", "out")
    assert result.returncode == status and said in result.stderr
    assert not os.path.exists("out")


def test_a_write_that_the_kernel_cuts_short_leaves_no_shard(tmp_path, source):
    source.write_bytes(b"a\n" * 5000)
    result = subprocess.run(
        [*COMMAND, "split-lines", source, "-o", tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "shard_00: File too large" in result.stderr
    assert seen(tmp_path / "out") == {}
