"""The rule for every command that writes: it removes or replaces only what our records list, and never an input."""

import os
from collections.abc import Collection, Iterable

from tokenmill.core.schema import Input
from tokenmill.errors import TokenmillError
from tokenmill.storage import is_url
from tokenmill.storage.folder import Folder


def true_path(url: str) -> str:
    """The one name of a file that links may give several."""
    return url if is_url(url) else os.path.realpath(url)


def stored_in(inputs: Iterable[Input]) -> set[str]:
    """The files that hold these inputs. For a member, that is its archive."""
    return {file.member.archive.url if file.member else file.url for file in inputs}


def names_in(folder: Folder, directory: str) -> list[str]:
    """All that takes up a name there, which on a disk includes folders and broken links."""
    if is_url(folder.url):
        return list(folder.sizes(directory))
    return os.listdir(folder.path(directory)) if os.path.isdir(folder.path(directory)) else []


def check_room(
    output: Folder, taken: Iterable[str], ours: Collection[str], inputs: Iterable[str], option: str = "-o"
) -> None:
    """Refuse work that would cost a file which is not ours to lose. The paths are relative to `output`.

    `taken` are the names in use among those that the result may need. `ours` are the recorded files that it replaces.
    """
    taken = list(taken)
    at_stake = {true_path(output.path(path)): path for path in (*taken, *ours)}
    if not at_stake:
        return
    if read := sorted(at_stake.keys() & set(map(true_path, inputs))):
        raise TokenmillError(
            f"{output.path(at_stake[read[0]])} is an input, and the result would replace it. "
            f"Give another {option}."
        )
    for path in sorted({*taken, *ours}):
        where = output.path(path)
        if path not in ours or (not is_url(where) and os.path.isdir(where)):
            raise TokenmillError(
                f"{where} is from another build or program: its name is one of the result's, but no record "
                f"of tokenmill's lists it. Move it away, or give another {option}."
            )
