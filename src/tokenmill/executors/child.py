"""The conversation between a process and a child that works for it.

The parent sends a request. The child sends any log records and progress, and then the result or the failure.
"""

import logging
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from tokenmill.errors import TokenmillError, UsageError, explain_os_errors
from tokenmill.executors.pipe import Pipe
from tokenmill.secrecy import scrub_message

Tell = Callable[..., None]  # Passes progress on to the parent.


class ChildDied(Exception):
    """The child gave no answer. The message says how it ended, as in "ran out of memory"."""


class _Forward(logging.Handler):
    def __init__(self, send: Callable[[Any], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(("log", (record.name, record.levelno, scrub_message(record.getMessage()))))


def _end_with(parent: int) -> None:
    # Watching the pipe would not do, because any other child of the parent holds it open.
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(1)


def answer_requests(pipe: Pipe, parent: int, work: Callable[[Any, Tell], Any]) -> NoReturn:
    """The child's side. It ends the process when the parent closes the pipe or dies."""
    sending = threading.Lock()

    def send(message: Any) -> None:
        with sending:
            pipe.send(message)

    try:
        threading.Thread(target=_end_with, args=[parent], daemon=True).start()
        logger = logging.getLogger("tokenmill")
        logger.handlers, logger.propagate = [_Forward(send)], False
        logger.setLevel(logging.INFO)  # The parent's own level then decides what is shown.
        while True:
            request = pipe.receive()
            try:
                with explain_os_errors():
                    send(("done", work(request, lambda *progress: send(("progress", progress)))))
            except TokenmillError as error:
                send(("failed", portable(error)))
            except MemoryError:
                send(("failed", ChildDied("ran out of memory")))
            except KeyboardInterrupt:
                raise
            except BaseException:  # A panic in a Rust library is not an Exception.
                send(("failed", RuntimeError(f"A worker failed:\n{scrub_message(traceback.format_exc())}")))
    finally:
        os._exit(1)


def portable(error: TokenmillError) -> TokenmillError:
    """The error's message and exit status, in a form that can be sent to another process."""
    return (UsageError if isinstance(error, UsageError) else TokenmillError)(str(error))


def _replies(pipe: Pipe, request: Any) -> Iterator[tuple[str, Any]]:
    try:
        pipe.send(request)
        while True:
            yield pipe.receive()
    except (EOFError, OSError):
        raise ChildDied("was killed or crashed") from None


def ask(pipe: Pipe, request: Any, tell: Tell) -> Any:
    """The parent's side. It returns the child's result, or raises its failure."""
    for kind, value in _replies(pipe, request):
        if kind == "done":
            return value
        if kind == "failed":
            raise value
        if kind == "progress":
            tell(*value)
        else:
            name, level, message = value
            logging.getLogger(name).log(level, "%s", message)
