"""The status is 0 only when the work is finished, whatever becomes of the output or the process."""

import os
import signal
import subprocess

import pytest
from fault_injection import command
from run_command import COMMAND
from sample_data import texts, write_jsonl

import tokenmill as tm


@pytest.fixture
def build(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", texts(9))
    return [*COMMAND, *map(str, command(source, tmp_path / "out", "--shuffle"))]


@pytest.mark.parametrize("redirection", ["2>&1", ">&- 2>&-", "2>/dev/full"])
def test_the_work_is_finished_when_nobody_reads(tmp_path, build, redirection):
    reader, writer = os.pipe()
    os.close(reader)
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    assert subprocess.run([*shell, *build], stdout=writer).returncode == 0
    assert tm.verify(tmp_path / "out")["documents"] == 9
    assert subprocess.run([*shell, *build, "--seed", "1"], stdout=writer).returncode == 1
    os.close(writer)


def test_a_result_that_cannot_be_stored_is_an_error(build):
    with open("/dev/full", "w") as full:
        assert subprocess.run([*build, "--json"], stdout=full, stderr=subprocess.DEVNULL).returncode == 1


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os.kill(int(os.environ['BUILD']), signal.SIGTERM); time.sleep(9)", -signal.SIGTERM),
        ("os.kill(int(os.environ['BUILD']), signal.SIGHUP); time.sleep(9)", -signal.SIGHUP),
        ("sys.exit(0)", 1),
        ("raise BrokenPipeError", 1),
    ],
)
def test_work_that_is_cut_short_is_no_success(tmp_path, build, ending, status):
    (tmp_path / "rules.py").write_text(f"import os, signal, sys, time\ndef ok(record):\n    {ending}\n")
    shell = ["sh", "-c", 'BUILD=$$ exec "$@"', "sh"]
    result = subprocess.run(
        [*shell, *build, "--filter", "rules:ok", "--workers", "1"],
        cwd=tmp_path,
        capture_output=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    assert result.returncode == status and not (tmp_path / "out/tokenmill.json").exists()
