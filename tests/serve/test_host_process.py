"""Importing, opening and serving leave the trainer's process as it was."""

import json
import os
import platform
import subprocess
import sys

import byte_chats
import pytest
from sample_data import texts, write_jsonl

import tokenmill as tm

# The standard library's own modules register fork hooks when they are imported, and those are not ours.
SERVE = """
import csv, json, os, sys
import numpy as np

hooks, register = [], os.register_at_fork

def record(**calls):
    hooks.append(sys._getframe(1).f_globals["__name__"])
    register(**calls)

os.register_at_fork = record
before = dict(os.environ), csv.field_size_limit()

import tokenmill as tm

for path in sys.argv[2:]:
    tm.open(path)[0]
    mix = tm.Mix(path, seq_len=2048, samples=256, boundaries=True)
    for options in ({}, {"layout": "hf"}, {"layout": "megatron", "prefetch": 2}):
        for batch in tm.Loader(mix, 32, **options):
            pass
exec(sys.argv[1])
"""

SETTINGS = """
print(json.dumps({
    "hooks": [name for name in hooks if name.partition(".")[0] not in sys.stdlib_module_names],
    "environment": sorted(name for name, _ in before[0].items() ^ os.environ.items()),
    "csv": csv.field_size_limit() - before[1],
}))
"""

# Small arrays between the large ones pin the heap, so large ones that were put there stay resident.
RESIDENT = """
def resident():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

start = resident()
pairs = [(np.ones(16 << 20, np.uint8), np.ones(100_000, np.uint8)) for _ in range(10)]
last = np.ones(16 << 20, np.uint8)
small = [pair[1] for pair in pairs]
del pairs
print(resident() - start)
"""


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    root = tmp_path_factory.mktemp("host")
    corpus = write_jsonl(root / "a.jsonl", texts(200))
    text = tm.build(corpus, root / "text", tokenizer="bytes", workers=1)
    chats = byte_chats.build(root, [{"messages": byte_chats.turns(said, said)} for said in texts(50)])
    return [text.path, chats.path]


def after_serving(datasets, probe):
    # A bare environment, or a variable that this process was given by an import would hide the child's.
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    command = [sys.executable, "-c", SERVE, probe, *datasets]
    return json.loads(subprocess.check_output(command, text=True, env=environment))


def test_no_fork_hook_variable_or_csv_limit_is_set(datasets):
    assert after_serving(datasets, SETTINGS) == {"hooks": [], "environment": [], "csv": 0}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the probe is for glibc's allocator")
def test_freed_memory_still_goes_back_to_the_system(datasets):
    assert after_serving(datasets, RESIDENT) < 50
    # The probe does see an allocator whose threshold was raised.
    assert after_serving(datasets, "np.empty(24 << 20, np.uint8)\n" + RESIDENT) > 120
