"""Checking a dataset's files other than its shards, before anything that they say is copied or relied on."""

from msgspec import Struct

from tokenmill.core.paths import BUILT, MANIFEST
from tokenmill.core.schema import File, check_seal
from tokenmill.storage.checking import check_files
from tokenmill.storage.folder import Folder


class _BookkeepingFiles(Struct):
    """The part of `built.json` that lists them. Datasets of the first release have no such list."""

    files: list[File] = []


def check_bookkeeping(folder: Folder) -> None:
    if data := folder.find(MANIFEST):
        check_seal(data, folder.path(MANIFEST))
    if listed := folder.read_json(BUILT, _BookkeepingFiles):
        check_files(folder, listed.files)
