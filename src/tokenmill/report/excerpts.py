"""Short stretches of documents, cut at the edges of their tokens, and paths as the page shows them."""

import os
import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from tokenmill.core.arrays import Array
from tokenmill.curate.decontaminate.leaks import CONTEXT, Leak
from tokenmill.dataset.split import DatasetSplit, decode, read_span
from tokenmill.errors import TokenmillError
from tokenmill.secrecy import blanked
from tokenmill.tokenizer import Tokenizer


def near(path: str) -> str:
    """A path below the current folder is shown from there, since the page's reader has other folders."""
    return path.removeprefix(os.getcwd() + os.sep)


_MOST_JOINED = 8  # tokens, in search of a character's end
_LONGEST_ADDRESS = 4096  # tokens


class ShownToken(NamedTuple):
    text: str
    tokens: int  # It is above 1 where a character is cut between tokens.
    trained: bool  # It is false throughout plain text, which has no mask to show.
    is_marker: bool


class Excerpt(NamedTuple):
    head: list[ShownToken]
    left_out: int = 0  # The tokens between the head and the tail.
    tail: tuple[ShownToken, ...] = ()


def tokenizer_of(dataset: DatasetSplit) -> Tokenizer | None:
    """Another tool's files may name none, or one that is not at hand. Their ids are then shown."""
    try:
        return dataset.tokenizer
    except TokenmillError:
        if dataset.manifest and not dataset.missing:
            raise
        return None


def marker_ids(dataset: DatasetSplit) -> set[int]:
    contents = dataset.contents
    ends = (each for each in (contents.bos, contents.eos) if each is not None)
    return {*dataset.tokenizer.special_tokens.values(), *ends, *(contents.fim or ())}


def _decoded(tokenizer: Tokenizer, ids: Array) -> Iterator[tuple[str, int, int]]:
    """The text of each shortest run of tokens that holds whole characters, with where the run starts and stops."""
    before = start = 0
    for stop in range(1, len(ids) + 1):
        # Each run is decoded after the one before, because some decoders drop a leading space.
        text = decode(tokenizer, ids[before:stop])
        if not text.endswith("\ufffd") or stop - start == _MOST_JOINED or stop == len(ids):
            yield text[len(decode(tokenizer, ids[before:start])) :], start, stop
            before, start = start, stop


def _blanked_in_place(dataset: DatasetSplit, document: int, start: int, stop: int, text: str) -> str:
    """A stretch may begin or end inside an address, which only the text around it reveals."""
    before, after = (
        decode(dataset.tokenizer, read_span(dataset, document, *bounds).ids)
        for bounds in ((max(start - _LONGEST_ADDRESS, 0), start), (stop, stop + _LONGEST_ADDRESS))
    )
    return blanked(before + text + after)[len(before) : len(before) + len(text)]


def _shown(dataset: DatasetSplit, document: int, start: int, stop: int) -> list[ShownToken]:
    ids, mask = read_span(dataset, document, start, stop)
    mask = mask & dataset.contents.masked
    if (tokenizer := tokenizer_of(dataset)) is None:
        return [
            ShownToken(f"{each} ", 1, trained, False) for each, trained in zip(ids.tolist(), mask.tolist())
        ]
    runs, markers = list(_decoded(tokenizer, ids)), marker_ids(dataset)
    whole = _blanked_in_place(dataset, document, start, stop, "".join(text for text, _, _ in runs))
    places = pairwise(accumulate((len(text) for text, _, _ in runs), initial=0))
    shown = []
    for (low, high), (text, first, last) in zip(places, runs):
        is_marker = ids[first] in markers  # One that follows an address is no part of it.
        shown.append(
            ShownToken(text if is_marker else whole[low:high], last - first, bool(mask[first]), is_marker)
        )
    return shown


def excerpt(dataset: DatasetSplit, document: int, start: int, stop: int, most: int) -> Excerpt:
    """At most `most` tokens. A longer stretch shows both its ends, since a chat's answer comes last."""
    if stop - start <= most:
        return Excerpt(_shown(dataset, document, start, stop))
    half = most // 2
    head, tail = (_shown(dataset, document, at, at + half) for at in (start, stop - half))
    return Excerpt(head, stop - start - 2 * half, tuple(tail))


def passage(leak: Leak) -> tuple[str, str, str]:
    """The text before a match, the match, and the text after it."""
    before, match, after = leak["before"], leak["match"], leak["after"]
    # A word that the context cuts may be the rest of an address, so it is left out.
    if len(before) == CONTEXT:
        before = re.sub(r"\A[!-~]*", "…", before, count=1)
    if len(after) == CONTEXT:
        after = re.sub(r"[!-~]*\Z", "…", after, count=1)
    whole, closing = blanked(before + match + after), len(before) + len(match)
    return whole[: len(before)], whole[len(before) : closing], whole[closing:]
