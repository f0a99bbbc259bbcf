"""Documents that the trainer of a dataset's format would misread. They are refused before they are written."""

from tokenmill.core.arrays import Documents
from tokenmill.errors import TokenmillError
from tokenmill.shards.formats import find_format
from tokenmill.shards.formats.base import Misreading
from tokenmill.shards.manifest import Contents, read_manifest
from tokenmill.shards.reader import OwnShard
from tokenmill.storage.folder import Folder


def find_misreading(contents: Contents, documents: Documents) -> Misreading | None:
    eos = contents.eos
    if eos is None and contents.tokenizer:  # A chat's template writes its own.
        eos = contents.tokenizer.eos_id
    return find_format(contents.format).misreading(documents, contents.kind, eos) if len(documents) else None


def holds_misreading(folder: Folder, contents: Contents) -> bool:
    """Whether the folder's dataset has this format and kind, and is misread from its first documents on."""
    manifest = read_manifest(folder)
    if manifest is None or (manifest.contents.format, manifest.contents.kind) != (
        contents.format,
        contents.kind,
    ):
        return False
    first = next(OwnShard(folder, manifest.shards[0], manifest.contents).batches())
    return find_misreading(manifest.contents, first) is not None


def refuse_misreading(contents: Contents, documents: Documents) -> None:
    if found := find_misreading(contents, documents):
        raise TokenmillError(found.problem)
