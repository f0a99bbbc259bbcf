"""Cutting text into words as spaCy does for English, since datatrove's thresholds count spaCy's words.

Text is cut at spaces. Punctuation is peeled from both ends of each part, and every mark is a word. What is
left is the core, which is cut at infixes such as hyphens, unless it is a web or mail address.

Of spaCy's exceptions, only contractions and the commonest abbreviations are here. A script without spaces,
such as Chinese or Thai, has a word for each letter.
"""

import numpy as np
import pyarrow.compute as pc

from tokenmill.core.arrays import Array, expand_ranges
from tokenmill.core.tables import numbers_of
from tokenmill.curate.scorers.rules.characters import (
    COMBINING,
    DIGIT,
    HYPHEN,
    ICON,
    LETTER,
    LOWER,
    PREFIX,
    QUOTE,
    SPACE,
    SUFFIX,
    UNSPACED,
    UPPER,
    Characters,
    has,
    packed_word,
    runs_of,
)

ABBREVIATIONS = ("Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Jr", "Inc", "Ltd", "Co", "vs")
CONTRACTIONS = ("s", "d", "m", "ll", "re", "ve")  # Each follows an apostrophe.
ADDRESS = r"^([\w+.-]{2,}://)?([^@]+@)?([A-Za-z0-9][\w-]*\.)+[a-z]{2,}(:\d+)?([/?#].*)?$"
_LONGEST_DASH = 3
_PACKED_ABBREVIATIONS = np.array([packed_word(each) for each in ABBREVIATIONS])


def _between(text: Characters, positions: Array, before: int, after: int) -> Array:
    """Those of the positions whose neighbours have the given traits."""
    return positions.compress(
        has(text.traits[positions - 1], before) & has(text.traits[positions + 1], after)
    )


def _final_periods(text: Characters, periods: Array) -> Array:
    """The periods that would end a sentence, and not an abbreviation, if they ended a word."""
    last, second_last = text.traits[periods - 1], text.traits[periods - 2]
    is_final = has(last, LOWER | DIGIT | SUFFIX | HYPHEN) | (has(last, UPPER) & has(second_last, UPPER))
    is_final |= text.spells(periods - 1, "%") | text.spells(periods - 1, "+")
    # One small letter, as in "p. 7" and "e.g.", is an abbreviation.
    is_final &= ~(has(last, LOWER) & (has(second_last, SPACE | PREFIX) | text.spells(periods - 2, ".")))
    periods = periods.compress(is_final)
    is_abbreviation = np.zeros(len(periods), bool)
    for length in set(map(len, ABBREVIATIONS)):
        candidates = np.flatnonzero(has(text.traits[periods - length - 1], SPACE | PREFIX))
        packed = text.packed(periods[candidates] - length, periods[candidates])
        is_abbreviation[candidates] |= np.isin(packed, _PACKED_ABBREVIATIONS)
    return periods.compress(~is_abbreviation)


def _affixes(text: Characters, periods: Array, dots: Array) -> Array:
    """The positions that are peeled from either end of a part."""
    units = text.signs_among("+%$£€¥")
    pluses = units[text.spells(units, "+")]
    prefixes = [text.signs_having(PREFIX), dots, pluses[~has(text.traits[pluses + 1], DIGIT)]]
    suffixes = [
        text.signs_having(SUFFIX),
        dots,
        _final_periods(text, periods),
        units[has(text.traits[units - 1], DIGIT)],
    ]
    # A stable sort merges lists that are in order already.
    starts, stops = runs_of(np.sort(np.concatenate(prefixes), kind="stable"))
    leading = np.flatnonzero(has(text.traits[starts - 1], SPACE))
    peeled = expand_ranges(starts[leading], (stops - starts)[leading])
    starts, stops = runs_of(np.sort(np.concatenate(suffixes), kind="stable"))
    trailing = np.flatnonzero(has(text.traits[stops], SPACE))
    return np.concatenate([peeled, expand_ranges(starts[trailing], (stops - starts)[trailing])])


