"""Every rank of a training job calls `tm.build`, with no barrier and no rank check."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from read_back import documents
from sample_data import texts, write_jsonl

import tokenmill as tm

FILTER = """
import os, signal, time

def keep(record):
    if record["text"].split()[0] == "doc0.0":
        with open("builders", "a") as file:
            file.write(os.environ["RANK"])
        fate = os.environ["FATE"]
        if fate == "slow":
            time.sleep(6)  # longer than the process group's timeout
        elif os.path.getsize("builders") == 1:
            while not os.path.exists("waiting"):
                time.sleep(0.01)
            if fate == "killed":
                os.kill(int(os.environ["RANK_PID"]), signal.SIGKILL)  # this may be its worker
            else:
                raise ValueError("the builder's own cause")
    return True
"""

RANK = """
import logging, os, sys
from datetime import timedelta
import tokenmill as tm

rank, together = os.environ["RANK"], "MASTER_ADDR" in os.environ
os.environ["RANK_PID"] = str(os.getpid())
logging.getLogger("tokenmill.storage.lease").addFilter(lambda record: open("waiting", "w").close())
if together:
    import torch.distributed as dist
    dist.init_process_group("gloo", timeout=timedelta(seconds=5))
data = tm.build("corpus/", sys.argv[1].format(rank), tokenizer="bytes", filter="rule:keep", workers=1)
if together:
    dist.all_gather_object(found := [None, None], data.fingerprint)
    assert found[0] == found[1]
    dist.destroy_process_group()
sys.stdout.write(f"rank {rank} has {len(data)} documents\\n")
"""


@pytest.fixture(autouse=True)
def job(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "corpus/a.jsonl", texts(30))
    (tmp_path / "rule.py").write_text(FILTER)
    (tmp_path / "rank.py").write_text(RANK)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def torchrun(*script):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    result = subprocess.run([sys.executable, *launch.split(), *script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def two_processes(output):
    """Not under torchrun, which ends one rank as soon as the other fails."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [
        subprocess.Popen([sys.executable, "rank.py", output], env=os.environ | {"RANK": rank}, **pipes)
        for rank in "01"
    ]
    said = [rank.communicate()[0] for rank in ranks]
    return sorted((rank.returncode, text) for rank, text in zip(ranks, said))


@pytest.mark.parametrize(("output", "builders"), [("out", 1), ("out{}", 2)])
def test_a_build_slower_than_the_timeout_reaches_both_ranks(monkeypatch, output, builders):
    monkeypatch.setenv("FATE", "slow")
    assert sorted(torchrun("rank.py", output).splitlines()) == [f"rank {n} has 30 documents" for n in "01"]
    assert len(set(Path("builders").read_text())) == builders


@pytest.fixture(params=["disk", "s3"])
def output(request):
    return "out" if request.param == "disk" else request.getfixturevalue("s3").url


def test_the_waiter_gets_a_failed_builders_cause(monkeypatch, output):
    monkeypatch.setenv("FATE", "fails")
    for status, said in two_processes(output):
        assert status == 1 and "the builder's own cause" in said
    assert len(Path("builders").read_text()) == 1


def test_the_waiter_takes_over_from_a_killed_builder(monkeypatch, output):
    monkeypatch.setenv("FATE", "killed")
    assert [status for status, _ in two_processes(output)] == [-signal.SIGKILL, 0]
    assert documents(tm.open(output)) == texts(30)


def test_the_example():
    said = torchrun(Path(__file__).parents[2] / "examples/every_rank.py")
    data = tm.open("data/corpus")
    assert documents(data) == texts(30)
    for rank in "01":
        assert f"rank {rank} has {data.num_tokens:,} tokens, fingerprint {data.fingerprint}" in said
