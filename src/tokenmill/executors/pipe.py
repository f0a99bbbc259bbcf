"""Messages between a process and one that it forked. multiprocessing's pipe copies an array four more times."""

import pickle
import socket
from contextlib import suppress
from typing import Any

from typing_extensions import Self


class Pipe:
    def __init__(self, end: socket.socket) -> None:
        with end:  # The socket stays open for as long as its file does.
            end.setblocking(True)  # The program may have set a default timeout.
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)  # A chunk needs fewer wake-ups.
            self._file = end.makefile("rwb")

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        one, other = socket.socketpair()
        return cls(one), cls(other)

    def send(self, message: Any) -> None:
        # In two steps, so that a message which cannot be pickled leaves nothing in the pipe.
        arrays: list[pickle.PickleBuffer] = []
        rest = pickle.dumps(message, 5, buffer_callback=arrays.append)
        pickle.dump((rest, arrays), self._file, 5)
        self._file.flush()

    def receive(self) -> Any:
        try:
            rest, arrays = pickle.load(self._file)
        except pickle.UnpicklingError:  # The sender died in mid-message.
            raise EOFError from None
        return pickle.loads(rest, buffers=arrays)

    def close(self) -> None:
        with suppress(OSError):  # Closing may flush the rest of a message to a dead process.
            self._file.close()
