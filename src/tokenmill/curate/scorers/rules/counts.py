"""What the quality rules count in each document: words, lines, and repeats of lines, paragraphs and n-grams.

Gopher's two sets of rules and FineWeb's each mean something else by a line, as they do in datatrove.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.arrays import Array, offsets_of
from tokenmill.curate.scorers.rules.characters import (
    LETTER,
    LINE_BREAK,
    TERMINAL,
    WORDLIKE,
    Characters,
    has,
    packed_word,
    runs_of,
)
from tokenmill.curate.scorers.rules.words import find_words

STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")
SHORT_LINE = 30  # characters
TOP_NGRAMS, DUPLICATE_NGRAMS = range(2, 5), range(5, 11)

# Two numbers and a position are packed into one int64, so that a plain sort brings repeats together.
# No more than 2 ** _BITS words or lines can therefore be counted at once.
_BITS = 21
_LAST = (1 << _BITS) - 1
_SLOT_BITS = 17
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)

Counts = dict[str, Array]  # Each array has a number for each document.


class _Words(NamedTuple):
    """As in spaCy, a punctuation mark is one of them."""

    starts: Array
    stops: Array
    numbers: Array  # Equal words have equal numbers.
    documents: Array
    firsts: Array  # Document i has the words from firsts[i] up to firsts[i + 1].
    characters_before: Array  # The summed lengths of all earlier words.


def count_all(texts: Any) -> Counts:
    """All the counts for a `pyarrow.LargeStringArray`."""
    text = Characters(texts)
    starts, stops = find_words(text)
    packed = text.packed(starts, stops)
    numbers = _number_words(text, starts, stops, packed)
    firsts = starts.searchsorted(text.bounds)
    words = _Words(starts, stops, numbers, text.documents_at(starts), firsts, offsets_of(stops - starts))
    breaks = np.flatnonzero(has(text.traits, LINE_BREAK))
    breaks = breaks[breaks.searchsorted(text.bounds[0] - 1) : breaks.searchsorted(text.bounds[-1])]
    words_before = starts.searchsorted(breaks)
    is_newline = text.spells(breaks, "\n")
    newlines = breaks.compress(is_newline)
    return {
        "characters": text.lengths,
        **_count_words(text, words),
        **_count_stop_words(words, packed),
        **_count_symbols(text),
        **_count_bullets_and_ellipses(text, words, breaks, words_before),
        **_count_lines(text, newlines, words_before.compress(is_newline)),
        **_count_paragraphs(text, words, newlines),
        **_count_ngrams(words),
    }


def _number_words(text: Characters, starts: Array, stops: Array, packed: Array) -> Array:
    """A number for each word, which only equal words share.

    A short word is hashed to a slot, and one word gets each slot as its number. That is several times quicker
    than Arrow's hash table, which numbers the words that are left.
    """
    numbers: Array = (packed * _HASH_FACTOR >> np.uint64(64 - _SLOT_BITS)).view(np.int64)
    holders = np.zeros(1 << _SLOT_BITS, np.uint64)
    holders[numbers] = packed
    left = np.flatnonzero((holders[numbers] != packed) | (packed == 0))
    numbers[left] = len(holders) + text.numbered(starts[left], stops[left])
    return numbers


def _count_words(text: Characters, words: _Words) -> Counts:
    # Most words begin with a letter. Only the others can be marks, or have no letter at all.
    others = np.flatnonzero(~has(text.traits[words.starts], LETTER))
    starts, stops = words.starts[others], words.stops[others]
    traits = text.traits[starts]
    longer = np.flatnonzero(stops - starts > 1)
    traits[longer] = text.traits_within(starts[longer], stops[longer])
    is_mark = ~has(traits, WORDLIKE)
    everything, characters = np.diff(words.firsts), np.diff(words.characters_before[words.firsts])
    return {
        "words_and_marks": everything,
        "words": everything - text.count(starts.compress(is_mark)),
        "word_characters": characters - text.total(starts, (stops - starts) * is_mark),
        "alphabetic_words": everything - text.count(starts.compress(~has(traits, LETTER))),
    }


def _count_stop_words(words: _Words, packed: Array) -> Counts:
    return {
        word: np.diff(np.flatnonzero(packed == packed_word(word)).searchsorted(words.firsts))
        for word in STOP_WORDS
    }


def _count_symbols(text: Characters) -> Counts:
    starts, stops = runs_of(text.signs_among("."))
    single_ellipses = text.count(text.signs_among("…"))
    return {
        "hashes": text.count(text.signs_among("#")),
        "ellipses": text.total(starts, (stops - starts) // 3) + single_ellipses,
    }


def _count_bullets_and_ellipses(
    text: Characters, words: _Words, breaks: Array, words_before: Array
) -> Counts:
    """The lines of Gopher's quality rules are those of `str.splitlines`, blank ones included."""
    starts, stops = breaks[:-1] + 1, breaks[1:]
    is_no_line = text.spells(starts - 1, "\r\n")
    is_no_line[stops.searchsorted(text.bounds[1:] - 1)] = True
    is_no_line &= starts == stops

    filled = np.flatnonzero(np.diff(words_before))
    heads, tails = words.starts[words_before[filled]], words.stops[words_before[filled + 1] - 1]
    return {
        "all_lines": text.count(starts.compress(~is_no_line)),
        "bullet_lines": text.count(heads[text.spells(heads, "-") | text.spells(heads, "•")]),
        "ellipsis_lines": text.count(heads[text.spells(tails - 3, "...") | text.spells(tails - 1, "…")]),
    }


