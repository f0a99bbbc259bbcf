"""The datasets that a column was worked out from, named so that they are found after all move together."""

import logging
import posixpath

from tokenmill.secrecy import scrub
from tokenmill.shards.manifest import Column, read_manifest
from tokenmill.storage import is_url, open_folder

log = logging.getLogger(__name__)


def name_from(path: str, other: str) -> str:
    """The other dataset's path from the folder that holds this one. For a neighbour, that is just its name."""
    parent = posixpath.dirname(path)
    if other.startswith(f"{parent}/"):
        return other.removeprefix(f"{parent}/")
    return scrub(other) if is_url(path) or is_url(other) else posixpath.relpath(other, parent)


def path_from(path: str, name: str) -> str:
    if is_url(name):
        return name
    joined = posixpath.join(posixpath.dirname(path), name)
    return joined if is_url(joined) else posixpath.normpath(joined)


def warn_of_changed(path: str, column: Column) -> None:
    """Only neighbours on a disk are looked at, so that reading a column needs no network."""
    for name, fingerprint in column.compared.items():
        other = path_from(path, name)
        if fingerprint and other != path and not is_url(other):
            manifest = read_manifest(open_folder(other))
            if manifest and manifest.fingerprint != fingerprint:
                log.warning(
                    "%s has changed since %s was compared with it. Run `tokenmill %s` again.",
                    other,
                    path,
                    column.made_by,
                )
