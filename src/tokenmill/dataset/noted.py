"""The records that a dataset's build dropped or repaired, each with its file and line."""

from collections.abc import Iterator

from msgspec import Struct

from tokenmill.core.notes import read_notes
from tokenmill.core.paths import NOTES, REJECTED
from tokenmill.core.schema import load
from tokenmill.dataset.bookkeeping import check_bookkeeping
from tokenmill.storage.folder import Folder


class Noted(Struct, omit_defaults=True):
    file: str
    record: int
    reason: str
    problem: str = ""
    raw: str = ""


def falls_under(reason: str, wanted: str) -> bool:
    """`filter` covers `filter:too short`, and the empty text covers every reason."""
    return not wanted or f"{reason}:".startswith(f"{wanted}:")


def stored_notes(folder: Folder) -> Iterator[bytes]:
    """A dataset with nothing filtered out or repaired has no such file."""
    try:
        blob = folder.blob(NOTES)
    except FileNotFoundError:
        return iter([])
    return map(bytes, blob.chunks())


def _rejected(folder: Folder) -> Iterator[Noted]:
    rest, where = b"", folder.path(REJECTED)
    for chunk in folder.blob(REJECTED).chunks():
        *lines, rest = (rest + bytes(chunk)).split(b"\n")
        yield from (load(line, Noted, where) for line in lines)


def noted_records(folder: Folder, wanted: str, repaired: bool) -> Iterator[Noted]:
    """Of the dropped ones, the rejected come first and those that were filtered out follow."""
    check_bookkeeping(folder)
    if not repaired:
        yield from (each for each in _rejected(folder) if falls_under(each.reason, wanted))
    event = "repaired" if repaired else "filtered"
    for notes in read_notes(stored_notes(folder)):
        own = notes.only(each.event == event and falls_under(each.reason, wanted) for each in notes.remarks)
        for rows in own.batches():
            yield from (Noted(own.files[file], record, own.remarks[why].reason) for file, record, why in rows)
