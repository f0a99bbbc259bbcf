"""What the tests of Slurm, Ray and --task share: a corpus, its local build, and a way to stop a worker."""

import time

from fault_injection import command
from read_back import published
from run_command import run
from sample_data import texts, write_jsonl

ARRANGEMENTS = [("--shuffle", "--dedup", "--val", "5%"), ("--max-tokens", "9000")]
FILTER = ("--filter", "trap:keep")
_TRAP = """
import os, pathlib, signal, time

def keep(record):
    name = record["text"].split()[0]
    hold, kill = (pathlib.Path(__file__).with_name(f"{what}-{name}") for what in ("hold", "kill"))
    if kill.exists():
        kill.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    while hold.exists():
        hold.with_name(f"held-{name}").write_text(os.environ.get("SLURM_ARRAY_TASK_ID", ""))
        time.sleep(0.1)
    return True
"""


def corpus(folder):
    """Six files with some duplicates. Under FILTER, a file `hold-doc1.0` or `kill-doc1.0` traps that document."""
    (folder / "trap.py").write_text(_TRAP)
    for n in range(6):
        write_jsonl(folder / "in" / f"{n}.jsonl", texts(30, seed=n) + texts(3, seed=9))
    return folder / "in"


def local(folder, *options):
    result = run(*command(folder / "in", folder / "local", *options))
    assert result.returncode == 0, result.stderr
    return published(folder / "local")


def until(condition):
    for _ in range(1200):
        if found := condition():
            return found
        time.sleep(0.1)
    raise AssertionError("It never happened.")
