"""Saying which of several datasets an error is about."""

from collections.abc import Iterator
from contextlib import contextmanager

from tokenmill.errors import TokenmillError
from tokenmill.secrecy import scrub_message


@contextmanager
def about(label: str) -> Iterator[None]:
    """Begin any error with what it is about."""
    try:
        yield
    except TokenmillError as error:
        if label:
            error.args = (scrub_message(f"{label}: {error}"),)
        raise
