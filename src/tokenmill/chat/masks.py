"""From spans of text to a mask of tokens. A token is trained on if any of it lies in a span.

The whole text is encoded at once, as at inference. Fast engines give no offsets, but where a token always
stands for the same bytes, offsets are the running sum of those lengths. That sum is checked for each chat, and
any other chat takes the reference tokenizer's offsets.
"""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise

import numpy as np

from tokenmill.chat.markers import ESCAPE, Markers
from tokenmill.chat.rendering import Span
from tokenmill.core.arrays import Array, offsets_of
from tokenmill.tokenizer import Tokenizer


def _covered(starts: Array, stops: Array, spans: Array) -> Array:
    """Which tokens, given in order by where they start and stop, overlap the spans."""
    spans = spans[spans[:, 0] < spans[:, 1]]
    firsts, lasts = stops.searchsorted(spans[:, 0], "right"), starts.searchsorted(spans[:, 1], "left")
    edges = np.maximum.accumulate(np.r_[0, np.column_stack([firsts, lasts]).reshape(-1), len(starts)])
    return np.repeat(np.arange(len(edges) - 1) % 2 == 1, np.diff(edges))


def _as_array(spans: Sequence[Span]) -> Array:
    return np.array(spans, np.int64).reshape(-1, 2)


def mask_batch(
    tokenizer: Tokenizer, texts: Sequence[str], spans: Sequence[list[Span]], ids: Array, offsets: Array
) -> Array:
    mask, doubtful = np.zeros(len(ids), bool), np.ones(len(texts), bool)
    if (lengths := tokenizer.byte_lengths) is not None:
        bounds, sizes, in_bytes = offsets_of(lengths.take(ids)), [], []
        for text, own in zip(texts, spans):
            if text.isascii():
                sizes.append(len(text))
                in_bytes.append(own)
            else:
                points = [0, *chain.from_iterable(own), len(text)]
                ends = [0, *accumulate([len(text[a:b].encode()) for a, b in pairwise(points)])]
                sizes.append(ends[-1] if tokenizer.leaves_unchanged(text) else -1)
                in_bytes.append(list(zip(ends[1:-1:2], ends[2:-1:2])))
        doubtful = np.diff(bounds[offsets]) != sizes
        sure = [own if not doubt else [] for own, doubt in zip(in_bytes, doubtful.tolist())]
        before = np.repeat(bounds[offsets[:-1]], [len(own) for own in sure])
        mask = _covered(bounds[:-1], bounds[1:], _as_array([*chain.from_iterable(sure)]) + before[:, None])
    for number in np.flatnonzero(doubtful & (np.diff(offsets) > 0)).tolist():
        _, places = tokenizer.with_offsets(texts[number], plain=False)
        start, stop = offsets[number : number + 2]
        mask[start:stop] = _covered(places[:, 0], places[:, 1], _as_array(spans[number]))
    return mask


def _unescaped_place(text: str, place: int) -> int:
    return place - len(ESCAPE) * text.count(ESCAPE, 0, place)


def encode_escaped(
    tokenizer: Tokenizer, markers: Markers, text: str, spans: list[Span]
) -> tuple[Array, Array]:
    """The ids and mask of a chat in which some marker is only text."""
    ids, bounds = tokenizer.join(list(markers.split(text)))
    moved = [(_unescaped_place(text, start), _unescaped_place(text, stop)) for start, stop in spans]
    return ids, _covered(bounds[:, 0], bounds[:, 1], _as_array(moved))
