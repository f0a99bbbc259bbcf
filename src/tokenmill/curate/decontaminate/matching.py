"""Which items some documents hold. Each n-gram of a document is followed up once, however often it occurs there."""

import numpy as np

from tokenmill.core.arrays import Array, scramble
from tokenmill.curate.decontaminate.index import ENOUGH, GRAM, ItemIndex
from tokenmill.curate.decontaminate.lookups import ItemTexts, run_starts
from tokenmill.curate.words import Words, grams

# `share` is that of the item's own words which are covered. `start` and `end` bound the match in the document.
MATCH = np.dtype([("document", "<i8"), ("item", "<i8"), ("share", "<f8"), ("start", "<i8"), ("end", "<i8")])
_OPENINGS_AT_A_TIME = 1 << 16


def _matches(*columns: Array | float) -> Array:
    rows = np.empty(np.size(columns[0]), MATCH)
    for name, column in zip(MATCH.names or (), columns):
        rows[name] = column
    return rows


def _firsts(documents: Array, keys: Array) -> Array:
    """The places at which each document first has each key."""
    return np.unique(keys + scramble(documents.astype(np.uint64)), return_index=True)[1]


def _by_coverage(index: ItemIndex, documents: Array, places: Array, keys: Array) -> Array:
    firsts = _firsts(documents, keys)
    which, starts = index.grams.look_up(keys[firsts])
    if not len(starts):
        return np.empty(0, MATCH)
    documents, places = documents[firsts[which]], places[firsts[which]]
    order = np.lexsort((starts, documents))
    documents, places, starts = documents[order], places[order], starts[order]
    items = index.offsets.searchsorted(starts, "right") - 1
    groups = run_starts(documents * len(index.lengths) + items)
    # Each n-gram adds the words that the one before it has not covered.
    new = np.maximum(starts, np.roll(starts, 1) + GRAM)
    new[groups] = starts[groups]
    covered = np.add.reduceat(starts + GRAM - new, groups)
    own = np.add.reduceat(index.own_before[starts + GRAM] - index.own_before[new], groups)
    items, middles = items[groups], groups + np.diff(groups, append=len(starts)) // 2
    # A stray n-gram far away must not stretch the passage that is shown.
    opening, length = places[middles] - (starts[middles] - index.offsets[items]), index.lengths[items]
    start = np.maximum(np.minimum.reduceat(places, groups), opening - length // 2)
    end = np.minimum(np.maximum.reduceat(places, groups) + GRAM, opening + length + length // 2)
    is_found = (own == index.own[items]) | ((2 * own >= index.own[items]) & (covered >= ENOUGH))
    return _matches(documents[groups], items, own / index.own[items], start, end)[is_found]


def _whole(index: ItemIndex, words: Words, documents: Array, places: Array, keys: Array) -> Array:
    which, lengths = index.openings.look_up(keys)
    fits = places[which] + lengths <= words.offsets[documents[which] + 1]
    which, lengths = which[fits], lengths[fits]
    if not len(which):
        return np.empty(0, MATCH)
    passage = words.hashes[places[0] : places[-1] + lengths.max()]
    hits, items = index.wholes.look_up(ItemTexts(passage).hashes(places[which] - places[0], lengths))
    firsts = _firsts(documents[which[hits]], items.astype(np.uint64))
    which, items = which[hits[firsts]], items[firsts]
    return _matches(documents[which], items, 1.0, places[which], places[which] + index.lengths[items])


def find_matches(index: ItemIndex, words: Words, token_offsets: Array) -> Array:
    """The matches in the documents that `words` are of, with their bounds in each document's own tokens."""
    keys = grams(words.hashes, GRAM)
    places = index.sieve.known(keys)
    documents = words.offsets.searchsorted(places, "right") - 1
    inside = places + GRAM <= words.offsets[documents + 1]
    hits = documents[inside], places[inside], keys[places[inside]]
    found = [_by_coverage(index, *hits)]
    for low in range(0, len(hits[0]), _OPENINGS_AT_A_TIME):
        found.append(_whole(index, words, *(each[low : low + _OPENINGS_AT_A_TIME] for each in hits)))
    if index.labelled:
        found += [_matches(held, items, 1.0, *span) for held, items, *span in index.labelled.find(words)]
    matches = np.concatenate(found)
    first = token_offsets[matches["document"]]
    matches["start"] = words.token_of(matches["start"]) - first
    matches["end"] = words.last_token_of(matches["end"] - 1) + 1 - first
    return matches
