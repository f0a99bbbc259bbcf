"""Calling a function in a new Python process, so that the caller's process is neither forked nor changed.

Forking a trainer is unsafe: a lock that another thread holds stays locked in the child for ever, and CUDA's
state does not survive. The new process has neither, so it can fork workers and tune itself freely.
"""

import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, NoReturn, TypeVar

from tokenmill.config.options import RunOptions
from tokenmill.errors import TokenmillError
from tokenmill.executors.child import ChildDied, Tell, answer_requests, ask
from tokenmill.executors.pipe import Pipe

T = TypeVar("T")

# The new process takes the caller's import path, so that it finds the same tokenmill and the same filters.
_START = "import sys; sys.path[:] = sys.argv[3:]; from tokenmill.executors.fresh import main; main()"
# The kinds of URL that any process can open through fsspec. One such as memory:// exists only in the caller's.
FSSPEC_SCHEMES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "zip", "tar"}
may_fork = ContextVar(
    "may_fork", default=True
)  # False while work stays in a process that has threads or CUDA.


def keep_freed_memory() -> None:
    """Spare a loop that makes large arrays a page fault for each of their pages.

    glibc hands such memory back to the system at once, until it has seen a larger block freed. The effect
    lasts as long as the process, so call this only in a process of our own.
    """
    bytes(24 << 20)


def tune_own_process() -> None:
    """Make a process that runs nothing but tokenmill faster. Call it before NumPy is imported."""
    # Nothing here multiplies matrices, and NumPy would start a thread for each core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Arrow's own allocator takes huge pages and keeps them, which costs each worker time and memory.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    gc.set_threshold(100_000)  # Most objects here belong to modules and live to the end.
    keep_freed_memory()


def _call(request: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]], _: Tell) -> Any:
    function, arguments, storage_settings = request
    if storage_settings:
        import fsspec

        fsspec.config.conf.update(storage_settings)
    try:
        return function(*arguments)
    finally:
        sys.stdout.flush()  # A filter may have printed something.


def main() -> NoReturn:
    """The body of the new process."""
    # The caller decides what Ctrl-C means. It sends SIGTERM to ask for an orderly stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    tune_own_process()
    answer_requests(Pipe(socket.socket(fileno=int(sys.argv[1]))), int(sys.argv[2]), _call)


def _is_safe_to_fork() -> bool:
    torch = sys.modules.get("torch")
    return threading.active_count() == 1 and not (torch and torch.cuda.is_initialized())


def call_for(options: RunOptions, function: Callable[..., T], *arguments: Any, stay: bool = False) -> T:
    """As `call`, unless the work needs something that only this process has. `stay` says that it does."""
    in_ray_session = (
        options.executor == "ray" and "ray" in sys.modules and sys.modules["ray"].is_initialized()
    )
    try:
        pickle.dumps(_storage_settings())
    except (pickle.PicklingError, AttributeError, TypeError):  # They hold a live object, such as a session.
        stay = True
    if not (stay or in_ray_session):
        return call(function, *arguments)
    context = copy_context()
    context.run(may_fork.set, _is_safe_to_fork())
    return context.run(function, *arguments)


def _storage_settings() -> dict[str, Any]:
    """A program can point fsspec at its own S3 endpoint, and that setting lives only in its memory."""
    settings = getattr(sys.modules.get("fsspec.config"), "conf", {})
    return {scheme: settings[scheme] for scheme in FSSPEC_SCHEMES & settings.keys()}


def call(function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`. Its log records and its errors reach the caller as they would here."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-c", _START, theirs.fileno(), os.getpid(), *sys.path]
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
        )
    pipe = Pipe(ours)
    try:
        return ask(pipe, (function, arguments, _storage_settings()), lambda: None)
    except ChildDied as error:
        raise TokenmillError(
            f"The process that does the work {error}. Call again: finished work is kept."
        ) from None
    finally:
        process.terminate()
        pipe.close()
        process.wait()
