"""Trying again after a fault that may pass, a bounded number of times, and saying so."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import TypeVar

from tokenmill.errors import TokenmillError
from tokenmill.secrecy import scrub
from tokenmill.values import plural, show_time

log = logging.getLogger(__name__)
T = TypeVar("T")
Fetch = Callable[[int, int], bytes]  # exactly the bytes from start to end, of the version that was listed

ATTEMPTS = 8
OUTAGE = 600  # A server that is down is waited for at least this many seconds.
FIRST_WAIT = 0.25  # seconds
_DOUBLINGS = 7
_LONGEST_WAIT = 900
_patient = ContextVar("patient", default=True)


class Transient(Exception):
    """A fault that may pass, so that the request is worth making again."""

    def __init__(self, cause: str, wait: float | None = None, outage: bool = False, status: int = 0) -> None:
        super().__init__(scrub(cause))
        self.wait = wait  # as long as the server asked for
        self.outage = outage  # Whether the server is known to exist, so that a long wait is worth while.
        self.status = status


class GaveUp(TokenmillError):
    """A fault that might have passed, and did not."""

    last: Transient


def changed(url: str) -> TokenmillError:
    return TokenmillError(
        f"{url} has changed since it was listed, and versions are never mixed. "
        "Open a dataset again, or build with --update."
    )


def _wait(attempt: int, asked: float | None) -> float:
    backoff = FIRST_WAIT * 2 ** min(attempt, _DOUBLINGS) * random.SystemRandom().uniform(1, 1.25)
    return backoff if asked is None else min(max(asked, backoff), _LONGEST_WAIT)


@contextmanager
def without_retries() -> Iterator[None]:
    """For a caller that has something to fall back on, and should not be kept waiting."""
    token = _patient.set(False)
    try:
        yield
    finally:
        _patient.reset(token)


def with_retries(what: str, call: Callable[[], T]) -> T:
    """Call again after each Transient error, with growing waits. `what` begins each message."""
    waited = 0.0
    for attempt in count(1):
        try:
            return call()
        except Transient as error:
            last = error
        outage = last.outage and waited < OUTAGE
        if not _patient.get() or (attempt >= ATTEMPTS and not outage):
            break
        wait = _wait(attempt - 1, last.wait)
        patience = f", and will keep trying for {show_time(OUTAGE - waited)}" if outage else ""
        log.warning("%s: %s. Waiting %s to retry%s.", what, last, show_time(wait), patience)
        time.sleep(wait)
        waited += wait
    failure = GaveUp(
        f"{what}: {last}, {plural(attempt, 'time')} running. Run the same command later: finished work is kept."
    )
    failure.last = last
    raise failure
