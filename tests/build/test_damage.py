"""Damage to any file ends in the clean bytes, or in an error that names the file. It is never laundered."""

import json
import os
import random
import shutil

import pytest
from byte_chats import template, turns
from fault_injection import command, spare_the_start_up
from read_back import results
from run_command import run
from sample_data import texts, write_jsonl

from tokenmill.errors import TokenmillError


def flip_a_bit(data, rng):
    changed = bytearray(data)
    changed[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(changed)


DAMAGES = (flip_a_bit, lambda data, rng: bytes(len(data)), lambda data, rng: data[: rng.randrange(len(data))])
LAYOUTS = {"plain": [], "regrouped": ["--shuffle", "--dedup", "--keep-pieces"]}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    spare_the_start_up(monkeypatch)
    monkeypatch.setattr("os.fsync", lambda number: None)


def succeed(*arguments):
    result = run(*arguments)
    assert result.returncode == 0, result.stderr
    return result


def builder(folder, kind="text", layout="plain"):
    """A function that gives the command which builds `old` or `new` into `out`."""
    for seed, name in enumerate(("old", "new")):
        said = texts(6, seed, words=6) + texts(2, seed=9, words=6)
        records = (
            said
            if kind == "text"
            else [{"messages": turns(text, text[::-1]), "n": len(text)} for text in said]
        )
        write_jsonl(folder / name / "a.jsonl", [*records, ""] if kind == "text" else records)
    options = ["--workers", 1, "-q", *LAYOUTS[layout]]
    if kind == "chat":
        options += ["--kind", "chat", "--template", template(folder), "--keep", "n"]
    else:  # With the empty text, this fills the lists of what was rejected and filtered out.
        options += ["--sample", 0.7]
    return lambda name, *more: command(folder / name, folder / "out", *options, *more)


def stop_at(step, arguments):
    def stop(*_):
        raise TokenmillError("Stopped.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step, stop)
        assert "Stopped." in run(*arguments).stderr


def sweep(out, arguments, result=None, must_mend=lambda path: False):
    """Run the command once for each damage to each file of `out`, and return how many runs that made."""
    result, saved, rng = result or out, out.with_name("saved"), random.Random(0)
    shutil.copytree(out, saved)

    def restore():
        shutil.rmtree(out)
        shutil.rmtree(result, ignore_errors=True)
        shutil.copytree(saved, out)

    succeed(*arguments)
    clean, cases = results(result), 0
    files = [path for path in saved.rglob("*") if path.is_file() and "lease" not in path.parts]
    # Staged files have random names, so the order goes by content.
    for data, name in sorted((path.read_bytes(), path.relative_to(saved)) for path in files):
        if not data:
            continue
        for damage in DAMAGES:
            if (damaged := damage(data, rng)) == data:
                continue
            restore()
            (out / name).write_bytes(damaged)
            outcome, cases = run(*arguments), cases + 1
            case = f"{name}, damage {DAMAGES.index(damage)}: {outcome.stderr}"
            if outcome.returncode == 0:
                assert results(result) == clean, case
            else:
                assert outcome.returncode == 1 and str(out / name) in outcome.stderr, case
                assert not must_mend(name), case
                assert result == out or not (result / "tokenmill.json").exists(), case
    print(f"{cases} cases")
    return cases


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["text", "chat"])
class TestEveryFile:
    def test_convert(self, tmp_path, kind, layout):
        succeed(*builder(tmp_path, kind, layout)("old"))
        options = ["--workers", 1, "-q", *LAYOUTS[layout][:2]]
        convert = ["convert", tmp_path / "out", "-o", tmp_path / "copy", *options]
        assert sweep(tmp_path / "out", convert, tmp_path / "copy") >= 21

    def test_resume(self, tmp_path, kind, layout):
        build = builder(tmp_path, kind, layout)("old")
        stop_at("tokenmill.pipeline.runner.publish", build)
        assert sweep(tmp_path / "out", build, must_mend=lambda path: path.parent.name != "work") >= 21

    def test_update(self, tmp_path, kind, layout):
        build = builder(tmp_path, kind, layout)
        succeed(*build("old"))
        records = ("tokenmill.json", "built.json")
        update = build("old", "--update")
        assert sweep(tmp_path / "out", update, must_mend=lambda path: path.name not in records) >= 21

    def test_append(self, tmp_path, kind, layout):
        build = builder(tmp_path, kind, layout)
        succeed(*build("old"))
        assert sweep(tmp_path / "out", build("new", "--append")) >= 21


def test_a_file_lost_while_an_append_is_published_does_not_cost_the_manifest(tmp_path):
    build, out = builder(tmp_path), tmp_path / "out"
    succeed(*build("old"))
    stop_at("tokenmill.pipeline.publishing._carry_out", build("new", "--append"))
    places = json.loads((out / ".tokenmill/work/journal.json").read_text())["place"]
    staged = next(out / source for source, final in places if final["path"] == "train_00001.bin")
    whole = staged.read_bytes()
    staged.write_bytes(whole[:-2])
    assert "train_00001.bin" in run(*build("new", "--append")).stderr
    (out / "train_00001.bin").write_bytes(whole)
    succeed("verify", out)


def test_half_written_files_are_deleted_before_more_are_written(tmp_path):
    build, staged = builder(tmp_path)("old"), tmp_path / "out/.tokenmill/work/staged"
    stop_at("tokenmill.pipeline.workspace.Workspace.save_receipt", build)
    assert list(staged.iterdir())
    stop_at("tokenmill.pipeline.executors.local.LocalExecutor.run_items", build)
    assert not list(staged.iterdir())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_file_reaches_the_disk_before_the_manifest(tmp_path, monkeypatch, layout):
    out, forced = tmp_path / "out", set()

    def fsync(descriptor):
        if not (out / "tokenmill.json").exists():
            forced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr("os.fsync", fsync)
    succeed(*builder(tmp_path, layout=layout)("old"))
    paths = [out, out / ".tokenmill/documents", *(out / name for name in results(out))]
    assert [path for path in paths if path.stat().st_ino not in forced] == []