def _equal_pairs(values: Array, documents: Array) -> tuple[Array, Array]:
    """The places of the values that recur in their document, and for each the place of its next occurrence."""
    keys = (values << _BITS | documents) << _BITS | np.arange(len(values))
    keys.sort()
    ties = np.flatnonzero(np.diff(keys >> _BITS) == 0)
    return keys[ties] & _LAST, keys[ties + 1] & _LAST


def _duplicates(text: Characters, starts: Array, stops: Array) -> Array:
    """Which spans equal an earlier one of their document, in order."""
    documents, lengths = text.documents_at(starts), stops - starts
    # Few spans share their length and two sampled characters with another, and only those are read in full.
    sketches = lengths
    for sampled in (starts + lengths // 2, starts + lengths * 3 // 4):
        sketches = sketches << 7 ^ text.codes[sampled]
    is_suspect = np.zeros(len(starts), bool)
    is_suspect[np.concatenate(_equal_pairs(sketches & _LAST, documents))] = True
    suspects = np.flatnonzero(is_suspect)

    numbers = text.numbered(starts[suspects], stops[suspects])
    _, later = _equal_pairs(numbers, documents[suspects])
    return np.sort(suspects[later])


def _count_lines(text: Characters, newlines: Array, words_before: Array) -> Counts:
    """Gopher's repetition rules cut at each run of newlines. FineWeb's leave out blank lines as well."""
    starts, stops = newlines[:-1] + 1, newlines[1:]
    is_kept = starts < stops
    is_kept[starts.searchsorted(text.bounds[:-1])] = is_kept[stops.searchsorted(text.bounds[1:] - 1)] = True
    starts, stops = starts.compress(is_kept), stops.compress(is_kept)
    lengths = stops - starts
    duplicates = _duplicates(text, starts, stops)
    is_filled = np.diff(words_before).compress(is_kept) > 0
    return {
        "newlines": text.count(newlines) - 1,
        "lines": text.count(starts),
        "duplicate_lines": text.count(starts[duplicates]),
        "duplicate_line_characters": text.total(starts[duplicates], lengths[duplicates]),
        "filled_lines": text.count(starts.compress(is_filled)),
        "punctuated_lines": text.count(starts.compress(has(text.traits[stops - 1], TERMINAL))),
        "short_lines": text.count(starts.compress(is_filled & (lengths <= SHORT_LINE))),
        "duplicate_filled_line_characters": text.total(starts[duplicates], (lengths * is_filled)[duplicates]),
    }


def _count_paragraphs(text: Characters, words: _Words, newlines: Array) -> Counts:
    """Two or more newlines part paragraphs, once the space around the document is stripped."""
    filled = np.flatnonzero(np.diff(words.firsts))
    heads, tails = words.starts[words.firsts[filled]], words.stops[words.firsts[filled + 1] - 1]
    gap_starts, gap_stops = runs_of(newlines)
    is_long = gap_stops - gap_starts >= 2
    gap_starts, gap_stops = gap_starts.compress(is_long), gap_stops.compress(is_long)
    is_inside = heads.searchsorted(gap_starts) > tails.searchsorted(gap_starts, "right")
    starts = np.sort(np.concatenate([heads, gap_stops[is_inside]]), kind="stable")
    stops = np.sort(np.concatenate([tails, gap_starts[is_inside]]), kind="stable")
    duplicates = _duplicates(text, starts, stops)
    return {
        "paragraphs": text.count(starts),
        "duplicate_paragraphs": text.count(starts[duplicates]),
        "duplicate_paragraph_characters": text.total(starts[duplicates], (stops - starts)[duplicates]),
    }


def _repeated_ngrams(words: _Words) -> Iterator[tuple[int, Array, Array]]:
    """For n from 2 up, the places of the n-grams that occur more than once in their document.

    Equal n-grams come together, in the order of the text, and the last array is true for the first of each.
    An n-gram can repeat only if its first n - 1 words do, so each round has fewer to sort.
    """
    # An n-gram that runs past its document ends in a number that no word has, so it equals no other.
    following = np.full(len(words.numbers), _LAST)
    following[:-1] = words.numbers[1:]
    following[words.firsts[words.firsts > 0] - 1] = _LAST
    following <<= _BITS

    places, groups = np.arange(len(following)), words.numbers
    for n in range(TOP_NGRAMS.start, DUPLICATE_NGRAMS.stop):
        keys = groups << 2 * _BITS
        keys |= following[n - 2 :][places]
        keys |= places
        keys.sort()
        places = keys & _LAST
        keys >>= _BITS
        is_first = np.ones(len(keys) + 1, bool)
        np.not_equal(keys[1:], keys[:-1], out=is_first[1:-1])
        if n == TOP_NGRAMS.start:  # From here on, no group reaches across documents.
            documents = words.documents[places]
            is_first[1:-1] |= documents[1:] != documents[:-1]
        repeated = np.flatnonzero(~(is_first[:-1] & is_first[1:]))
        places, is_first = places[repeated], is_first[repeated]
        yield n, places, is_first
        groups = is_first.astype(np.int64).cumsum()


def _top_ngram_characters(words: _Words, n: int, places: Array, is_first: Array) -> Array:
    """The commonest n-gram's length, with a space between its words, times its count. The earliest wins a tie."""
    group_starts = np.flatnonzero(is_first)
    counts, earliest = np.diff(np.append(group_starts, len(places))), places[group_starts]
    best = 1 << _BITS | (_LAST - words.firsts[:-1])  # Where none repeats, the first wins with a count of 1.
    np.maximum.at(best, words.documents[earliest], counts << _BITS | (_LAST - earliest))
    winners = _LAST - (best & _LAST)
    lengths = words.characters_before.take(winners + n, mode="clip") - words.characters_before[winners]
    return np.where(np.diff(words.firsts) >= n, (lengths + n - 1) * (best >> _BITS), 0)


def _duplicate_ngram_characters(words: _Words, n: int, places: Array, is_first: Array) -> Array:
    """The characters of the n-grams that occurred before, with no word counted twice.

    datatrove walks through the words and jumps over each such n-gram. Here those that overlap are joined into
    a stretch, and as many whole n-grams count as fit in it, which comes to nearly the same.
    """
    places = np.sort(places.compress(~is_first).astype(np.int32))
    is_edge = np.ones(len(places) + 1, bool)
    is_edge[1:-1] = np.diff(places) >= n
    edges = np.flatnonzero(is_edge)
    starts, lasts = places[edges[:-1]], places[edges[1:] - 1]
    stops = starts + ((lasts - starts) // n + 1) * n
    characters = offsets_of(words.characters_before[stops] - words.characters_before[starts])
    return np.diff(characters[starts.searchsorted(words.firsts)])


def _count_ngrams(words: _Words) -> Counts:
    counts = {}
    for n, places, is_first in _repeated_ngrams(words):
        if n in TOP_NGRAMS:
            counts[f"top_{n}gram"] = _top_ngram_characters(words, n, places, is_first)
        else:
            counts[f"duplicate_{n}gram"] = _duplicate_ngram_characters(words, n, places, is_first)
    return counts
