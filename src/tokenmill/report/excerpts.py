"""Short stretches of documents, cut at the edges of their tokens."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from tokenmill.core.arrays import Array
from tokenmill.dataset.reading import Dataset, decode
from tokenmill.dataset.spans import read_span
from tokenmill.errors import TokenmillError
from tokenmill.storage.secrets import blanked
from tokenmill.tokenizer import Tokenizer

_MOST_JOINED = 8  # tokens, in search of a character's end


class ShownToken(NamedTuple):
    text: str
    tokens: int  # It is above 1 where a character is cut between tokens.
    trained: bool  # It is false throughout plain text, which has no mask to show.
    is_marker: bool


class Excerpt(NamedTuple):
    head: list[ShownToken]
    left_out: int = 0  # The tokens between the head and the tail.
    tail: tuple[ShownToken, ...] = ()


def tokenizer_of(dataset: Dataset) -> Tokenizer | None:
    """Another tool's files may name none, or one that is not at hand. Their ids are then shown."""
    try:
        return dataset.tokenizer
    except TokenmillError:
        if dataset.manifest and not dataset.missing:
            raise
        return None


def marker_ids(dataset: Dataset) -> set[int]:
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


def _shown(dataset: Dataset, document: int, start: int, stop: int) -> list[ShownToken]:
    ids, mask = read_span(dataset, document, start, stop)
    mask = mask & dataset.contents.masked
    if (tokenizer := tokenizer_of(dataset)) is None:
        return [
            ShownToken(f"{each} ", 1, trained, False) for each, trained in zip(ids.tolist(), mask.tolist())
        ]
    runs, markers = list(_decoded(tokenizer, ids)), marker_ids(dataset)
    whole = blanked("".join(text for text, _, _ in runs))
    places = pairwise(accumulate((len(text) for text, _, _ in runs), initial=0))
    return [
        ShownToken(whole[low:high], last - first, bool(mask[first]), ids[first] in markers)
        for (low, high), (_, first, last) in zip(places, runs)
    ]


def excerpt(dataset: Dataset, document: int, start: int, stop: int, most: int) -> Excerpt:
    """At most `most` tokens. A longer stretch shows both its ends, since a chat's answer comes last."""
    if stop - start <= most:
        return Excerpt(_shown(dataset, document, start, stop))
    half = most // 2
    head, tail = (_shown(dataset, document, at, at + half) for at in (start, stop - half))
    return Excerpt(head, stop - start - 2 * half, tuple(tail))
