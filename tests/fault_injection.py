"""Run a command, here or in a forked child, and break it at any one of its changes to the disk."""

import builtins
import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
from run_command import run

from tokenmill import cli
from tokenmill.compat import split_lines
from tokenmill.storage.folder import Output

FAULTS = ("SIGKILL", "ENOSPC", "EROFS")


def _intercept(hook, patch=setattr):
    """Call `hook(operation, path)` before every change to the disk."""

    def wrap(owner, name, path_of, real=None):
        real = real or getattr(owner, name)

        def call(*arguments, **options):
            hook(name, str(path_of(*arguments)))
            return real(*arguments, **options)

        patch(owner, name, call)

    def opened(path, mode="r", *arguments, real=builtins.open, **options):
        file = real(path, mode, *arguments, **options)
        if set(mode) & set("wxa"):  # the file is there, and its first write fails
            hook("write", str(path))
        return file

    for name in ("replace", "rename", "link"):
        wrap(os, name, lambda source, target: target)
    for name in ("unlink", "remove", "rmdir"):
        wrap(os, name, lambda path: path)
    # Only a power cut could tell a real one from none, and real ones are slow.
    wrap(os, "fsync", lambda number: "", lambda number: None)
    wrap(Output, "write_at", lambda output, *_: output._draft)
    patch(builtins, "open", opened)

    def copied(source, start, end, target, real=split_lines.copy_range):
        real(source, start, (start + end) // 2, target)  # the kernel copies, so break it half way
        hook("write", str(target))
        real(source, start, end, target)

    patch(split_lines, "copy_range", copied)
    for name in ("mkdir", "write_bytes"):
        wrap(Path, name, lambda path, *_: path)


class Child:
    """The command in a process group of its own. Its workers inherit the hook."""

    def __init__(self, arguments, hook=lambda operation, path: None):
        self.arguments = [str(argument) for argument in arguments]
        ours, theirs = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            self.pid = os.fork()
        if self.pid == 0:
            status = 99
            try:
                os.setpgid(0, 0)
                signal.signal(signal.SIGINT, signal.default_int_handler)
                sys.stdout = sys.stderr = os.fdopen(theirs, "w", buffering=1)
                _intercept(hook)
                status = cli.run(self.arguments)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        os.close(theirs)
        self.output = os.fdopen(ours)

    def wait(self):
        """Returns only when the workers have ended too, since each holds the pipe open."""
        try:
            with self.output:
                text = self.output.read()
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            raise
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return subprocess.CompletedProcess(self.arguments, status, text, text)


def in_a_child(arguments, hook):
    return Child(arguments, hook).wait()


def in_this_process(arguments, hook):
    """For a run that nothing kills. A fork of the test process costs many times more than a tiny run."""
    with pytest.MonkeyPatch.context() as patches:
        _intercept(hook, patches.setattr)
        return run(*arguments)


class Counter:
    """Shared by forked processes, with no lock for a killed one to keep."""

    def __init__(self, path):
        self.path = path

    def next(self):
        file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(file, b".")
        number = os.lseek(file, 0, os.SEEK_CUR)
        os.close(file)
        return number


def inject(arguments, fault, number, runner=in_a_child):
    """Break change `number`, counted from 1. None if the command makes fewer changes."""
    with tempfile.NamedTemporaryFile() as tally:
        counter = Counter(tally.name)

        def hook(operation, path):
            count = counter.next()
            if count == number and fault == "SIGKILL":
                os.kill(os.getpid(), signal.SIGKILL)
            if count == number or (count > number and fault == "EROFS"):  # a read-only disk stays so
                code = getattr(errno, fault)
                raise OSError(code, os.strerror(code), path or None)

        result = runner(arguments, hook)
        if os.path.getsize(tally.name) >= number:
            return result
    assert result.returncode == 0, result.stderr
    return None


def every_fault(arguments, fault, folder, runner):
    """Yield after each broken run, having checked its message. Each starts from `folder` as it is now."""
    said = "was killed" if fault == "SIGKILL" else os.strerror(getattr(errno, fault))
    with tempfile.TemporaryDirectory() as spare:
        if existed := folder.exists():
            shutil.copytree(folder, f"{spare}/copy")
        for number in itertools.count(1):
            if not (result := inject(arguments, fault, number, runner)):
                assert number > 1, "the command changed nothing"
                return
            print(fault, number, result.returncode, result.stderr)
            assert "Traceback" not in result.stderr
            # A fault in tidying up may be survived, and a killed worker is reported by its parent.
            assert result.returncode in (0, 1) or (fault, result.returncode) == ("SIGKILL", -signal.SIGKILL)
            assert result.returncode != 1 or said in result.stderr
            yield result
            shutil.rmtree(folder, ignore_errors=True)
            if existed:
                shutil.copytree(f"{spare}/copy", folder)


def every_kill(arguments, folder):
    """As `every_fault` with SIGKILL, for a command that forks no worker, at the cost of one run.

    A kill leaves the disk as it was just before the change, so a copy made at that moment stands for it.
    """
    with tempfile.TemporaryDirectory() as spare:
        numbers, copying = itertools.count(), threading.RLock()
        busy = False

        def copy_folder(operation, path):
            nonlocal busy
            with copying:
                if not busy:  # Copying changes the disk too.
                    busy = True
                    os.mkdir(target := f"{spare}/{next(numbers):05}")
                    if folder.exists():
                        shutil.copytree(folder, f"{target}/copy")
                    busy = False

        result = Child(arguments, copy_folder).wait()
        assert result.returncode == 0, result.stderr
        assert os.listdir(spare), "the command changed nothing"
        for moment in sorted(Path(spare).iterdir()):
            shutil.rmtree(folder, ignore_errors=True)
            if (moment / "copy").exists():
                shutil.move(moment / "copy", folder)
            print("SIGKILL", moment.name)
            yield subprocess.CompletedProcess(arguments, -signal.SIGKILL, "", "")


def spare_the_start_up(monkeypatch):
    """For sweeps of tiny runs, whose time would otherwise go to forking workers and declaring options."""
    monkeypatch.setattr("tokenmill.pipeline.executors.local._can_fork", lambda workers: False)
    parser_for = cache(cli.make_parser)
    monkeypatch.setattr(cli, "make_parser", lambda wanted: parser_for(tuple(wanted)))


class Gate:
    """A hook that holds a process at the `nth` rename to a path containing `word`, and all after it."""

    def __init__(self, tally, word, nth=1):
        self._counter, self._word, self._nth = Counter(tally), word, nth
        self._arrivals, self._arrive = os.pipe()
        self._opened, self._open = os.pipe()

    def __call__(self, operation, path):
        if operation == "replace" and self._word in path and self._counter.next() >= self._nth:
            os.write(self._arrive, b"%10d" % os.getpid())
            os.read(self._opened, 1)

    def reached(self):
        """Wait until a process is held, and return its id."""
        return int(os.read(self._arrivals, 10))

    def open(self):
        os.write(self._open, bytes(4096))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()
        for end in (self._arrivals, self._arrive, self._opened, self._open):
            os.close(end)


def command(source, output, *options, piece_size="4KiB"):
    return ["build", source, "-o", output, "--tokenizer", "bytes", "--piece-size", piece_size, *options]


def preprocess_command(source, output):
    """Its tokenizer reads each word as a number below 100."""
    tokenizer = ["--tokenizer-type", "NullTokenizer", "--vocab-size", "100"]
    return ["preprocess", "megatron", "--input", source, "--output-prefix", output / "p", *tokenizer]
