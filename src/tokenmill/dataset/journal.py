"""The journal of a publication, and reading the new dataset through it before every file is in place."""

from copy import copy
from functools import cache

from msgspec import Struct

from tokenmill.core.paths import JOURNAL
from tokenmill.core.schema import File, Inside
from tokenmill.dataset.manifest import Manifest, read_manifest
from tokenmill.storage.folder import Folder


class Journal(Struct):
    manifest: Manifest | None
    clear: list[tuple[Inside, Inside | None]]  # Each old file moves aside, or is removed.
    place: list[tuple[Inside, File]]
    markers: dict[Inside, str] = {}


def _through(folder: Folder, journal: Journal) -> Folder:
    listing = cache(folder.sizes)

    def exists(path: str) -> bool:
        directory, _, name = path.rpartition("/")
        return name in listing(directory)

    before_clearing = {aside: old for old, aside in journal.clear if aside}
    view = copy(folder)
    view.elsewhere = {}
    for source, final in journal.place:
        view.elsewhere[final.path] = source if exists(source) else before_clearing.get(source, final.path)
    return view


def find_dataset(folder: Folder) -> tuple[Folder, Manifest | None]:
    """The manifest, and the folder to read its files from.

    Publishing removes the old manifest only after it has written its journal, so one of the two is always there.
    """
    if manifest := read_manifest(folder):
        return folder, manifest
    if (journal := folder.read_json(JOURNAL, Journal)) and journal.manifest:
        return _through(folder, journal), journal.manifest
    return folder, read_manifest(folder)  # Publishing may have ended since the first look.
