"""Expected failures. Each message says what happened, where, and what to change."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tokenmill.secrecy import scrub_message


class TokenmillError(Exception):
    """The data or the job is at fault. The command exits with status 1."""

    exit_status = 1

    def __init__(self, *details: object) -> None:
        super().__init__(*(scrub_message(each) if isinstance(each, str) else each for each in details))


class UsageError(TokenmillError):
    """The call is at fault. The command exits with status 2."""

    exit_status = 2


def choices(given: str, known: Iterable[str]) -> str:
    """The advice for an unknown name. It suggests the nearest known name, or else lists them all."""
    import difflib

    names = sorted(known)
    nearest = difflib.get_close_matches(given.lower(), names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."


def is_library_failure(error: BaseException) -> bool:
    """Whether a library failed on its input. A Rust panic counts, although it is not an Exception.

    Lack of memory does not count, because blaming the input would make results depend on the machine.
    """
    known = isinstance(error, Exception) or type(error).__name__ == "PanicException"
    return known and not isinstance(error, MemoryError)


def install_advice(extra: str) -> str:
    return f"Install the {extra} extra, in tokenmill's source folder: pip install '.[{extra}]'"


@contextmanager
def explain_os_errors() -> Iterator[None]:
    """Turn a full disk, a read-only folder and similar failures into a TokenmillError."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise TokenmillError(
            f"{where}{error.strerror or error}. Fix that and run the same command again: "
            "finished work is kept."
        ) from error


@contextmanager
def about(label: str) -> Iterator[None]:
    """Begin any error with what it is about."""
    try:
        yield
    except TokenmillError as error:
        if label:
            error.args = (scrub_message(f"{label}: {error}"),)
        raise
