"""Running the `tokenmill` command."""

import contextlib
import io
import subprocess
import sys

from tokenmill import cli

COMMAND = [sys.executable, "-m", "tokenmill"]


def run(*arguments):
    """The command, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.run([str(argument) for argument in arguments])
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())
