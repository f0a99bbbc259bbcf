"""The files that lay among a dataset's inputs and were not read."""

from collections import Counter
from collections.abc import Mapping

from tokenmill.core.paths import LEFT_OUT
from tokenmill.core.schema import load
from tokenmill.storage.folder import Folder


def stored_left_out(folder: Folder, name: str = LEFT_OUT) -> dict[str, str]:
    """By each file's path or URL, the reason. A dataset that left nothing out has no such list."""
    data = folder.find(name)
    return {} if data is None else load(data, dict[str, str], folder.path(name))


def count_left_out(files: Mapping[str, str]) -> dict[str, dict[str, int]]:
    """What a summary says of them."""
    return {"left_out": dict(sorted(Counter(files.values()).items()))} if files else {}
