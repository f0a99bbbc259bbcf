"""A real NumPy file of one dimension, as build-nanogpt writes and `numpy.load` reads."""

import io
import math
import warnings
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from numpy.lib import format as npy

from tokenmill.errors import TokenmillError
from tokenmill.shards.formats.base import Format, Reader, Writer
from tokenmill.storage.blob import Blob


class _NpyWriter(Writer):
    def header(self, tokens: int) -> bytes:
        # NumPy pads a header so that the first axis can grow without moving the data.
        fields = {"descr": self.target.dtype.str, "fortran_order": False, "shape": (tokens,)}
        out = io.BytesIO()
        npy.write_array_header_1_0(out, fields)
        return out.getvalue()


class Npy(Format):
    name = "npy"
    suffixes: ClassVar = {"tokens": ".npy"}
    writer = _NpyWriter

    def recognises(self, files: Mapping[str, Blob]) -> bool:
        return files["tokens"].head(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX

    def read(self, files: Mapping[str, Blob], dtype: np.dtype | None) -> Reader:
        blob = files["tokens"]
        head = io.BytesIO(blob.head(4096))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                version = npy.read_magic(head)
                parse = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
                shape, fortran, stored = parse(head)
        except Exception:  # the header is Python source, and parsing it can raise almost anything
            raise blob.damaged("its NumPy header cannot be read") from None
        if stored.kind not in "iu" or not stored.isnative or (fortran and len(shape) > 1):
            raise TokenmillError(
                f"{blob.url} holds {stored} values. Save ids as little-endian integers in C order."
            )
        return Reader(blob, stored, head.tell(), math.prod(shape))
