"""Finding all the pieces of an item in order, with a label such as `B.`, `(ii)` or `Option 2:` between any two.

Labels break the runs of words that cross from one choice to the next, and a short choice has no run of its own.
So a few words of one piece are looked up, and the other pieces are followed from there in both directions.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tokenmill.core.arrays import Array, offsets_of
from tokenmill.curate.decontaminate.lookups import ItemTexts, Lookup, Sieve, ranges, run_starts
from tokenmill.curate.words import Words, grams

ANCHOR = 3  # Words. An item needs a piece that is so long.
_LONGEST_LABEL = 4  # Words, as in "Choose from these: A".
_ANCHORS_AT_A_TIME = 1 << 14


class LabelledItems:
    def __init__(self, items: Sequence[int], pieces: Sequence[Sequence[Array]]) -> None:
        """Each of `items` has some `pieces`, which are hashes of words. The pieces of all are numbered as one run."""
        flat = [piece for own in pieces for piece in own]
        words = np.concatenate(flat)
        self._items, self._bounds = np.array(items), offsets_of(list(map(len, pieces)))
        self._lengths = np.array(list(map(len, flat)))
        self._owners = np.repeat(np.arange(len(items)), np.diff(self._bounds))
        offsets = offsets_of(self._lengths)[:-1]
        self._hashes = ItemTexts(words).hashes(offsets, self._lengths)

        counts = np.maximum(self._lengths - ANCHOR + 1, 0)
        starts, homes = ranges(offsets, counts), np.repeat(np.arange(len(flat)), counts)
        keys = grams(words, ANCHOR)[starts]
        # What is rare in the benchmark is likely to be rare in the documents too.
        _, which, sharing = np.unique(keys, return_inverse=True, return_counts=True)
        order = np.lexsort((-self._lengths[homes], sharing[which], self._owners[homes]))
        rarest = order[run_starts(self._owners[homes[order]])]
        self._homes, self._depths = homes[rarest], starts[rarest] - offsets[homes[rarest]]
        self._anchors, self._sieve = Lookup(keys[rarest], np.arange(len(items))), Sieve(keys[rarest])

    def _lie_at(self, text: ItemTexts, pieces: Array, starts: Array, limits: Array) -> Array:
        """Whether each piece lies at its start, within the limits of its document."""
        lengths = self._lengths[pieces]
        fits: Array = (starts >= limits[:, 0]) & (starts + lengths <= limits[:, 1])
        fits[fits] = text.hashes(starts[fits], lengths[fits]) == self._hashes[pieces[fits]]
        return fits

    def _follow(self, text: ItemTexts, homes: Array, starts: Array, limits: Array, step: int) -> Array:
        """For pieces that were found: where their item's last piece (or with -1, its first) starts, or else -1."""
        owners, reached = self._owners[homes], np.full(len(homes), -1)
        goals = self._bounds[owners + 1] - 1 if step > 0 else self._bounds[owners]
        trails, pieces, gaps = np.arange(len(homes)), homes, np.arange(_LONGEST_LABEL + 1)
        while len(trails):
            is_done = pieces == goals[trails]
            reached[trails[is_done]] = starts[is_done]
            trails, pieces, starts = (each[~is_done].repeat(len(gaps)) for each in (trails, pieces, starts))
            # A label may be spelled like a choice, so every gap that fits is followed.
            distances = self._lengths[np.minimum(pieces, pieces + step)] + np.resize(gaps, len(trails))
            pieces, starts = pieces + step, starts + step * distances
            kept = np.flatnonzero(self._lie_at(text, pieces, starts, limits[trails]))
            kept = kept[np.unique(trails[kept] << 32 | starts[kept], return_index=True)[1]]
            trails, pieces, starts = trails[kept], pieces[kept], starts[kept]
        return reached

    def find(self, words: Words) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Documents and the items that they hold, with the words at which each match starts and stops."""
        keys = grams(words.hashes, ANCHOR)
        if not len(known := self._sieve.known(keys)):
            return
        text = ItemTexts(words.hashes)
        for low in range(0, len(known), _ANCHORS_AT_A_TIME):
            places = known[low : low + _ANCHORS_AT_A_TIME]
            which, owners = self._anchors.look_up(keys[places])
            documents = words.offsets.searchsorted(places[which], "right") - 1
            limits = words.offsets[documents[:, None] + np.arange(2)]
            homes, starts = self._homes[owners], places[which] - self._depths[owners]
            found = np.flatnonzero(self._lie_at(text, homes, starts, limits))
            firsts, lasts = (
                self._follow(text, homes[found], starts[found], limits[found], step) for step in (-1, 1)
            )
            is_whole = (firsts >= 0) & (lasts >= 0)
            owners = owners[found[is_whole]]
            stops = lasts[is_whole] + self._lengths[self._bounds[owners + 1] - 1]
            yield documents[found[is_whole]], self._items[owners], firsts[is_whole], stops
