"""Which split another tool's file is in. Only its name says."""

import re
from collections.abc import Sequence


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])", re.IGNORECASE)


_VALIDATION = _words("val|valid|validation")
_SPLITS = _words(
    "(?P<train>train|training)|(?P<test>test|tests|testing|testset)"
    "|(?P<val>val|valid|validation|dev|eval|evaluation|held_?out|holdout)"
)


def _split_of(name: str) -> str:
    """The last word decides, since `test_train_0.bin` is the training file of a corpus that is called test."""
    last = ["train", *(str(match.lastgroup) for match in _SPLITS.finditer(name))][-1]
    # Except that a file which says `val` anywhere is held out, as `val_from_train.bin` must be.
    return "val" if last == "train" and _VALIDATION.search(name) else last


def splits_of(names: Sequence[str], path: str) -> dict[str, str]:
    """The split of each file that `path` stands for. Files that the path itself names are simply the data."""
    splits = {name: _split_of(name) for name in names}
    found, named = set(splits.values()), _split_of(path.rpartition("/")[2])
    if found == {"val"} or found == {named}:
        return dict.fromkeys(names, "train")
    return splits
