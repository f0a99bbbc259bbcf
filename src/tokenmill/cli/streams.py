"""Standard output and error that may lose their reader, as under `| head`, without stopping the work."""

import io
import os
import sys
from typing import Any, TextIO


class _Unread(io.FileIO):
    """What nobody can read is thrown away. So the exit status always says whether the work was done."""

    forgiven: type[OSError]

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except self.forgiven:
            return len(data)


def _reopened(old: TextIO | None, descriptor: int, forgiven: type[OSError]) -> TextIO:
    if old is None:  # It was closed, and the next file to be opened would get its number and its text.
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        os.set_inheritable(descriptor, True)
    raw = _Unread(descriptor, "w", closefd=False)
    raw.forgiven = forgiven
    by_line = bool(old and old.line_buffering) or getattr(old, "write_through", False)
    encoding = old.encoding if old else None
    return io.TextIOWrapper(io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=by_line)


def outlive_readers() -> None:
    """A result that a full disk cuts short is still an error. Progress and warnings never are."""
    sys.stdout = _reopened(sys.stdout, 1, BrokenPipeError)
    sys.stderr = _reopened(sys.stderr, 2, OSError)
