"""Shards that other tools wrote, with no manifest. What their files do not record must be given."""

import fnmatch
import glob
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, partial

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.core.paths import MANIFEST
from tokenmill.core.schema import Shard
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.options import Foreign
from tokenmill.shards import mindspeed
from tokenmill.shards.files import files_set_apart
from tokenmill.shards.formats import FORMATS, find_format
from tokenmill.shards.formats.base import Format, Reader
from tokenmill.shards.manifest import SHARD_NAME, Contents, TokenizerInfo, read_manifest
from tokenmill.shards.reader import ShardReader, listed_blob
from tokenmill.storage import is_url, open_folder
from tokenmill.storage.blob import Blob
from tokenmill.storage.folder import Folder
from tokenmill.values import plural

log = logging.getLogger(__name__)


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


_SCAN = 1 << 22  # tokens


class ForeignShard(ShardReader):
    def __init__(
        self, files: Mapping[str, Blob], reader: Reader, split: str, number: int, contents: Contents
    ) -> None:
        self.files, self.reader, self.split, self.first_input = files, reader, split, number
        self.tokens, self._contents = reader.tokens, contents
        if "mask" in files and files["mask"].size != self.tokens:
            raise files["mask"].damaged(f"it should have a byte for each of {self.tokens:,} tokens")

    @cached_property
    def ends(self) -> Array:
        ends = self.reader.ends()
        if ends is None:
            return self._scan()
        last = ends[-1] if len(ends) else 0
        if last != self.tokens or (np.diff(ends, prepend=0) < 0).any() or (ends < 0).any():
            is_recorded = find_format(self._contents.format).records_width(self.files)
            doubt = "" if is_recorded else f" (unless --dtype {self._contents.dtype} is wrong)"
            raise self.files.get("index", self.files["tokens"]).damaged(
                f"its document ends do not rise to the {self.tokens:,} tokens of the data{doubt}"
            )
        return ends

    def origins(self, first: int, last: int) -> Array:
        origins = super().origins(first, last)
        if (pivots := self.reader.pivots(first, last)) is not None:
            origins["pivot"] = pivots
        return origins

    def _scan(self) -> Array:
        """Find the ends of documents by their separator. Without one, the whole file is one document."""
        bos, eos = self._contents.bos, self._contents.eos
        found = [np.array([0, self.tokens])]
        if (separator := eos if bos is None else bos) is not None:
            for start in range(0, self.tokens, _SCAN):
                places = np.flatnonzero(self.ids(start, min(start + _SCAN, self.tokens)) == separator)
                found.append(places + start + (bos is None))
        return np.unique(np.concatenate(found))[1:]


def _natural(name: str) -> list[str | int]:
    """A sort key that puts shard_2 before shard_10. Its odd items are the numbers in the name."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]+)", name))]


def _token_files(names: Iterable[str], suffixes: tuple[str, ...]) -> list[str]:
    return [name for name in names if name.endswith(suffixes) and not name.startswith(".")]


def _candidates(folder: Folder, suffixes: tuple[str, ...]) -> tuple[Folder, set[str], list[str]]:
    """The folder that holds the files, the names in it that matter, and the token files that the path means."""
    if names := set(folder.sizes("")):
        names.update(files_set_apart(folder))
        return folder, names, _token_files(names, suffixes)
    directory, _, base = folder.url.rpartition("/")
    parent = open_folder(directory or "/")
    # A prefix means that name exactly, so `wiki` never takes in `wiki2`.
    exact = [base] if base.endswith(suffixes) else [base.removesuffix(".idx") + suffix for suffix in suffixes]
    # Asked for by name: with thousands of sources in one folder, listing it for each would take minutes.
    if found := [name for name in exact if _is_file(parent, name)]:
        stem = found[0].rpartition(".")[0]
        beside = {stem + ending for format in FORMATS.values() for ending in format.suffixes.values()}
        return parent, {name for name in beside if _is_file(parent, name)}, found
    if found := _token_files(
        [name for name in mindspeed.names_under(base) if _is_file(parent, name)], suffixes
    ):
        return parent, {*found, *(name.removesuffix(".bin") + ".idx" for name in found)}, found
    names = set(parent.sizes("")) if glob.has_magic(base) else set()
    return parent, names, _token_files(fnmatch.filter(names, base), suffixes)


def _is_file(folder: Folder, name: str) -> bool:
    if is_url(folder.url):
        return name in _listing(folder)
    return os.path.isfile(folder.path(name))


def _find_file(folder: Folder, name: str) -> Blob | None:
    return folder.blob(name) if _is_file(folder, name) else None


@lru_cache(1)
def _listing(folder: Folder) -> set[str]:
    return set(folder.sizes(""))


def _identify(
    folder: Folder, names: set[str], name: str, formats: list[Format]
) -> tuple[Format, dict[str, Blob]]:
    for format in formats:
        if name.endswith(suffix := format.suffixes["tokens"]):
            beside = {role: name.removesuffix(suffix) + ending for role, ending in format.suffixes.items()}
            files = {role: folder.blob(path) for role, path in beside.items() if path in names}
            if format.recognises(files):
                return format, files
    raise TokenmillError(f"{folder.path(name)} is not in the {formats[0].name} format, or lacks its index.")


def _as_listed(folder: Folder, shard: Shard, contents: Contents) -> tuple[Format, dict[str, Blob], np.dtype]:
    """Our own shard's files with their checksums. A hidden mask comes too, or prompts would be trained on."""
    format = find_format(contents.format)
    roles = {*format.suffixes, "mask"}
    files = {role: file for role, file in shard.files.items() if role in roles}
    if contents.format == "parquet":  # Its labels are its mask.
        files.pop("mask", None)
    return format, {role: listed_blob(folder, file) for role, file in files.items()}, np.dtype(contents.dtype)


