"""Files that several processes use at once, on a disk that other machines may share. NumPy is not imported."""

import errno
import fcntl
import io
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, TypeVar

import xxhash

T = TypeVar("T")
DRAFT_SUFFIX = ".part"
# How Lustre, NFS and others refuse `flock`. Cray's DVS gives 524, a number of the kernel's that has no name.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, 524)
_STALE_ATTEMPTS = 8


def unique() -> str:
    return os.urandom(8).hex()


def private_temporary(parent: str | None = None) -> str:
    """A directory on this machine that all of this user's processes share, and nobody else can touch."""
    import tempfile

    path = os.path.join(parent or tempfile.gettempdir(), f"tokenmill-{os.getuid()}")
    os.makedirs(path, 0o700, exist_ok=True)
    if os.lstat(path).st_uid != os.getuid():
        raise PermissionError(errno.EACCES, "It belongs to another user; set TMPDIR", path)
    return path


@contextmanager
def _flocked(path: str, flags: int) -> Iterator[None]:
    with io.FileIO(path, "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | flags)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing is not enough if a child process has a copy.


@contextmanager
def locked(path: str, flags: int = 0) -> Iterator[None]:
    """Hold a lock on a file, against every other thread and process on this machine.

    Other machines that share the disk may not be kept out, so a file written under it needs a name of its own.
    """
    with ExitStack() as held:
        try:
            held.enter_context(_flocked(path, flags))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            # Not TMPDIR, which may be on the same disk.
            local = private_temporary("/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp")
            held.enter_context(
                _flocked(
                    f"{local}/{xxhash.xxh3_128_hexdigest(os.fsencode(os.path.realpath(path)))}.lock", flags
                )
            )
        yield


@contextmanager
def scratch_directory() -> Iterator[str]:
    """A temporary directory for large files. Those that killed processes left on this machine are removed first."""
    import shutil

    def remove(path: str) -> None:
        shutil.rmtree(path, ignore_errors=True)
        with suppress(FileNotFoundError):
            os.unlink(f"{path}.lock")

    # Machines may share TMPDIR without seeing one another's locks.
    parent = os.path.join(private_temporary(), f"scratch-{os.uname().nodename}")
    os.makedirs(parent, exist_ok=True)
    for other in [entry.path for entry in os.scandir(parent) if entry.is_dir()]:
        with suppress(BlockingIOError), locked(f"{other}.lock", fcntl.LOCK_NB):
            remove(other)
    path = os.path.join(parent, unique())
    with locked(f"{path}.lock"):
        try:
            os.mkdir(path)
            yield path
        finally:
            remove(path)


def again_if_stale(read: Callable[[], T]) -> T:
    """NFS fails the read of a file that another machine has replaced or removed. Opening it again cures that."""
    for attempt in range(_STALE_ATTEMPTS - 1):
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(0.01 * (2**attempt - 1))
    return read()


@contextmanager
def atomic_create(path: str) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all. Several processes may do so at once.

    One that is there by then stays, because NFS kills a process whose mapped file another machine replaces.
    """
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{unique()}{DRAFT_SUFFIX}"
    try:
        with open(draft, "w+b") as file:
            yield file
        if not os.path.exists(path):
            os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)
