"""One builder at a time in an output folder, on any storage that can create a file if it is absent.

Leases are numbered files. Whoever creates the next number holds the lease, so taking over from a dead
holder has no race. The holder rewrites its file every few seconds. It is dead if its process is known
to be gone, or if the file stays the same for `EXPIRY` seconds of the waiter's own clock.

Processes that each do a share of the work (--task) need no lease, but keep the same heartbeat for `status`.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from typing_extensions import Self

from tokenmill.core.paths import LEASES, WORK
from tokenmill.core.schema import dump
from tokenmill.errors import TokenmillError
from tokenmill.storage import is_url
from tokenmill.storage.disk import unique
from tokenmill.storage.folder import Folder

log = logging.getLogger(__name__)

EXPIRY = 30.0
_BEATS_PER_EXPIRY = 6
_SHARES = f"{WORK}/shares"
_CLOCKS_AGREE_WITHIN = 900.0  # Seconds. Object stores refuse a machine whose clock is further off.
_SPARE = f"{LEASES}/spare"  # It holds the room in which a full disk can still be given as the cause.
_ended: set[str] = set()  # Leases that this process has ended, even if a failing disk kept it from saying so.


class Holder(msgspec.Struct):
    """What a lease file says about the process that holds it."""

    id: str = ""
    host: str = "another machine"
    pid: int = 0
    pid_space: str = ""
    started: str = ""
    beats: int = 0
    ended: bool = False
    failure: str = ""
    interrupted: bool = False
    beat_at: float = 0.0  # By the holder's own clock.

    @classmethod
    def this_process(cls) -> Self:
        space = _pid_space()
        return cls(unique(), os.uname().nodename, os.getpid(), space, space and _started(os.getpid()))

    def end_with(self, error: BaseException) -> None:
        self.ended, self.interrupted = True, not isinstance(error, Exception)
        if not self.interrupted:  # After Ctrl-C a waiter takes over, instead of failing too.
            self.failure = str(error) or ascii(error)

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def alive(self) -> bool | None:
        """Whether the holder is still running, or None if this machine cannot tell."""
        if self.ended or self.id in _ended:
            return False
        if self.pid_space and self.pid_space == _pid_space():
            with suppress(OSError):
                return _started(self.pid) == self.started
            try:
                os.kill(self.pid, 0)
            except ProcessLookupError:
                return False
            except OSError:  # another user's, and hidden from us
                pass
        return None

    def cause(self) -> str:
        """Why a holder that no longer runs has stopped. It is empty if that is not known."""
        if self.interrupted:
            return "It was interrupted, by Ctrl-C or a request to stop."
        if self.ended or self.id in _ended:
            return self.failure
        return f"Its {self} was killed, or that machine went down."


def _pid_space() -> str:
    """What a pid is relative to. Containers can share a host name and see different processes."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _started(pid: int) -> str:
    """When the process began, which tells it from a later one with its pid. Empty for a zombie."""
    state, *rest = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return "" if state in "ZX" else rest[18]


def _numbers(folder: Folder) -> list[int]:
    return sorted(int(name) for name in folder.sizes(LEASES) if name.isdecimal())


def _read(folder: Folder, number: int) -> Holder:
    try:
        return msgspec.json.decode(folder.find(f"{LEASES}/{number}") or b"", type=Holder)
    except (msgspec.DecodeError, UnicodeError):  # created but not yet written
        return Holder()


def current_holder(folder: Folder) -> Holder | None:
    numbers = _numbers(folder)
    return _read(folder, numbers[-1]) if numbers else None


def still_running(look: Callable[[], list[Holder]]) -> list[Holder]:
    """Those of the holders from `look` that run.

    One that this machine cannot see is judged by its last beat. In doubt, this waits for the next beat.
    """
    holders, now = look(), time.time()
    unseen = [holder for holder in holders if holder.alive() is None]
    running = [holder for holder in holders if holder.alive()]
    running += [holder for holder in unseen if abs(now - holder.beat_at) <= EXPIRY]
    if running or all(holder.beat_at and now - holder.beat_at > _CLOCKS_AGREE_WITHIN for holder in unseen):
        return running
    for _ in range(10):  # A holder's clock may simply differ from ours.
        time.sleep(EXPIRY / 40)
        if beating := [holder for holder in look() if holder not in holders and not holder.ended]:
            return beating
    return []


