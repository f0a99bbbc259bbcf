"""Worker processes on this machine.

They are forked, so they start with the engine already loaded and the caller needs no `__main__` guard.
Each has a pipe of its own, minded by one thread here: a worker that dies holds no shared lock, and its
death is seen at once, together with what it was doing.
"""

import gc
import logging
import os
import signal
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn

from typing_extensions import Self

from tokenmill.arrays import keep_freed_memory
from tokenmill.errors import TokenmillError, UsageError, explain_os_errors
from tokenmill.executors.pipe import Pipe

Tell = Callable[..., None]


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:  # a container's quota
        quota, period = map(int, limit.read().split())
        cores = min(cores, -(-quota // period))
    return cores


class _Forward(logging.Handler):
    def __init__(self, send: Callable[[Any], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(("log", (record.levelno, "%s", record.getMessage())))


def _serve(pipe: Pipe, parent: int, work: Callable[[Any, Tell], Any]) -> NoReturn:
    def end_with_parent() -> None:
        # Not by watching a pipe, which any other child of the parent would hold open.
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)

    sending = threading.Lock()

    def send(message: Any) -> None:
        with sending:
            pipe.send(message)

    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
        gc.freeze()  # a collection would otherwise touch, and so copy, every page of the parent's objects
        gc.enable()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=end_with_parent, daemon=True).start()
        logger = logging.getLogger("tokenmill")
        logger.handlers, logger.propagate = [_Forward(send)], False
        while True:
            request = pipe.receive()
            try:
                with explain_os_errors():
                    send(("done", work(request, lambda *news: send(("news", news)))))
            except TokenmillError as error:
                send(
                    ("failed", (UsageError if isinstance(error, UsageError) else TokenmillError)(str(error)))
                )
            except MemoryError:
                send(("died", "ran out of memory"))
            except BaseException:  # a native panic is not an Exception
                send(("failed", RuntimeError(f"A worker failed:\n{traceback.format_exc()}")))
    finally:
        os._exit(1)


class Pool:
    """Runs `work(request, tell)` in `size` processes. The first failure is raised by every later wait."""

    def __init__(self, size: int, work: Callable[[Any, Tell], Any]) -> None:
        self.size, self._work = size, work
        self.tell: Tell = lambda *news: None
        self._pipes: dict[int, Pipe] = {}
        self._idle: SimpleQueue[int] = SimpleQueue()
        self._threads = ThreadPoolExecutor(size)
        self._failed: Future[Any] = Future()

    def __enter__(self) -> Self:
        keep_freed_memory()  # the workers inherit that
        parent = os.getpid()
        # Ctrl-C must not reach a child before it ignores it, or it would unwind the parent's stack.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            for _ in range(self.size):
                ours, theirs = Pipe.pair()
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", DeprecationWarning)  # the child uses no inherited lock
                    pid = os.fork()
                if pid == 0:
                    _serve(theirs, parent, self._work)
                theirs.close()
                self._pipes[pid] = ours
                self._idle.put(pid)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)  # one held back is raised here
        except BaseException:
            self.__exit__()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self

    def __exit__(self, *_: object) -> None:
        for pid in self._pipes:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._threads.shutdown(cancel_futures=True)
        for pid, pipe in self._pipes.items():
            pipe.close()
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)

    def _call(self, label: str, request: Any, then: Callable[[Any], None] | None) -> Any:
        pid = self._idle.get()
        try:
            kind, value = self._converse(self._pipes[pid], request)
            if kind == "died":
                raise TokenmillError(
                    f"A worker {value} while on {label}. Run the same command again: finished work is kept. "
                    "If it happens again, lower --workers to leave each more memory."
                )
            if kind == "failed":
                raise value
            if then:
                then(value)
            return value
        except BaseException as error:
            with suppress(InvalidStateError):
                self._failed.set_exception(error)
            raise
        finally:
            self._idle.put(pid)

    def _converse(self, pipe: Pipe, request: Any) -> tuple[str, Any]:
        message = None
        while True:
            try:
                if message is None:
                    pipe.send(request)
                kind, value = message = pipe.receive()
            except (EOFError, OSError):
                return "died", "was killed or crashed"
            if kind == "news":
                self.tell(*value)
            elif kind == "log":
                logging.getLogger("tokenmill").log(*value)
            else:
                return kind, value

    def submit(self, label: str, request: Any, then: Callable[[Any], None] | None = None) -> Future[Any]:
        """`label` names the work if its worker dies. `then` sees the result at once, and may raise."""
        return self._threads.submit(self._call, label, request, then)

    def result(self, future: Future[Any]) -> Any:
        wait([future, self._failed], return_when=FIRST_COMPLETED)
        return (self._failed if self._failed.done() else future).result()

    def imap(self, label: str, requests: Iterable[Any]) -> Iterator[Any]:
        """Results in order, with only a few requests in memory at a time."""
        running: deque[Future[Any]] = deque()
        for request in requests:
            running.append(self.submit(label, request))
            if len(running) > 2 * min(self.size, 16):
                yield self.result(running.popleft())
        while running:
            yield self.result(running.popleft())
