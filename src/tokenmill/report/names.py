"""Paths as the report shows them."""

import os


def near(path: str) -> str:
    """A path below the current folder is shown from there, since the page's reader has other folders."""
    return path.removeprefix(os.getcwd() + os.sep)