class Heartbeat:
    """A thread that counts up a holder's beats and has each one written, for as long as the holder works."""

    def __init__(self, holder: Holder, write: Callable[[], None]) -> None:
        self._holder, self._write, self._stopped = holder, write, threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)

    def beat(self) -> None:
        self._holder.beats, self._holder.beat_at = self._holder.beats + 1, time.time()
        with suppress(OSError, TokenmillError, UnicodeError):  # A missed beat must not stop the work.
            self._write()

    def _keep_beating(self) -> None:
        while not self._stopped.wait(EXPIRY / _BEATS_PER_EXPIRY):
            self.beat()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()


class Lease:
    """Entering waits for the lease. If the holder that it waited for fails, it raises that failure."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._me = Holder.this_process()
        self._heartbeat = Heartbeat(self._me, self._renew)
        self.waited = False

    def __enter__(self) -> Self:
        seen, since, pause, announced = None, 0.0, 0.02, False
        while True:
            numbers = _numbers(self._folder)
            holder = _read(self._folder, numbers[-1]) if numbers else Holder(ended=True)
            if holder != seen:
                seen, since = holder, time.monotonic()
            if holder.failure and self.waited:
                raise TokenmillError(f"The build in {self._folder.url} by {holder} failed: {holder.failure}")
            alive = holder.alive()
            # A holder that died between creating its file and writing it will never beat.
            patience = EXPIRY if holder.id else EXPIRY / 10
            if alive is False or (alive is None and time.monotonic() - since > patience):
                if self._take(numbers):
                    self._heartbeat.start()
                    return self
            elif not announced:
                log.warning("Waiting for %s, which is building %s.", holder, self._folder.url)
                self.waited = announced = True
            time.sleep(pause)
            pause = min(pause * 1.5, 1.0)

    def _take(self, before: list[int]) -> bool:
        """Try to create the number after those in `before`, and say whether that won the lease."""
        self._number = before[-1] + 1 if before else 0
        self._name = f"{LEASES}/{self._number}"
        self._me.beat_at = time.time()
        try:
            if not self._folder.create(self._name, dump(self._me)):
                self.waited = True
                return False
        except FileNotFoundError:  # the last holder was just removing the directory
            return False
        others = set(_numbers(self._folder)) - {self._number}
        if others - set(before):  # Someone else took a number since the listing.
            self._folder.remove(self._name)
            return False
        if others:  # their holder died, so waiting for it brought no result
            self.waited = False
        with suppress(OSError):  # only the highest number counts
            for name in self._folder.sizes(LEASES):
                if not name.isdecimal() or int(name) in others:
                    self._folder.remove(f"{LEASES}/{name}")
            if not is_url(self._folder.url):
                self._folder.write(_SPARE, os.urandom(8192))
        return True

    def _renew(self) -> None:
        self.check()
        self._folder.write(self._name, dump(self._me))

    def check(self) -> None:
        """Call before any step that another holder must not see half done."""
        holder = current_holder(self._folder)
        if holder is None or holder.id != self._me.id:
            raise TokenmillError(
                f"This build stalled for over {EXPIRY:.0f} s and another took over {self._folder.url}. "
                "Run the same command again to wait for it."
            )

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._heartbeat.stop()
        try:
            self._release(error)
        finally:
            _ended.add(self._me.id)

    def _release(self, error: BaseException | None) -> None:
        with suppress(OSError, TokenmillError):
            self.check()
            if not is_url(self._folder.url):
                with suppress(OSError):
                    self._folder.remove(_SPARE)
            if error is not None:
                self._me.end_with(error)
                with suppress(OSError, UnicodeError):  # A full disk must not leave the lease held.
                    return self._folder.write(self._name, dump(self._me))
            self._folder.remove(self._name)


@contextmanager
def holding_share(folder: Folder, share: int) -> Iterator[None]:
    """The share's file stays only if the work stops early, and then it gives the cause."""
    me, name = Holder.this_process(), f"{_SHARES}/{share}"

    def write() -> None:
        if folder.sizes(WORK):  # A dataset that was published meanwhile gets no new work folder.
            folder.write(name, dump(me))

    heartbeat = Heartbeat(me, write)
    heartbeat.beat()
    heartbeat.start()
    try:
        yield
    except BaseException as error:
        me.end_with(error)
        raise
    finally:
        heartbeat.stop()
        if me.ended:
            heartbeat.beat()
        else:
            folder.remove(name)


def all_holders(folder: Folder) -> list[Holder]:
    """The holder of the lease, and those of the shares that are running or have stopped early."""
    holders = [current_holder(folder)]
    for name in filter(str.isdecimal, folder.sizes(_SHARES)):
        with suppress(TokenmillError):  # A damaged file says nothing.
            holders.append(folder.read_json(f"{_SHARES}/{name}", Holder))
    return list(filter(None, holders))
