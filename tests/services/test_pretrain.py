"""examples/pretrain.py under torchrun."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from sample_data import texts, write_jsonl

import tokenmill as tm

EXAMPLE = Path(__file__).parents[2] / "examples/pretrain.py"


def pretrain(folder, ranks, options):
    """Each step's number, loss and sum of ids."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    arguments = f"corpus --tokenizer bytes --seq-len 32 --steps 20 {options}"
    result = subprocess.run(
        [sys.executable, *launch.split(), EXAMPLE, *arguments.split()],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return [tuple(map(float, line)) for line in re.findall(r"step (\d+) loss (\S+) ids (\d+)", result.stdout)]


def test_stopped_on_two_ranks_and_resumed_on_one_it_is_an_unbroken_run(tmp_path):
    write_jsonl(tmp_path / "corpus/a.jsonl", texts(100))
    first = pretrain(tmp_path, 2, "--out broken --stop-at 7")
    steps, losses, sums = zip(*first, *pretrain(tmp_path, 1, "--out broken"))
    _, unbroken_losses, unbroken_sums = zip(*pretrain(tmp_path, 1, "--out whole"))
    loader = tm.Loader(tm.Mix(tmp_path / "whole/data", seq_len=32, samples=160), 8)
    assert len(first) == 7 and steps == tuple(range(20))
    assert sums == unbroken_sums == tuple(batch["input_ids"].sum() for batch in loader)
    assert losses == pytest.approx(unbroken_losses, abs=0.01)
    assert losses[-1] < 0.7 * losses[0]
