"""Serving many shards keeps a share of the process's limit open, and leaves the limit alone."""

import os
import resource
import select

import numpy as np
import pytest
from sample_data import write_jsonl

import tokenmill as tm


def batches(path):
    mix = tm.Mix(path, seq_len=64, boundaries=True)
    return mix, [{key: np.asarray(rows).tolist() for key, rows in b.items()} for b in tm.Loader(mix, 8)]


def open_in(folder):
    paths = (os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd"))
    return sum(path.startswith(f"{folder}/") for path in paths)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("open_files").resolve()
    corpus = write_jsonl(root / "a.jsonl", [f"some words for document {n}" for n in range(220)])
    tm.build(corpus, root / "one", tokenizer="bytes", workers=1)
    tm.build(corpus, root / "many", tokenizer="bytes", workers=1, shard_tokens=30)
    return root


@pytest.mark.parametrize(("limit", "least", "most"), [(512, 150, 192), (2048, 400, 768)])
def test_a_share_of_the_soft_limit_stays_open(root, limit, least, most):
    _, expected = batches(root / "one")
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        _mix, served = batches(root / "many")  # The files stay open for as long as the mix lives.
        assert served == expected
        assert least <= open_in(root / "many") <= most
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (limit, before[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_the_numbers_that_select_takes_are_left_to_the_users_program(root):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, before[1]))
    try:
        _served = [batches(root / "many") for _ in range(3)]
        assert open_in(root / "many") > 1024
        with open(root / "a.jsonl") as file:
            assert select.select([file], [], [], 0)[0] == [file]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
