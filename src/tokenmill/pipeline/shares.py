"""A `--task` share holds no lease, so it leaves a sign of life for `status` to read."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenmill.core.paths import WORK
from tokenmill.core.schema import dump
from tokenmill.errors import TokenmillError
from tokenmill.storage.folder import Folder
from tokenmill.storage.lease import EXPIRY, Holder

_SHARES = f"{WORK}/shares"


@contextmanager
def at_work(folder: Folder, share: int) -> Iterator[None]:
    """The sign stays only if the share stops early, and then it gives the cause."""
    me, name, over = Holder.this_process(), f"{_SHARES}/{share}", threading.Event()

    def sign() -> None:
        me.beat()
        with suppress(OSError, TokenmillError, UnicodeError):  # The work does not depend on the sign.
            if folder.sizes(WORK):  # A dataset that was published meanwhile gets no new work folder.
                folder.write(name, dump(me))

    def keep_signing() -> None:
        while not over.wait(EXPIRY / 6):
            sign()

    sign()
    heart = threading.Thread(target=keep_signing, daemon=True)
    heart.start()
    try:
        yield
    except BaseException as error:
        me.end_with(error)
        raise
    finally:
        over.set()
        heart.join()
        if me.ended:
            sign()
        else:
            folder.remove(name)


def share_holders(folder: Folder) -> list[Holder]:
    """The shares that are running or have stopped early."""
    holders = []
    for name in filter(str.isdecimal, folder.sizes(_SHARES)):
        with suppress(TokenmillError):  # A damaged sign says nothing.
            holders.append(folder.read_json(f"{_SHARES}/{name}", Holder))
    return list(filter(None, holders))
