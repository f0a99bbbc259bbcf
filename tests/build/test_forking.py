"""Workers are forked: they must wait on none of the coordinator's threads, and must not outlive it."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil
import tokenizers
from sample_data import write_jsonl

from tokenmill.tokenizer import resolve

SAMPLING = """
import sys, tokenmill as tm

inputs, output, tokenizer = sys.argv[1:]
options = {"tokenizer": tokenizer, "engine": "fastokens", "eos": False, "shuffle": True}
tm.build(inputs, output, dry_run=True, **options)
print(len(tm.build(inputs, output, **options)))
"""


def test_sampling_a_long_document_does_not_hang_the_workers(tmp_path):
    # fastokens matches a pattern that it does not know on several threads, once a text is long.
    library, steps = tokenizers.Tokenizer.from_buffer(resolve("gpt2").model), tokenizers.pre_tokenizers
    split = steps.Split(tokenizers.Regex(r"\p{L}+|\p{N}{1,2}|\s+(?!\S)|\s+|[^\s\p{L}\p{N}]+"), "isolated")
    library.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    library.save(str(tokenizer := tmp_path / "tokenizer.json"))
    write_jsonl(inputs := tmp_path / "a.jsonl", [{"text": f"hello wörld {n} " * 20_000} for n in range(8)])
    command = [sys.executable, "-c", SAMPLING, inputs, tmp_path / "out", tokenizer]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout == "8\n", done.stderr


ORPHANING = """
import os, time
from tokenmill.pipeline.executors.local import Pool

with Pool(1, lambda *_: os.getpid()) as pool:
    worker = pool.result(pool.submit("", None))
    if not (other := os.fork()):  # such as a DataLoader's worker, or another thread's build
        time.sleep(60)
        os._exit(0)
    print(worker, other, flush=True)
    time.sleep(60)
"""


def test_a_worker_ends_with_its_parent_though_another_child_lives_on():
    with subprocess.Popen([sys.executable, "-c", ORPHANING], stdout=subprocess.PIPE) as parent:
        worker, other = (psutil.Process(int(pid)) for pid in parent.stdout.readline().split())
        parent.kill()
    try:
        with suppress(psutil.NoSuchProcess):
            deadline = time.monotonic() + 20
            while worker.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.02)
    finally:
        other.kill()