def _choose_splits(names: list[str], path: Folder, split: str) -> dict[str, str]:
    """The files to open, in order, each with its split. Test files are opened only if `split` asks for them."""
    splits = splits_of(sorted(names, key=_natural), path.url)
    tests = [name for name, own in splits.items() if own == "test"]
    if split == "test" or not tests:
        return splits
    advice = 'To read a test file, name it, or give split="test".'
    if split == "train" and "train" not in splits.values():
        raise TokenmillError(f"{path.url} has no training file, and {tests[0]} is a test file. {advice}")
    log.warning(
        "%s has %s, left out: %s. %s", path.url, plural(len(tests), "test file"), ", ".join(tests[:3]), advice
    )
    return {name: own for name, own in splits.items() if own != "test"} or splits


def open_foreign(
    path: Folder, options: Foreign, split: str = "train"
) -> tuple[Folder, Contents, list[ForeignShard]] | None:
    """`path` is a folder, a file, a prefix such as Megatron's, or a glob of file names."""
    formats = [find_format(options.input_format)] if options.input_format else list(FORMATS.values())
    folder, names, found = _candidates(path, tuple({format.suffixes["tokens"] for format in formats}))
    if not found:
        return None
    dtype = np.dtype(options.dtype) if options.dtype else None
    splits, asked = _choose_splits(mindspeed.one_name_each(found), path, split), set(found)
    opened = []
    for name in splits:
        width = dtype
        if instructions := mindspeed.open_instructions(name, asked, partial(_find_file, folder)):
            opened.append((name, FORMATS["megatron"], *instructions))
            continue
        if listing := find_listing(folder, name):
            if listing[2].kind == "preference":
                raise UsageError(
                    f"{folder.path(name)} holds preference pairs, and by itself would be read as text, rejected "
                    f"answers and all. Name its dataset, {listing[0].url}."
                )
            format, files, width = _as_listed(*listing)
            if format not in formats or (
                options.dtype and dtype != width and not format.records_width(files)
            ):
                raise UsageError(
                    f"The manifest beside {folder.path(name)} says that it is {format.name}, {width}. "
                    "Leave out --input-format and --dtype."
                )
        else:
            format, files = _identify(folder, names, name, formats)
        opened.append((name, format, files, format.read(files, width)))
    kinds = {
        (format.name, reader.dtype.name, reader.tokenizer, reader.kind): name
        for name, format, _, reader in opened
    }
    if len(kinds) > 1:
        two = " and ".join(
            f"{name} ({', '.join(filter(None, kind))})" for kind, name in list(kinds.items())[:2]
        )
        raise TokenmillError(
            f"{folder.url} holds unlike files: {two}. Name one kind, with a glob or a prefix."
        )
    # Only the lowest-numbered file is sure to begin with a document, and build-nanogpt calls that one "val".
    _, format, _, reader = min(opened, key=lambda each: _natural(each[0])[1::2])
    masked = any("mask" in files or each.mask(0, 0) is not None for _, _, files, each in opened)
    contents = _describe(format, reader, options, masked)
    shards = [
        ForeignShard(files, reader, splits[name], number, contents)
        for number, (name, _, files, reader) in enumerate(opened)
    ]
    return folder, contents, shards


def _describe(format: Format, reader: Reader, options: Foreign, masked: bool) -> Contents:
    info, separator = TokenizerInfo(reader.tokenizer) if reader.tokenizer else None, reader.separator
    if options.tokenizer:
        from tokenmill.tokenizer import resolve

        tokenizer = resolve(options.tokenizer)
        info = TokenizerInfo.of(tokenizer)
        if tokenizer.max_id > np.iinfo(reader.dtype).max:
            raise UsageError(
                f"{reader.blob.url} has {reader.dtype} ids, too narrow to be from {tokenizer.name}."
            )
        separator = tokenizer.bos_id if format.separator_first and tokenizer.adds_bos else tokenizer.eos_id
    separator = separator if options.eos_id is None else options.eos_id
    # build-nanogpt puts the separator first in NumPy files, and others put it last.
    first = format.separator_first or (
        format.name == "npy"
        and reader.tokens > 0
        and _id_at(reader, 0) == separator != _id_at(reader, reader.tokens - 1)
    )
    bos, eos = (separator, None) if first else (None, separator)
    if reader.kind != "text":  # A template wrote whatever lies around a chat.
        bos = eos = None
    return Contents(format.name, reader.dtype.name, info, reader.kind, bos, eos, masked)  # type: ignore[arg-type]


def _id_at(reader: Reader, position: int) -> int:
    one = np.empty(1, reader.dtype)
    reader.read_into(one, position)
    return int(one[0])
