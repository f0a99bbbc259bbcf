"""Telling whether an input is one that a dataset already holds, whatever became of its name and its times."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice

import xxhash
from msgspec.structs import replace

from tokenmill.core.schema import Input, Piece, Receipt
from tokenmill.errors import TokenmillError
from tokenmill.mill.plan.model import Built, Plan
from tokenmill.storage import is_url
from tokenmill.storage.sources import open_input

_READ = 1 << 18  # Small enough to stay in the processor's cache until it is hashed.
_LARGEST_READ_AGAIN = 256 << 20


def _version_follows_content(file: Input) -> bool:
    return is_url(file.url) or bool(file.member and file.member.compressed)


def content_hash(file: Input, start: int, end: int) -> str:
    """A hash of a range of a file. It has none if its version already follows its content."""
    if _version_follows_content(file):
        return ""
    hasher = xxhash.xxh3_128()
    with open_input(file) as stream:
        stream.seek(start)
        for offset in range(start, end, _READ):
            hasher.update(stream.read(min(_READ, end - offset)))
    return hasher.hexdigest()


def _base_name(file: Input) -> str:
    return file.url.rpartition("/")[2]


def match_held(files: Sequence[Input], built: Built) -> list[int | None]:
    """For each file, the number of the dataset's input that has the same content, if any.

    A file is compared with the inputs of its own name and then with those whose names are no longer
    listed. It is read only if its size is the same and its version is not.
    """
    held, listed, hashed = built.plan.inputs, {file.url for file in files}, cache(content_hash)
    by_name: dict[str, list[int]] = defaultdict(list)
    # Many inputs can have one size, so those that are gone are looked up by a sign that a match must share.
    gone: dict[tuple[object, ...], list[int]] = defaultdict(list)
    first_ranges: dict[int, set[tuple[int, int]]] = defaultdict(set)  # By size.
    for number, old in reversed(list(enumerate(held))):  # Each list is used from its end.
        by_name[old.url].insert(0, number)
        if old.url not in listed:
            gone[old.size, _base_name(old), old.version].append(number)
            if ranges := built.content.get(number):
                gone[(old.size, *ranges[0])].append(number)
                first_ranges[old.size].add(ranges[0][:2])
            elif ranges is not None:  # It lay past a budget, so its content played no part.
                gone[(old.size,)].append(number)

    def same(file: Input, number: int) -> bool:
        old = held[number]
        if (file.url, file.size, file.version) == (old.url, old.size, old.version):
            return True
        if file.size != old.size:
            return False
        if (ranges := built.content.get(number)) is None or _version_follows_content(file):
            # Moving a whole folder leaves the names and the versions of its files as they were.
            return (_base_name(file), file.version) == (_base_name(old), old.version)
        return all(hashed(file, start, end) == known for start, end, known in ranges)

    def signs(file: Input) -> Iterator[tuple[object, ...]]:
        yield file.size, _base_name(file), file.version
        if not _version_follows_content(file):
            yield (file.size,)
            for start, end in first_ranges[file.size]:
                yield file.size, start, end, hashed(file, start, end)

    def moved_from(file: Input) -> Iterator[int]:
        """For each sign, the first input that matches and is not yet taken."""
        for numbers in filter(None, map(gone.get, signs(file))):
            while numbers and numbers[-1] in taken:
                numbers.pop()
            yield from islice((n for n in reversed(numbers) if n not in taken and same(file, n)), 1)

    matches: list[int | None] = []
    taken: set[int | None] = set()
    for file in files:
        match = next((n for n in by_name[file.url] if same(file, n)), None)
        if match is None:
            match = min(moved_from(file), default=None)
        taken.add(match)
        matches.append(match)
    return matches


def as_held(file: Input, old: Input) -> Input:
    """The file as it is now, under the identity by which the dataset and its pieces know it."""
    known = old.identity
    return file if file.identity == known else replace(file, known_as=(known.url, known.version))


def content_read(plan: Plan, parts: Sequence[tuple[Piece, Receipt]]) -> dict[int, list[tuple[int, int, str]]]:
    """For `Built.content`. An input is left out if only some of its bytes have a hash."""
    ranges: dict[int, list[tuple[int, int, str]]] = {number: [] for number in range(len(plan.inputs))}
    for piece, receipt in parts:
        for span, known in zip(piece.spans, receipt.content):
            if known:
                ranges[span.input].append((span.start, span.end, known))
    # A token budget can stop the reading anywhere in the last piece. Files past it play no part at all.
    last = {span.input for span in parts[-1][0].spans}
    for number in {span.input for piece, _ in parts for span in piece.spans}:
        file = plan.inputs[number]
        if sum(end - start for start, end, _ in ranges[number]) < file.size:
            del ranges[number]
            if number in last and file.size <= _LARGEST_READ_AGAIN and not _version_follows_content(file):
                with suppress(OSError, TokenmillError):  # It is no longer needed for anything else.
                    ranges[number] = [(0, file.size, content_hash(file, 0, file.size))]
    return ranges
