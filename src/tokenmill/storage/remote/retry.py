"""Trying again after a fault that may pass, a bounded number of times, and saying so."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from tokenmill.config.units import plural, show_time
from tokenmill.errors import TokenmillError
from tokenmill.storage.secrets import scrub

log = logging.getLogger(__name__)
T = TypeVar("T")
Fetch = Callable[[int, int], bytes]  # exactly the bytes from start to end, of the version that was listed

ATTEMPTS = 8
FIRST_WAIT = 0.25  # seconds; it doubles each time
_LONGEST_WAIT = 900
_patient = ContextVar("patient", default=True)


class Transient(Exception):
    """A fault that may pass, so that the request is worth making again."""

    def __init__(self, cause: str, wait: float | None = None) -> None:
        super().__init__(scrub(cause))
        self.wait = wait  # as long as the server asked for


def changed(url: str) -> TokenmillError:
    return TokenmillError(
        f"{url} has changed since it was listed, and versions are never mixed. "
        "Open a dataset again, or build with --update."
    )


def _wait(attempt: int, asked: float | None) -> float:
    backoff = FIRST_WAIT * 2**attempt * random.SystemRandom().uniform(1, 1.25)
    return backoff if asked is None else min(max(asked, FIRST_WAIT), _LONGEST_WAIT)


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
    attempts = ATTEMPTS if _patient.get() else 1
    for attempt in range(attempts - 1):
        try:
            return call()
        except Transient as error:
            wait = _wait(attempt, error.wait)
            log.warning("%s: %s. Waiting %s to retry.", what, error, show_time(wait))
        time.sleep(wait)
    try:
        return call()
    except Transient as error:
        raise TokenmillError(
            f"{what}: {error}, {plural(attempts, 'time')} running. Run the same command later: finished work is kept. "
            "If a build meets a rate limit, lower --max-downloads."
        ) from None
