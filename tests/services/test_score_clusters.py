"""`score` on a real Slurm and a real Ray gives the files that it gives here."""

import sys
from pathlib import Path

import pytest
from local_clusters import needs_ray, needs_slurm, ray_cluster, slurm_cluster
from planted_secrets import KEY, files_with_secrets
from read_back import published
from run_command import run
from sample_data import write_jsonl
from sample_reviews import reviews

import tokenmill as tm

MODULE = """
def glad(texts, key):
    return {"glad": ["superb" in text for text in texts], "size": [len(key)] * len(texts)}
"""
SCORERS = ["rules", "pii", "moods=regex:awful|lovely", f"f=judges:glad(key={KEY!r})", "fast=glad.npz"]


@pytest.mark.parametrize(
    ("executor", "cluster"),
    [
        pytest.param("slurm", slurm_cluster, marks=needs_slurm),
        pytest.param("ray", ray_cluster, marks=needs_ray),
    ],
)
def test_the_same_columns_as_here(tmp_path, monkeypatch, executor, cluster):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "judges", raising=False)
    Path("judges.py").write_text(MODULE)
    source = write_jsonl(tmp_path / "in.jsonl", reviews(900))
    for name in ("teacher", "here", "there"):
        tm.build(source, name, tokenizer="bytes", val=0.1, shard_tokens="100k", workers=1)
    tm.score("teacher", SCORERS[3], workers=1)
    tm.learn("teacher", column="glad", output="glad.npz")
    arguments = [*(word for scorer in SCORERS for word in ("--with", scorer)), "--sample", 0.8]
    local = run("score", "here", *arguments)
    with cluster():
        jobs = ["--jobs", 2] if executor == "slurm" else []
        remote = run("score", "there", *arguments, "--executor", executor, *jobs)
    assert local.returncode == remote.returncode == 0, local.stderr + remote.stderr
    assert remote.stdout == local.stdout
    here, there = (
        {name: data for name, data in published(tmp_path / each).items() if name.endswith(".parquet")}
        for each in ("here", "there")
    )
    assert len(here) > len(SCORERS) and here == there
    assert files_with_secrets("there") == []
