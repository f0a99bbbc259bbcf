"""WebDataset: a tar archive in which `0.txt` is a record's text, and `0.json` has its other fields."""

import posixpath
import re
import tempfile
from collections.abc import Iterable, Iterator

from tokenmill.core.schema import Input
from tokenmill.inputs import base, identify
from tokenmill.inputs.base import FileRange, RawBlock, Reading, Reject, Row
from tokenmill.inputs.jsonl import JsonLines
from tokenmill.storage.compression import COMPRESSIONS, decompress
from tokenmill.storage.tar import read_members

Sample = dict[str, str]  # The paths of its members, by suffix: "txt", "json", "meta.json" and so on.

_PART = re.compile(rf"(.*)\.(txt|json)(?:\.({'|'.join(COMPRESSIONS)}))?", re.IGNORECASE)
_HIDDEN = re.compile(r"/(\.|__MACOSX/)")
_NOTES = re.compile(r"readme|licen[cs]e", re.IGNORECASE)
_IN_MEMORY = 16 << 20  # bytes


def _samples(paths: Iterable[str]) -> list[Sample]:
    """Members belong together if their paths differ only in the suffix, wherever they lie in the archive."""
    found: dict[str, Sample] = {}
    for path in paths:
        if (match := _PART.fullmatch(path)) and not _HIDDEN.search(path):
            found.setdefault(match[1], {})[match[2].lower()] = path
    # WebDataset ends a key at the name's first dot, so `0.meta.json` belongs to `0.txt` unless it has its own text.
    for key in [key for key, sample in found.items() if "txt" not in sample]:
        folder, name = posixpath.split(key)
        stem, _, rest = name.partition(".")
        if rest and "txt" in (owner := found.get(posixpath.join(folder, stem), {})):
            owner[f"{rest}.json"] = found.pop(key)["json"]
    return [
        sample
        for key, sample in found.items()
        if len(sample) > 1 or not _NOTES.fullmatch(posixpath.basename(key))
    ]


def members_in_samples(archive: Input, members: Iterable[Input], forced: str | None) -> set[str]:
    """The URLs of the members that `read` takes. There are none if the archive is to be read as a folder."""
    root = archive.url.partition("::")[0]
    urls = {member.url.partition("::")[0].removeprefix(root): member.url for member in members}
    samples = _samples(urls)
    if forced:
        is_webdataset = forced.lower() == "webdataset"
    else:
        others = (path for path in urls if not _PART.fullmatch(path) and not _HIDDEN.search(path))
        is_webdataset = any(len(sample) > 1 for sample in samples) and not any(map(identify, others))
    return {urls[path] for sample in samples for path in sample.values()} if is_webdataset else set()


def _fields(text: str, name: str) -> Row | Reject:
    # Line ends mean nothing in JSON, so without them the object is a line of JSON Lines.
    line = text.replace("\n", " ").strip().encode()
    if not line.startswith(b"{"):
        advice = "If the archive's files do not belong together, unpack it and give the folder."
        return Reject(0, "bad_json", f"{name} is not one JSON object. {advice}")
    fields = JsonLines(len(line), line).decode(Reading(fields=None))
    if fields.rejects:
        return fields.rejects[0]._replace(detail=f"{name}: {fields.rejects[0].detail}")
    return fields.rows[0]


def _record(parts: dict[str, bytes], sample: Sample, reading: Reading) -> Row | Reject:
    try:
        texts = {
            suffix: data.decode(reading.encoding).removeprefix("\ufeff") for suffix, data in parts.items()
        }
    except UnicodeError:
        return base.bad_encoding(0, reading)
    row: Row = {}
    for suffix in sorted(texts.keys() - {"txt"}):
        name = sample[suffix].lstrip("/")
        if isinstance(fields := _fields(texts[suffix], name), Reject):
            return fields
        if clashes := [field for field in fields if field in row and row[field] != fields[field]]:
            problem = f"{name} and another member of its sample differ in {clashes[0]!r}. Rename one field."
            return Reject(0, "bad_json", problem)
        row |= fields
    key = "txt" if reading.text_key == "txt" else "text"
    return row | ({key: texts["txt"]} if "txt" in texts else {})


def _records(source: FileRange) -> Iterator[tuple[int, Row | Reject]]:
    # The members wait in a temporary file, since a compressed or remote archive is read only forwards.
    with tempfile.SpooledTemporaryFile(_IN_MEMORY) as held:
        places: dict[str, tuple[int, int]] = {}
        for path, size, member in read_members(source.file, Input(source.name, source.size, "")):
            if (match := _PART.fullmatch(path)) and not _HIDDEN.search(path):
                start, compression = held.tell(), COMPRESSIONS.get((match[3] or "").lower())
                for chunk in decompress(member, source.name + path, size, compression, 1 << 20):
                    held.write(chunk)
                places[path] = start, held.tell() - start
        for sample in _samples(places):
            if (size := sum(places[path][1] for path in sample.values())) > base.MAX_RECORD:
                yield size, base.too_large(0)
                continue
            parts = {}
            for suffix, path in sample.items():
                held.seek(places[path][0])
                parts[suffix] = held.read(places[path][1])
            yield size, _record(parts, sample, source.reading)


def read(source: FileRange) -> Iterator[RawBlock]:
    return base.in_blocks(_records(source), source.reading)
