"""Megatron's reader and builder of a `.bin`/`.idx` pair, over our own code for that format."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenmill.core.arrays import Array, offsets_of
from tokenmill.errors import TokenmillError, UsageError, explain_os_errors
from tokenmill.shards.formats.base import Reader
from tokenmill.shards.formats.megatron import Index, write_index
from tokenmill.storage import is_url, locate, open_folder
from tokenmill.storage.blob import Blob
from tokenmill.values import PathLike

_Counts = Sequence[int] | Array


def _blobs(prefix: PathLike) -> tuple[Blob, Blob]:
    directory, _, name = locate(prefix).rpartition("/")
    folder = open_folder(directory or "/")
    return folder.blob(f"{name}.bin"), folder.blob(f"{name}.idx")


class IndexedDataset:
    """Reads a .bin and .idx pair, one sequence at a time.

    Arrays that it returns stay valid after it is gone. The arguments after `mmap` only tune the original.
    """

    def __init__(
        self,
        path_prefix: PathLike,
        multimodal: bool = False,
        mmap: bool = True,
        object_storage_config: object = None,
        s3_config: object = None,
        fast_cache_load: bool = False,
        sequences_per_dataset: object = None,
        dtype_code: object = None,
    ) -> None:
        self.path_prefix, self.multimodal = os.fspath(path_prefix), multimodal
        self.mmap = mmap and not is_url(self.path_prefix)
        with explain_os_errors():
            try:
                self._data, index = _blobs(path_prefix)
            except FileNotFoundError as error:
                raise TokenmillError(
                    f"{error.filename} is missing. Give a pair's path without .bin or .idx."
                ) from None
        self.index = Index(index)
        self._data.use_cache()
        Reader(self._data, self.index.dtype, tokens=self.index.tokens)  # checks the size
        if multimodal and len(self.index.modes) != len(self):
            raise TokenmillError(f"{index.url} has no modes. Leave out multimodal=True.")

    def __len__(self) -> int:
        return self.index.sequences

    def _read(self, pointer: int, count: int) -> Array:
        dtype = self.index.dtype
        if self.mmap:
            return np.frombuffer(self._data.mapped(), dtype, count, pointer)
        return self._data.read(dtype, pointer, count)

    def get(self, idx: int, offset: int = 0, length: int | None = None) -> Any:
        whole = int(self.index.lengths[idx])
        count = whole - int(offset) if length is None else int(length)
        if offset < 0 or count < 0 or offset + count > whole:
            raise IndexError(f"Sequence {idx} has {whole} tokens, not {offset} to {offset + count}.")
        tokens = self._read(int(self.index.pointers[idx]) + int(offset) * self.index.dtype.itemsize, count)
        return (tokens, self.index.modes[idx]) if self.multimodal else tokens

    def __getitem__(self, idx: int | slice) -> Any:
        if not isinstance(idx, slice):
            return self.get(idx)
        numbers = range(len(self))[idx]
        if numbers.step != 1:
            raise ValueError("A slice of an IndexedDataset must have a step of 1.")
        items = [self.get(number) for number in numbers]
        return ([tokens for tokens, _ in items], self.index.modes[idx]) if self.multimodal else items

    def read_run(self, sequences: Array, skip: int, out: Array) -> list[int]:
        """Fill `out` from some sequences end to end, without the first `skip` tokens. Returns the counts taken."""
        index, at, taken = self.index, 0, []
        width, pointers = index.dtype.itemsize, index.pointers[sequences].tolist()
        whole = self._data.mapped().view(index.dtype) if self.mmap else None
        for pointer, length in zip(pointers, index.lengths[sequences].tolist()):
            start, count = pointer // width + skip, min(length - skip, len(out) - at)
            tokens = self._read(start * width, count) if whole is None else whole[start : start + count]
            out[at : at + count] = tokens
            taken.append(count)
            at, skip = at + count, 0
        return taken

    @property
    def sequence_lengths(self) -> Array:
        return self.index.lengths

    @property
    def document_indices(self) -> Array:
        return self.index.boundaries

    def get_document_indices(self) -> Array:
        return self.index.boundaries

    @property
    def sequence_modes(self) -> Array | None:
        return self.index.modes if self.multimodal else None

    @staticmethod
    def exists(path_prefix: PathLike) -> bool:
        try:
            return bool(_blobs(path_prefix))
        except (FileNotFoundError, NotADirectoryError):
            return False


class IndexedDatasetBuilder:
    """Writes a .bin and .idx pair. An id that the dtype cannot hold is refused, where the original wraps it."""

    def __init__(self, bin_path: PathLike, dtype: Any = np.int32, multimodal: bool = False) -> None:
        self.dtype, self.multimodal = dtype, multimodal
        self.data_file = open(bin_path, "wb")  # noqa: SIM115
        self._lengths: list[Any] = []
        self._boundaries: list[Any] = [[0]]
        self._modes: list[Any] = []
        self._count = 0

    def add_sequences(self, tokens: Any, lengths: _Counts, boundaries: _Counts, modes: Any = None) -> None:
        """`boundaries` counts, from the first of these sequences, those before each end of a document."""
        given = np.asarray(tokens.detach().cpu() if hasattr(tokens, "detach") else tokens)
        stored = np.ascontiguousarray(given, self.dtype)
        if stored.dtype != given.dtype and stored.dtype.kind != "f" and not np.array_equal(stored, given):
            raise UsageError(f"An id does not fit in {stored.dtype}. Give the builder a wider dtype.")
        if stored.size != np.sum(lengths):
            raise UsageError(f"The lengths add up to {np.sum(lengths)}, but there are {stored.size} tokens.")
        self.data_file.write(stored.reshape(-1).view(np.uint8).data)
        self._lengths.append(np.array(lengths, np.int64))
        self._boundaries.append(np.array(boundaries, np.int64) + self._count)
        if self.multimodal:
            self._modes.append([0] * len(lengths) if modes is None else modes)
        self._count += len(lengths)

    def add_item(self, tensor: Any, mode: int = 0) -> None:
        self.add_sequences(tensor, [int(np.prod(np.shape(tensor)))], [], [mode])

    def add_document(self, tensor: Any, lengths: Sequence[int], modes: Sequence[int] | None = None) -> None:
        self.add_sequences(tensor, lengths, [len(lengths)], modes)

    def end_document(self) -> None:
        self._boundaries.append([self._count])

    def add_index(self, path_prefix: PathLike) -> None:
        other = IndexedDataset(path_prefix, self.multimodal)
        if other.index.dtype != self.dtype:
            raise UsageError(
                f"{path_prefix} holds {other.index.dtype}, and this builder {np.dtype(self.dtype)}."
            )
        tokens = other._read(0, other.index.tokens)
        self.add_sequences(tokens, other.sequence_lengths, other.document_indices[1:], other.sequence_modes)

    def finalize(self, idx_path: PathLike) -> None:
        self.data_file.close()
        offsets = offsets_of(np.concatenate([np.empty(0, np.int64), *self._lengths]))
        boundaries = np.concatenate(self._boundaries)
        if boundaries[-1] != self._count:
            raise UsageError(
                "The last sequences belong to no document. Call end_document() before finalize()."
            )
        with open(idx_path, "wb") as file:
            dtype, counts = np.dtype(self.dtype), (self._count, len(boundaries))
            write_index(file.write, dtype, counts, lambda: [(offsets[:-1], offsets[1:])], [boundaries])
            file.write(np.concatenate([[], *self._modes]).astype(np.int8).tobytes())
