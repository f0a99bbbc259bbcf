"""The one publisher: staged files take their final names, and the files that mark a result as whole come last.

Every move is put in a journal before the first is made, and each can be repeated. So whoever finds a
journal can finish the job.
"""

import posixpath
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from tokenmill.core.paths import JOURNAL, MANIFEST, PENDING, PUBLISHED, RECEIPTS, STAGED, WORK
from tokenmill.core.schema import File, sealed
from tokenmill.errors import TokenmillError
from tokenmill.pipeline.workspace import Workspace
from tokenmill.shards.manifest import Journal, Manifest
from tokenmill.storage.checksums import check_files
from tokenmill.storage.disk import unique
from tokenmill.storage.folder import Folder


class Publication(NamedTuple):
    """Paths are relative to the output folder. On a local disk, files go and come in the order given."""

    moves: Mapping[str, File]  # From each file's present path to its published form.
    old: Iterable[str]  # The files of the result before. Each is removed, unless `moves` has it.
    manifest: Manifest | None = None
    markers: Mapping[str, str] = {}  # Small files, by path, that say that a result with no manifest is whole.


def publish(workspace: Workspace, output: Folder, publication: Publication) -> None:
    moves, markers = dict(publication.moves), dict(publication.markers)
    clear: list[tuple[str, str | None]] = []
    for old in publication.old:
        if old not in moves:
            clear.append((old, None))
        elif (final := moves.pop(old)).path != old:  # Another file may be about to take its name.
            aside = within(output, workspace, f"{STAGED}/{unique()}")
            clear.append((old, aside))
            moves[aside] = final
    if publication.manifest:  # A manifest must never vouch for a shard that a power cut could still take.
        output.sync([*(path for path in publication.moves if path.startswith(STAGED)), STAGED])
    else:
        markers[within(output, workspace, PUBLISHED)] = ""
    journal = Journal(publication.manifest, clear, list(moves.items()), markers)
    workspace.folder.write(JOURNAL, sealed(journal))
    _carry_out(workspace, output, journal)


def finish_publishing(workspace: Workspace, output: Folder) -> None:
    if journal := workspace.folder.read_json(JOURNAL, Journal):
        _carry_out(workspace, output, journal)
        check_files(output, [final for _, final in journal.place])  # They may have waited for a long time.


def within(output: Folder, workspace: Workspace, name: str) -> str:
    """The path of one of the workspace's files, as seen from the output folder."""
    return workspace.folder.path(name).removeprefix(output.path(""))


def _carry_out(workspace: Workspace, output: Folder, journal: Journal) -> None:
    def move(pair: tuple[str, str | None]) -> None:
        source, target = pair
        with suppress(FileNotFoundError):  # It was moved before a crash.
            if target:
                output.move(source, target)
            else:
                output.remove(source)

    markers = {path: content.encode() for path, content in journal.markers.items()}
    expected = [final for _, final in journal.place]
    if journal.manifest:
        markers[MANIFEST] = journal.manifest.dump()
        expected += [file for shard in journal.manifest.shards for file in shard.files.values()]
    workspace.folder.remove(RECEIPTS)  # Some name published shards, whose names are about to change hands.
    output.each(output.remove, markers)
    output.each(move, journal.clear)
    if journal.clear:  # From here on, those names belong to new files.
        workspace.folder.write(JOURNAL, sealed(replace(journal, clear=[])))
    output.each(move, [(source, final.path) for source, final in journal.place])
    intact = output.intact([file] for file in expected)
    lost = [file for file, whole in zip(expected, intact) if not whole]
    # Shards that stayed in place may be the only copy of their tokens, so they must get their manifest back.
    if lost and set(expected) <= {final for _, final in journal.place}:
        if not journal.manifest:  # No record would be left to say that these are ours.
            output.each(output.remove, [final.path for final in expected])
        workspace.folder.remove(JOURNAL)
        raise TokenmillError(f"{output.path(lost[0].path)} did not arrive whole. Run the same command again.")
    output.sync({posixpath.dirname(final.path) for _, final in journal.place})
    for path, content in markers.items():
        # They go by way of the workspace, so that a crash leaves no temporary file among the results.
        draft = within(output, workspace, f"{STAGED}/{unique()}")
        output.write(draft, content)
        output.move(draft, path)
    output.sync([""])
    # The journal goes last, because it tells a rerun to tidy up.
    for name in (STAGED, PENDING, WORK):
        workspace.folder.remove(name)
    if lost:
        raise TokenmillError(
            f"{output.path(lost[0].path)} did not arrive whole. Restore it, or build again with --update."
        )
