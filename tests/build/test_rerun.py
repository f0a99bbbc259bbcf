"""Building into a folder that already holds something."""

import json

import pytest
from fault_injection import Child, Gate, command
from read_back import published
from run_command import run
from sample_data import texts, write_jsonl


@pytest.fixture
def source(tmp_path):
    for name in "bcdef":  # one piece each, and shards of one size
        write_jsonl(tmp_path / f"in/{name}.jsonl", [name * 50])
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path, source):
    build(source, tmp_path / "out")
    return tmp_path / "out"


def build(source, out, *options, **sizes):
    result = run(*command(source, out, "--json", *options, **sizes))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["pieces"]


def clean(source, **sizes):
    build(source, source.parent / "clean", **sizes)
    return published(source.parent / "clean")


CHANGES = {
    "added": lambda source: write_jsonl(source / "a.jsonl", ["a" * 50]),
    "removed": lambda source: (source / "b.jsonl").unlink(),
    "changed": lambda source: write_jsonl(source / "d.jsonl", ["x" * 50]),
}


def test_the_same_command_again_writes_nothing(source, out):
    def refuse(operation, path):
        raise AssertionError(path)

    result = Child(command(source, out, "--workers", 3, "--max-bad", 7), refuse).wait()
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("change", "reused"), [("added", 5), ("removed", 4), ("changed", 4)])
def test_changed_inputs_change_nothing_until_update(source, out, change, reused):
    before = published(out)
    CHANGES[change](source)
    again = run(*command(source, out))
    if change == "removed":  # A dataset outlives its inputs.
        assert again.returncode == 0 and "1 input of" in again.stderr and "cannot be found" in again.stderr
    else:
        assert again.returncode == 1
        assert f"{change}: {source}/" in again.stderr and "--update" in again.stderr
    assert before.items() <= published(out).items()
    assert build(source, out, "--update", "--drop-missing")["reused"] == reused
    assert published(out) == clean(source)


def test_changed_settings_are_shown(source, out):
    assert "--eos was 256 and is now none" in run(*command(source, out, "--no-eos")).stderr
    assert build(source, out, "--no-eos", "--update")["reused"] == 0


def test_a_file_added_among_many_redoes_little(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    for number, text in enumerate(texts(300)):
        write_jsonl(source / f"{number:03}.jsonl", [text])
    build(source, out, piece_size="64KiB")
    write_jsonl(source / "010a.jsonl", ["new"])
    pieces = build(source, out, "--update", piece_size="64KiB")
    assert pieces["reused"] >= 0.75 * pieces["total"]
    assert published(out) == clean(source, piece_size="64KiB")


def test_overwrite_leaves_no_old_shard_and_spares_the_rest(source, out):
    build(source, neighbour := out.with_name("out2"))
    before = published(neighbour)
    (out / "notes.txt").write_text("mine")
    for name in "def":
        (source / f"{name}.jsonl").unlink()
    assert build(source, out, "--overwrite") == {"total": 2, "reused": 0}
    assert published(out) == clean(source) | {"notes.txt": b"mine"}
    assert published(neighbour) == before


def test_shards_from_elsewhere_are_not_replaced_unasked(tmp_path, source):
    theirs = write_jsonl(tmp_path / "out/train_00007.bin", ["theirs"])
    assert f"{theirs} is from another build" in run(*command(source, theirs.parent)).stderr
    assert theirs.exists()


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"short")])
def test_a_lost_shard_is_named_and_update_mends_it(source, out, damage):
    damage(out / "train_00002.bin")
    for result in (run("inspect", out), run(*command(source, out))):
        assert result.returncode == 1 and "train_00002.bin" in result.stderr
    assert build(source, out, "--update")["reused"] == 4
    assert published(out) == clean(source)


def test_verify_finds_a_changed_byte(out):
    shard = out / "train_00002.bin"
    shard.write_bytes(b"x" + shard.read_bytes()[1:])
    result = run("verify", out)
    assert result.returncode == 1 and shard.name in result.stdout + result.stderr


def test_a_publication_that_fails_leaves_no_receipt_for_a_renamed_shard(tmp_path, source, out):
    CHANGES["added"](source)
    with Gate(tmp_path / "tally", "/train_00005.bin") as gate:
        child = Child(command(source, out, "--update"), gate)
        gate.reached()
        (out / "train_00001.bin").unlink()
    assert "train_00001.bin did not arrive whole" in child.wait().stderr
    build(source, out, "--update")
    assert published(out) == clean(source)
