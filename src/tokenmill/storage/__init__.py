"""Where bytes live: folders that hold datasets, files that are inputs, and the lease on an output."""

import os
import re
from typing import TYPE_CHECKING

from tokenmill.values import PathLike

if TYPE_CHECKING:
    from tokenmill.storage.folder import Folder


def is_url(path: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.-]+(://|::)", path))


def locate(path: PathLike) -> str:
    """A URL as it is; a local path made absolute."""
    name = os.fspath(path).removeprefix("file://")
    return name if is_url(name) else os.path.abspath(os.path.expanduser(name))


def open_folder(path: PathLike) -> "Folder":
    # A tokenizer is found before NumPy is imported, and its cache is in this package.
    from tokenmill.storage.folder import LocalFolder

    if is_url(url := locate(path)):
        from tokenmill.storage.remote.folder import RemoteFolder
        from tokenmill.storage.secrets import hide

        return RemoteFolder(hide(url, set()))
    return LocalFolder(url)
