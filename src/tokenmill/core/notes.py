"""Notes on single records: which were rejected, filtered out or repaired, and why.

A file of notes is a row of compressed frames, each for one chunk of input. So files can be joined end to
end, and neither writing nor reading one holds more than a frame.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.core.schema import Rejected

Event = Literal["rejected", "filtered", "repaired"]
NOTE = np.dtype([("input", "<i8"), ("record", "<i8"), ("remark", "<i8")])
_LENGTH_BYTES = 8
_LISTED_AT_ONCE = 4096


class Remark(NamedTuple):
    """What is said of a record. Many records share one."""

    event: Event
    reason: str
    problem: str = ""
    raw: str = ""


@dataclass(frozen=True)
class Notes:
    rows: Array  # Of NOTE, in the order of the input.
    remarks: Sequence[Remark]
    files: Sequence[str] = ()  # What the numbers of inputs stand for, once the notes have left their piece.

    @staticmethod
    def of(rejected: Sequence[Rejected], others: Iterable[tuple[Remark, Array]] = ()) -> "Notes":
        """Each of `others` has the origins of the records that its remark is about."""
        numbers: dict[tuple[str, str, str], int] = {}
        own = (
            (r.input, r.record, numbers.setdefault((r.reason, r.problem, r.raw), len(numbers)))
            for r in rejected
        )
        groups = [np.fromiter(own, NOTE, len(rejected))]
        remarks = [Remark("rejected", *words) for words in numbers]
        for remark, origins in others:
            group = np.empty(len(origins), NOTE)
            group["input"], group["record"] = origins["input"], origins["record"]
            group["remark"] = len(remarks)
            groups.append(group)
            remarks.append(remark)
        rows = np.concatenate(groups)
        return Notes(rows[np.lexsort((rows["record"], rows["input"]))], remarks)

    def __len__(self) -> int:
        return len(self.rows)

    def only(self, wanted: Iterable[bool]) -> "Notes":
        """The notes whose remarks are wanted. `wanted` has a verdict for each remark."""
        keep = np.fromiter(wanted, bool, len(self.remarks))
        rows = self.rows[keep[self.rows["remark"]]]
        rows["remark"] = (keep.cumsum() - 1)[rows["remark"]]
        return Notes(rows, list(compress(self.remarks, keep.tolist())), self.files)

    def rejected(self) -> "Notes":
        return self.only(remark.event == "rejected" for remark in self.remarks)

    def at_fault(self) -> "Notes":
        """Those that count against --max-bad."""
        return self.only(bool(remark.problem) for remark in self.remarks)

    def record(self, number: int) -> Rejected:
        input, record, remark = self.rows[number].item()
        return Rejected(input, record, *self.remarks[remark][1:])

    def batches(self) -> Iterator[list[tuple[int, int, int]]]:
        for first in range(0, len(self), _LISTED_AT_ONCE):
            yield self.rows[first : first + _LISTED_AT_ONCE].tolist()

    def frame(self) -> bytes:
        # The steps between neighbours are small numbers, which take few bytes and compress well.
        steps = np.diff(np.stack([self.rows[name] for name in ("input", "record", "remark")]), prepend=0)
        dtype = np.min_scalar_type(-int(np.abs(steps).max(initial=0)) - 1).newbyteorder("<")
        fields = self.remarks, self.files, dtype.itemsize, steps.astype(dtype).tobytes()
        data = zlib.compress(msgspec.msgpack.encode(fields), 1)
        return len(data).to_bytes(_LENGTH_BYTES, "little") + data


def _from_frame(data: bytes | bytearray) -> Notes:
    remarks, files, width, steps = msgspec.msgpack.decode(
        zlib.decompress(data), type=tuple[list[Remark], list[str], int, bytes]
    )
    columns = np.frombuffer(steps, f"<i{width}").reshape(3, -1).cumsum(axis=1, dtype="<i8")
    return Notes(np.ascontiguousarray(columns.T).view(NOTE).reshape(-1), remarks, files)


def read_notes(chunks: Iterable[bytes]) -> Iterator[Notes]:
    """The frames of a file, whose bytes may come cut anywhere. The caller checks its checksum first."""
    held = bytearray()
    for chunk in chunks:
        held += chunk
        while len(held) >= (end := _LENGTH_BYTES + int.from_bytes(held[:_LENGTH_BYTES], "little")):
            yield _from_frame(held[_LENGTH_BYTES:end])
            del held[:end]