def _infixes(text: Characters, periods: Array, dots: Array, in_core: Array) -> Array:
    """The positions at which cores are cut: before and after each infix."""
    operators = text.signs_among("+-*^")
    operators = operators[has(text.traits[operators - 1], DIGIT)]
    periods = _between(text, periods, LOWER | QUOTE, UPPER | QUOTE)
    singles = np.concatenate(
        [
            text.signs_having(ICON),
            operators[has(text.traits[operators + 1], DIGIT) | text.spells(operators + 1, "-")],
            periods[in_core[periods - 1] & in_core[periods + 1]],
            _between(text, text.signs_among(","), LETTER, LETTER),
            _between(text, text.signs_among(":<>=/"), LETTER | DIGIT, LETTER),
        ]
    )
    starts, stops = runs_of(text.signs_having(HYPHEN))
    is_dash = has(text.traits[starts - 1], LETTER | DIGIT) & has(text.traits[stops], LETTER)
    is_dash &= stops - starts <= _LONGEST_DASH
    cuts = np.concatenate([singles, singles + 1, starts[is_dash], stops[is_dash], *runs_of(dots)])
    return np.sort(cuts.compress(in_core[cuts] & in_core[cuts - 1]), kind="stable")


def _addresses(text: Characters, periods: Array, infixes: Array, in_core: Array) -> Array:
    """The positions within the cores that have an infix, but are web or mail addresses."""
    periods = periods.compress(has(text.traits[periods + 1], LOWER) & in_core[periods])
    edges = np.flatnonzero(in_core[1:] != in_core[:-1]) + 1
    stop_edges = edges.searchsorted(periods, "right")
    stop_edges = stop_edges[np.diff(stop_edges, prepend=0) > 0]
    starts, stops = edges[stop_edges - 1], edges[stop_edges]
    has_infix = infixes.searchsorted(starts) < infixes.searchsorted(stops)
    starts, stops = starts[has_infix], stops[has_infix]
    matches = pc.match_substring_regex(text.strings(starts, stops).drop_null(), ADDRESS)
    is_address = numbers_of(matches, "?")
    return expand_ranges(starts[is_address], (stops - starts)[is_address])


def _contractions(text: Characters, in_core: Array) -> Array:
    """Where an ending such as 's or n't begins."""
    apostrophes = text.signs_among("'’")
    apostrophes = apostrophes[in_core[apostrophes - 1] & in_core[apostrophes]]
    found = [
        apostrophes[text.spells(apostrophes + 1, ending) & ~in_core[apostrophes + 1 + len(ending)]]
        for ending in CONTRACTIONS
    ]
    is_not = text.spells(apostrophes - 1, "n") & text.spells(apostrophes + 1, "t") & ~in_core[apostrophes + 2]
    return np.concatenate([*found, apostrophes[is_not] - 1])


def find_words(text: Characters) -> tuple[Array, Array]:
    """The starts and stops of all the words, in order."""
    periods = text.signs_among(".")
    is_dotted = text.spells(periods - 1, ".") | text.spells(periods + 1, ".")
    periods, dots = periods.compress(~is_dotted), periods.compress(is_dotted)

    is_space = has(text.traits, SPACE)
    affixes = _affixes(text, periods, dots)
    in_core = ~is_space
    in_core[affixes] = False

    is_cut = np.zeros(len(is_space), bool)  # A cut lies before its position.
    infixes = _infixes(text, periods, dots, in_core)
    is_cut[infixes] = True
    is_cut[_addresses(text, periods, infixes, in_core)] = False
    is_cut[_contractions(text, in_core)] = True
    is_cut[affixes] = is_cut[affixes + 1] = True
    is_cut[dots[text.spells(dots - 1, ".")]] = False  # A row of dots is one word.

    unspaced = text.beyond_ascii.compress(has(text.traits[text.beyond_ascii], UNSPACED))
    for cuts in (unspaced, unspaced + 1):
        is_cut[cuts.compress(~has(text.traits[cuts], COMBINING))] = True
    is_cut[1:] |= is_space[1:] | is_space[:-1]
    return np.flatnonzero(is_cut & ~is_space), np.flatnonzero(is_cut[1:] & ~is_space[:-1]) + 1
