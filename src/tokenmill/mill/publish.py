"""Publishing: staged shards take their final names, and the manifest is written last.

Every move is put in a journal before the first is made, and each can be repeated. So whoever finds a
journal can finish the job, and between the old manifest's removal and the new one there is no dataset.
"""

import logging
import posixpath
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from tokenmill.dataset.manifest import DOCUMENTS, MANIFEST, WORK, Contents, Manifest
from tokenmill.dataset.shard_files import shard_files as shard_files
from tokenmill.errors import TokenmillError
from tokenmill.formats import find_format
from tokenmill.mill.workspace import RECEIPTS, STAGED, read_json
from tokenmill.schema import File, Inside, Shard, dump
from tokenmill.storage.folder import Folder, unique
from tokenmill.storage.output import Output

log = logging.getLogger(__name__)

JOURNAL = f"{WORK}/journal.json"


class Journal(Struct):
    manifest: Manifest
    clear: list[tuple[Inside, Inside | None]]  # old files: each moves aside for a new name, or goes
    place: list[tuple[Inside, File]]


def name_shards(shards: Iterable[Shard], contents: Contents, prefix: str | None) -> list[Shard]:
    """The same shards with the paths that they will have once published."""
    format, named = find_format(contents.format), []
    counts: Counter[str] = Counter()
    shards = list(shards)
    digits = max(5, len(str(len(shards) - 1)))  # so that the names always sort into data order
    for shard in shards:
        stem = f"{prefix + '_' if prefix else ''}{shard.split}_{counts[shard.split]:0{digits}}"
        counts[shard.split] += 1
        directory = format.validation_folder if shard.split == "val" else ""
        visible = {role: posixpath.join(directory, stem + suffix) for role, suffix in format.suffixes.items()}
        files = {
            role: replace(file, path=visible.get(role, f"{DOCUMENTS}/{stem}.{role}"))
            for role, file in shard.files.items()
        }
        named.append(replace(shard, files=files))
    return named


def keep_as(stem: str, shards: Iterable[Shard]) -> list[Shard]:
    """The same shards with paths that are published, but hidden from trainers."""
    return [
        replace(
            shard, files={r: replace(f, path=f"{DOCUMENTS}/{stem}_{n}.{r}") for r, f in shard.files.items()}
        )
        for n, shard in enumerate(shards)
    ]


def publish(
    folder: Folder,
    manifest: Manifest,
    shards: Iterable[tuple[Shard, Shard]],
    extras: Mapping[str, Iterable[bytes]],
) -> None:
    """`shards` has each shard as it lies now and as it is to lie. `extras` are files to publish with them."""
    moves = {file.path: final.files[role] for now, final in shards for role, file in now.files.items()}
    for name, chunks in extras.items():
        output = Output(folder, f"{STAGED}/{unique()}")
        for chunk in chunks:
            output.write(chunk)
        file = output.finish()
        moves[file.path] = replace(file, path=name)
    clear: list[tuple[str, str | None]] = []
    for old in [*shard_files(folder), *(f"{DOCUMENTS}/{name}" for name in folder.sizes(DOCUMENTS))]:
        if old not in moves:
            clear.append((old, None))
        elif (final := moves.pop(old)).path != old:
            clear.append((old, aside := f"{STAGED}/{unique()}"))
            moves[aside] = final
    journal = Journal(manifest, clear, list(moves.items()))
    folder.write(JOURNAL, dump(journal))
    _carry_out(folder, journal)
    for warning in find_format(manifest.contents.format).warnings(manifest.shards):
        log.warning("%s", warning)


def finish_publishing(folder: Folder) -> bool:
    """Whether there was anything to finish."""
    if journal := read_json(folder, JOURNAL, Journal):
        _carry_out(folder, journal)
    return journal is not None


def _carry_out(folder: Folder, journal: Journal) -> None:
    def move(pair: tuple[str, str | None]) -> None:
        source, target = pair
        with suppress(FileNotFoundError):  # done before a crash
            folder.move(source, target) if target else folder.remove(source)

    folder.remove(RECEIPTS)  # some name published shards, and those names are about to change hands
    folder.remove(MANIFEST)
    folder.each(move, journal.clear)
    if journal.clear:  # from here on those names belong to new files
        folder.write(JOURNAL, dump(replace(journal, clear=[])))
    folder.each(move, [(source, final.path) for source, final in journal.place])
    expected = [final for _, final in journal.place]
    expected += [file for shard in journal.manifest.shards for file in shard.files.values()]
    listings = {name: folder.sizes(name) for name in {file.path.rpartition("/")[0] for file in expected}}
    for file in expected:
        directory, _, name = file.path.rpartition("/")
        if listings[directory].get(name) != file.size:
            folder.remove(JOURNAL)
            raise TokenmillError(
                f"{folder.path(file.path)} did not arrive whole. Run the same command again."
            )
    # By way of the workspace, so that a crash leaves no temporary file among the shards.
    folder.write(draft := f"{STAGED}/{unique()}", journal.manifest.dump())
    folder.move(draft, MANIFEST)
    folder.remove(STAGED)  # while the journal still tells a rerun to tidy up
    folder.remove(JOURNAL)
