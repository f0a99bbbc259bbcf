"""Reading columns while another process may be replacing them."""

from collections.abc import Callable
from typing import TypeVar

from tokenmill.errors import TokenmillError
from tokenmill.shards.manifest import find_dataset
from tokenmill.storage import open_folder

T = TypeVar("T")
_ATTEMPTS = 20


def steadily(url: str, read: Callable[[], T]) -> T:
    """Read again if anything was published meanwhile, since some files were then newer than their manifest."""

    def look() -> object:
        folder, manifest = find_dataset(open_folder(url))
        return manifest, folder.elsewhere

    before = look()
    for _ in range(_ATTEMPTS):
        try:
            result = read()
        except (TokenmillError, OSError):
            if (after := look()) == before:
                raise
        else:
            if (after := look()) == before:
                return result
        before = after
    raise TokenmillError(f"The columns of {url} keep changing. Try again when nothing is adding to them.")
