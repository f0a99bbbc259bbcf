"""Telling a user's own code from Python and its installed packages."""

import os
import site
import sysconfig
from functools import cache


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)


def is_installed(path: str) -> bool:
    return os.path.realpath(path).startswith(_library_folders())
