"""--task I/N, as another scheduler would run it."""

import json
import subprocess

import pytest
from cluster_corpus import ARRANGEMENTS, OTHER_PIPELINES, OtherJob, corpus, local
from fault_injection import command, inject
from read_back import published
from run_command import COMMAND, run


@pytest.mark.parametrize("options", [(), *ARRANGEMENTS], ids=str)
def test_shares_side_by_side_give_the_local_bytes(tmp_path, options):
    build = command(corpus(tmp_path), tmp_path / "out", *options)
    shares = [subprocess.Popen([*COMMAND, *build, "--task", f"{n}/3"]) for n in (2, 1, 0)]
    assert [share.wait() for share in shares] == [0, 0, 0]
    assert json.loads(run("status", tmp_path / "out", "--json").stdout)["state"] == "stopped"
    pieces = json.loads(run(*build, "--json").stdout)["pieces"]
    assert (
        (pieces["reused"] < pieces["total"])
        if "--max-tokens" in options
        else (pieces["reused"] == pieces["total"])
    )
    assert published(tmp_path / "out") == local(tmp_path, *options)
    assert run(*build, "--task", "0/3").returncode == 0  # one that comes late changes nothing
    assert published(tmp_path / "out") == local(tmp_path, *options)


def test_the_last_command_does_a_killed_share_and_a_missing_one(tmp_path):
    build = command(corpus(tmp_path), tmp_path / "out", *ARRANGEMENTS[0])
    assert run(*build, "--task", "0/3").returncode == 0
    assert inject([*build, "--task", "1/3", "--workers", "1"], "SIGKILL", 20).returncode != 0
    pieces = json.loads(run(*build, "--json").stdout)["pieces"]
    assert 0 < pieces["reused"] < pieces["total"]
    assert published(tmp_path / "out") == local(tmp_path, *ARRANGEMENTS[0])


def test_a_share_names_the_bad_line(tmp_path):
    source = corpus(tmp_path)
    (source / "1.jsonl").write_text('{"text": "good"}\n{bad\n')
    result = run(*command(source, tmp_path / "out", "--task", "0/1"))
    assert result.returncode == 1
    assert "1.jsonl, line 2" in result.stderr


@pytest.mark.parametrize("pipeline", OTHER_PIPELINES)
def test_every_other_pipeline_by_shares(tmp_path, pipeline):
    job = OtherJob(pipeline, tmp_path)
    job.run("--task", "1/2")
    status = job.status()
    assert status["state"] == "stopped"
    assert status["pieces"]["done"] == status["pieces"]["total"] // 2 > 0
    job.run("--task", "0/2")
    assert job.status()["pieces"]["done"] == status["pieces"]["total"]
    job.run()
    job.assert_done_with_the_local_bytes()
