"""Folders that `datasets` wrote with `save_to_disk`, read as its `load_from_disk` reads them."""

import logging
import posixpath
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import msgspec

from tokenmill.core.schema import Input
from tokenmill.errors import TokenmillError, choices
from tokenmill.storage.sources import in_archive_order, open_inputs

log = logging.getLogger(__name__)

T = TypeVar("T")
_LARGEST_DESCRIPTION = 64 << 20


class _DataFile(msgspec.Struct):
    filename: str


class _SavedState(msgspec.Struct):
    files: list[_DataFile] | None = msgspec.field(name="_data_files", default=None)
    indices: list[_DataFile] | None = msgspec.field(name="_indices_data_files", default=None)


class _SavedDict(msgspec.Struct):
    splits: list[str]


class Saved(NamedTuple):
    files: dict[str, Input]  # by path
    has_splits: bool


def _described(files: dict[str, Input], paths: list[str], shape: type[T]) -> Iterator[tuple[str, T]]:
    """The folder of each of these JSON files, and what the file says of it."""
    wanted = in_archive_order([files[path] for path in paths])
    for file, opened in zip(wanted, open_inputs(wanted, lambda at, _: [(0, wanted[at].size)], 1, 1 << 20)):
        with opened as stream:
            data = stream.read(_LARGEST_DESCRIPTION)
        try:
            description = msgspec.json.decode(data.decode("utf-8-sig"), type=shape)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise TokenmillError(
                f"{file.url} is not as `save_to_disk` writes it ({error}). "
                "Save the dataset again, or name its data files."
            ) from None
        yield posixpath.dirname(file.url.partition("::")[0]), description


def _other_splits(folder: str, splits: list[str], split: str | None, files: dict[str, Input]) -> list[str]:
    chosen = split or "train"
    if chosen not in splits:
        raise TokenmillError(
            f"{folder} has no split {chosen!r}. Name one with --hub-split. {choices(chosen, splits)}"
        )
    if f"{folder}/{chosen}/state.json" not in files:
        raise TokenmillError(f"{folder}/{chosen}/state.json is missing. Copy or save the dataset again.")
    others = [name for name in splits if name != chosen]
    if others and not split:
        message = "Reading the train split of %s, and not: %s. --hub-split names another."
        log.warning(message, folder, ", ".join(others))
    return [f"{folder}/{name}/" for name in others]


def _data_paths(folder: str, state: _SavedState, files: dict[str, Input]) -> list[str]:
    if state.indices:
        raise TokenmillError(
            f"{folder} keeps the order of its rows apart, as early versions of `datasets` did. "
            "Load it, call flatten_indices(), and save it again."
        )
    paths = [f"{folder}/{file.filename}" for file in state.files or ()]
    if missing := [path for path in paths if path not in files]:
        raise TokenmillError(
            f"{missing[0]} is missing, though state.json lists it. Copy or save the dataset again."
        )
    return paths


def as_saved(files: dict[str, Input], split: str | None) -> Saved:
    """The files without the other splits, and with a saved dataset's Arrow files as its state.json lists them.

    `map`, `shuffle` and their kin leave caches beside those, which hold the same rows again or only numbers.
    """
    dicts = [path for path in files if path.endswith("/dataset_dict.json")]
    left_out: list[str] = []
    for folder, saved in _described(files, dicts, _SavedDict):
        left_out += _other_splits(folder, saved.splits, split, files)
    others = tuple(left_out)
    files = {path: file for path, file in files.items() if not path.startswith(others)}

    folders = {posixpath.dirname(path) for path in files if path.endswith((".arrow", "/dataset_info.json"))}
    states = [path for folder in sorted(folders) if (path := f"{folder}/state.json") in files]
    listed = {
        folder: _data_paths(folder, state, files)
        for folder, state in _described(files, states, _SavedState)
        if state.files is not None
    }
    kept: dict[str, Input] = {}
    for path, file in files.items():
        folder, name = posixpath.split(path)
        if name == "state.json" and folder in listed:
            kept |= {data: files[data] for data in listed[folder]}
        elif name == "state.json" and f"{folder}/dataset_info.json" in files:
            continue
        elif not (name.endswith(".arrow") and folder in listed):
            kept[path] = file
    return Saved(kept, bool(dicts))
