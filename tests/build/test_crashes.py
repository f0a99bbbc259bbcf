"""A build that is killed, interrupted or out of disk leaves a whole dataset or none, and resumes."""

import json
import os
import signal

import pytest
from fault_injection import Child, Gate, command
from read_back import published
from run_command import run
from sample_data import texts, write_jsonl


def clean(source, folder):
    assert run(*command(source, folder)).returncode == 0
    return published(folder)


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", texts(300))


@pytest.mark.parametrize("victim", ["worker", "coordinator", "group", "ctrl-c"])
def test_a_stopped_build_keeps_its_finished_pieces(tmp_path, source, victim):
    out = tmp_path / "out"
    with Gate(tmp_path / "tally", "/receipts/", nth=4) as gate:
        child = Child(command(source, out, "--workers", 2), gate)
        worker, _ = gate.reached(), gate.reached()
        target = {"worker": worker, "coordinator": child.pid}.get(victim, -child.pid)
        os.kill(target, signal.SIGINT if victim == "ctrl-c" else signal.SIGKILL)
        result = child.wait()
    assert result.returncode == {"worker": 1, "ctrl-c": 130}.get(victim, -signal.SIGKILL)
    assert {"worker": str(source), "ctrl-c": "same command again"}.get(victim, "") in result.stderr
    assert "Traceback" not in result.stderr
    assert os.listdir(out) == [".tokenmill"]
    assert "has not finished" in run("inspect", out).stderr
    rerun = run(*command(source, out, "--workers", 5, "--json"))
    assert json.loads(rerun.stdout)["pieces"]["reused"] == 3
    assert published(out) == clean(source, tmp_path / "clean")


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
def test_a_second_build_waits_and_takes_the_result(tmp_path, source, options):
    arguments = command(source, tmp_path / "out", *options)
    with Gate(tmp_path / "tally", "/receipts/") as gate:
        first = Child(arguments, gate)
        gate.reached()
        second = Child([*arguments, "--json"])
        assert f"Waiting for process {first.pid}" in second.output.readline()
    assert first.wait().returncode == 0
    pieces = json.loads(second.wait().stdout)["pieces"]
    assert pieces["reused"] == pieces["total"]
    assert published(tmp_path / "out") == clean(source, tmp_path / "clean")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_waiter_finishes_an_overwrite_that_was_stopped(tmp_path, source, stop):
    out = tmp_path / "out"
    whole = clean(source, out)
    (out / "train_00000.bin").write_bytes(whole["train_00000.bin"][::-1])
    with Gate(tmp_path / "tally", "/receipts/") as gate:
        first = Child(command(source, out, "--overwrite"), gate)
        gate.reached()
        second = Child(command(source, out, "--overwrite"))
        assert "Waiting" in second.output.readline()
        os.kill(first.pid, stop)
        assert first.wait().returncode != 0
    assert second.wait().returncode == 0
    assert published(out) == whole


def test_an_input_changed_during_the_build(tmp_path, source):
    out = tmp_path / "out"
    with Gate(tmp_path / "tally", "/receipts/", nth=2) as gate:
        child = Child(command(source, out, "--workers", 1), gate)
        gate.reached()
        write_jsonl(source, texts(300, seed=1))
    result = child.wait()
    assert result.returncode == 1
    assert f"{source} changed during the build" in result.stderr
    assert os.listdir(out) == [".tokenmill"]
    assert f"changed: {source}" in run(*command(source, out)).stderr
    assert run(*command(source, out, "--update")).returncode == 0
    assert published(out) == clean(source, tmp_path / "clean")
