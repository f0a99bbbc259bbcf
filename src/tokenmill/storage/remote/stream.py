"""A remote file to read like a local one, downloaded a little ahead of its reader and only in memory."""

import fcntl
import io
import os
import time
from bisect import bisect_right
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import cycle
from typing import Any

from tokenmill.core.schema import Input
from tokenmill.storage.background import Background
from tokenmill.storage.disk import locked, private_temporary
from tokenmill.storage.remote import transport

Range = tuple[int, int]

_FIRST_CHUNK, _LARGEST_CHUNK, _LAST_CHUNK = 256 << 10, 8 << 20, 1 << 20
_SMALLEST_FETCH = 64 << 10
_LARGEST_GAP = 1 << 20


@contextmanager
def _download_slot(slots: int) -> Iterator[None]:
    """One of a few file locks that all of this user's processes on the machine share."""
    # Named after the machine, since a whole cluster may share TMPDIR.
    prefix = os.path.join(private_temporary(), f"download-{os.uname().nodename}")
    with ExitStack() as held:
        # Only the head of the queue polls: hundreds of threads doing so would take every core.
        with locked(f"{prefix}-queue-{slots}"):
            for slot in cycle(range(slots)):
                with suppress(BlockingIOError):
                    held.enter_context(locked(f"{prefix}-{slot}", fcntl.LOCK_NB))
                    break
                if slot == slots - 1:
                    time.sleep(0.002)
        yield


def chunks_of(ranges: Iterable[Range], largest: int) -> list[Range]:
    """Join and cut ranges into requests. The first and last are small, so work starts and ends soon."""
    joined: list[Range] = []
    previous = 0
    for start, end in sorted(ranges):
        if joined and start - joined[-1][1] <= min(max(end - start, previous) // 8, _LARGEST_GAP):
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        elif end > start:
            joined.append((start, end))
        previous = end - start
    chunks: list[Range] = []
    size, left = min(_FIRST_CHUNK, largest), sum(end - start for start, end in joined)
    for start, end in joined:
        while start < end:
            size = min(size, max(left // 3, _LAST_CHUNK))
            stop = end if end - start < size * 3 // 2 else start + size
            chunks.append((start, stop))
            start, size, left = stop, min(size * 2, largest), left - (stop - start)
    return chunks


class RemoteStream(io.RawIOBase):
    def __init__(self, file: Input, slots: int, ahead: int) -> None:
        self._file, self._slots, self._ahead = file, slots, ahead
        self._fetch = transport(file.url).fetcher(file)
        self._background = Background(2)
        self._chunks: list[Range] = []
        self._held: OrderedDict[Range, Future[bytes]] = OrderedDict()
        self._unplanned: deque[tuple[int, bytes]] = deque(maxlen=4)  # such as a footer, or a line's end
        self._position = 0
        self._planned: Future[None] | None = None

    def expect(self, wanted: Callable[[Any], Iterable[Range]]) -> None:
        """Start downloading. `wanted` may read this stream, a footer say, to find the ranges to come."""

        def plan() -> None:
            self._chunks = chunks_of(wanted(self), min(_LARGEST_CHUNK, self._ahead))
            self._position = 0
            self._request(0)

        self._planned = self._background.submit(plan)

    def ready(self) -> None:
        """Wait until `expect` has found the ranges, and raise any error that it met."""
        if self._planned:
            self._planned.result()

    def _download(self, start: int, end: int) -> bytes:
        with _download_slot(self._slots):
            return b"" if self.closed else self._fetch(start, end)

    def _request(self, first: int) -> None:
        """Start downloading this chunk and some after it: few at first, since a reader may stop early."""
        room = self._ahead
        for chunk in self._chunks[first : first + min(first + 2, 32)]:
            if chunk not in self._held:
                self._held[chunk] = self._background.submit(partial(self._download, *chunk))
            self._held.move_to_end(chunk)
            room -= chunk[1] - chunk[0]
            if room < 0:
                break
        while len(self._held) > 256 or sum(end - start for start, end in self._held) > 4 * self._ahead:
            self._held.popitem(last=False)

    def _at(self, position: int, count: int) -> tuple[int, bytes]:
        """Some bytes that hold the position, and where they start."""
        index = bisect_right(self._chunks, position, key=lambda chunk: chunk[0]) - 1
        if index >= 0 and position < (chunk := self._chunks[index])[1]:
            self._request(index)
            return chunk[0], self._held[chunk].result()
        for start, data in self._unplanned:
            if start <= position < start + len(data):
                return start, data
            if position == start + len(data):  # reading on past the plan
                count = max(count, min(2 * len(data), _LARGEST_CHUNK))
        limit = self._chunks[index + 1][0] if index + 1 < len(self._chunks) else self._file.size
        end = min(position + max(count, _SMALLEST_FETCH), limit)
        self._unplanned.append((position, self._download(position, end)))
        return self._unplanned[-1]

    def read(self, size: int = -1) -> bytes:
        end = self._file.size if size < 0 else min(self._position + size, self._file.size)
        views = []
        while self._position < end and not self.closed:
            start, data = self._at(self._position, end - self._position)
            views.append(memoryview(data)[self._position - start : end - start])
            self._position += len(views[-1])
        return b"".join(views)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        super().close()
        with suppress(AttributeError):  # it never opened
            self._background.close()
