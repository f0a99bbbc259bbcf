"""`tm.build` and `tm.convert` neither fork nor change the program that calls them."""

import csv
import logging
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from read_back import documents, published
from run_command import run
from sample_data import texts, write_jsonl

import tokenmill as tm

pytestmark = pytest.mark.fresh_process

HOST = """
import csv, gc, os, signal, sys, threading
import numpy as np
import tokenmill as tm

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

def settings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), csv.field_size_limit(), gc.get_threshold(), handlers, list(sys.path)

forks, before = [], settings()
os.register_at_fork(before=lambda: forks.append(1))
data = tm.build("in.csv", "out", tokenizer="gpt2", shuffle=True)
tm.convert("out", "copy", format="npy")
assert len(data) == 2 and data.summary()["engine"] == "fastokens"
assert settings() == before and not forks and threading.active_count() == 1
assert not {"fastokens", "tokenizers"} & sys.modules.keys()
start = resident()
large, small = zip(*[(np.ones(16 << 20, np.uint8), np.ones(50_000, np.uint8)) for _ in range(10)])
del large
assert resident() - start < 32 << 20, "malloc keeps freed memory"
"""


def script(folder, code):
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr


def test_the_caller_is_not_forked_and_keeps_its_settings(tmp_path):
    (tmp_path / "in.csv").write_text(f'text\n"{"long, " * 50_000}"\nshort\n')
    script(tmp_path, HOST)


LOCKED_IMPORT = """
import threading, time
import tokenmill as tm

# Another thread is in the middle of importing a module that the workers need. A forked worker would wait
# for that module's lock for ever.
importing, done = threading.Event(), threading.Event()
threading.Thread(target=lambda: __import__("slow"), daemon=True).start()
importing.wait()
assert len(tm.build("in.jsonl", "out", tokenizer="bytes", filter="rule:keep")) == 3
"""
SLOW = """
import __main__
if hasattr(__main__, "importing"):
    __main__.importing.set()
    __main__.done.wait()
"""


def test_a_lock_that_another_thread_holds_does_not_hang_the_workers(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", texts(3))
    (tmp_path / "slow.py").write_text(SLOW)
    (tmp_path / "rule.py").write_text("def keep(record):\n    import slow\n    return True\n")
    script(tmp_path, LOCKED_IMPORT)


def test_threads_build_side_by_side_with_the_commands_bytes(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", texts(50))
    with ThreadPoolExecutor(3) as threads:
        built = list(threads.map(lambda n: tm.build(iter([source]), tmp_path / n, tokenizer="bytes"), "aab"))
    run("build", source, "-o", tmp_path / "c", "--tokenizer", "bytes")
    assert [documents(data) for data in built] == [texts(50)] * 3
    assert published(tmp_path / "a") == published(tmp_path / "b") == published(tmp_path / "c")


def test_errors_and_warnings_reach_the_caller(tmp_path, caplog):
    write_jsonl(tmp_path / "in/a.jsonl", ["a"])
    (tmp_path / "in/picture.png").write_bytes(b"")
    with caplog.at_level(logging.WARNING):
        tm.build(tmp_path / "in", tmp_path / "out", tokenizer="bytes")
    assert "picture.png" in caplog.text
    with pytest.raises(tm.TokenmillError, match=r"a\.jsonl, line 1"):
        tm.build(tmp_path / "in", tmp_path / "other", tokenizer="bytes", text_key="body")
    with pytest.raises(tm.UsageError, match="no format 'nope'"):
        tm.convert(tmp_path / "out", tmp_path / "other", format="nope")


def test_a_filter_that_is_loaded_here_keeps_its_state_and_nothing_is_left_behind(tmp_path, monkeypatch):
    (tmp_path / "in.csv").write_text('text\n"a, b"\nlonger\n')
    (tmp_path / "by_length.py").write_text(
        "LEAST = 0\ndef keep(row):\n    return len(row['text']) >= LEAST\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(__import__("by_length"), "LEAST", 5)
    before = dict(os.environ), csv.field_size_limit()
    data = tm.build(tmp_path / "in.csv", tmp_path / "out", tokenizer="gpt2", filter="by_length:keep")
    assert documents(data) == ["longer"]
    assert (dict(os.environ), csv.field_size_limit()) == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_caller_stops_the_build(tmp_path, stop):
    write_jsonl(tmp_path / "in.jsonl", ["a"])
    (tmp_path / "rule.py").write_text(
        "import time\ndef keep(_):\n    print(flush=True)\n    time.sleep(99)\n"
    )
    code = "import tokenmill as tm; tm.build('in.jsonl', 'out', tokenizer='bytes', filter='rule:keep')"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        family = psutil.Process(caller.pid).children(recursive=True)
        caller.send_signal(stop)
        assert caller.stdout.read() == b""  # It ends only when no process holds the pipe.
    assert len(family) == 2
    deadline = time.monotonic() + 20
    while tm.status(tmp_path / "out")["state"] != "stopped":
        assert time.monotonic() < deadline


HELD_LOCK = """
import sys, threading, time, fsspec, rule
import tokenmill as tm

def hold():
    with rule.lock:
        held.set()
        time.sleep(1)

held = threading.Event()
threading.Thread(target=hold).start()
held.wait()
assert len(tm.build("in.jsonl", "a", tokenizer="bytes", filter="rule:keep", shuffle=True)) == 3
fsspec.config.conf["http"] = {"get_client": lambda: None}  # It cannot be sent, and is not needed.
assert len(tm.build("in.jsonl", "b", tokenizer="bytes")) == 3
with open("in.jsonl") as file:
    assert len(tm.build(f"/dev/fd/{file.fileno()}", "c", tokenizer="bytes", input_format="jsonl")) == 3
"""


def test_what_only_the_caller_has_is_used_without_an_unsafe_fork(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", texts(3))
    rule = (
        "import threading\nlock = threading.Lock()\ndef keep(record):\n    with lock:\n        return True\n"
    )
    (tmp_path / "rule.py").write_text(rule)
    script(tmp_path, HELD_LOCK)
