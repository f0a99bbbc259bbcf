"""What the manifest beside it says of one of our shards that is named by itself."""

from functools import lru_cache

from tokenmill.core.paths import MANIFEST
from tokenmill.core.schema import Shard
from tokenmill.dataset.manifest import SHARD_NAME, Contents, read_manifest
from tokenmill.formats import FORMATS
from tokenmill.storage import open_folder
from tokenmill.storage.folder import Folder

_SUBFOLDERS = {format.validation_folder for format in FORMATS.values()} - {""}


@lru_cache(1)
def _shards(url: str, version: str) -> dict[str, tuple[Shard, Contents]]:
    """A mix may name thousands of one dataset's shards, so its manifest is parsed once."""
    if (manifest := read_manifest(open_folder(url))) is None:
        return {}
    return {shard.files["tokens"].path: (shard, manifest.contents) for shard in manifest.shards}


def find_listing(folder: Folder, name: str) -> tuple[Folder, Shard, Contents] | None:
    """The dataset's folder, and its manifest's entry for a file of tokens."""
    if not SHARD_NAME.fullmatch(name.rpartition("/")[2]):
        return None
    places, (above, _, own) = [(folder, name)], folder.url.rpartition("/")
    if own in _SUBFOLDERS:
        places.append((open_folder(above or "/"), f"{own}/{name}"))
    for home, path in places:
        try:
            version = home.blob(MANIFEST).version
        except FileNotFoundError:
            continue
        if found := _shards(home.url, version).get(path):
            return home, *found
    return None
