"""Work done ahead of need, on threads that never hold up the end of the process.

ThreadPoolExecutor is not used because Python waits for its threads at exit, even for a stalled download.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Background:
    def __init__(self, threads: int) -> None:
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads, self._closed = threads, False
        for _ in range(threads):
            threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while queued := self._queue.get():
            future, call = queued
            if self._closed:
                future.cancel()
            elif future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
            del queued, future, call  # or the last result would live as long as the thread

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._queue.put((future, call))
        if self._closed:
            future.cancel()
        return future

    def close(self) -> None:
        """Cancel the calls that have not begun, without waiting for those that have."""
        self._closed = True
        for _ in range(self._threads):
            self._queue.put(None)
