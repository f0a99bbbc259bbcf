"""Inputs behind any fsspec URL."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import fsspec

from tokenmill.errors import TokenmillError
from tokenmill.schema import Input


def _filesystem(url: str) -> tuple[Any, str]:
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise TokenmillError(f"{url} cannot be opened: {error}") from None
    return filesystem, path


def list_files(url: str) -> tuple[str, str, list[Input]]:
    filesystem, path = _filesystem(url)
    if glob.has_magic(path):
        how, found = "glob", filesystem.glob(path, detail=True)
    else:
        how, found = "file" if filesystem.isfile(path) else "folder", filesystem.find(path, detail=True)
    files = [
        Input(filesystem.unstrip_protocol(name), info["size"], filesystem.ukey(name))
        for name, info in found.items()
        if info["type"] == "file"
    ]
    return how, url, files


@contextmanager
def open_input(file: Input) -> Iterator[BinaryIO]:
    filesystem, path = _filesystem(file.url)
    with filesystem.open(path, "rb") as stream:
        yield stream
    if filesystem.ukey(path) != file.version:
        raise TokenmillError(f"{file.url} changed during the build. Run again with --update.")
