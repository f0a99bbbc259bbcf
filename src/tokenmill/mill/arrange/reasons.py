"""The reasons for which selecting drops a document."""

from pkgutil import resolve_name

from tokenmill.config.options import Arrangement
from tokenmill.mill.arrange.fates import SPLITS, Fates
from tokenmill.mill.arrange.validation import hold_out
from tokenmill.mill.ranks import threshold

# By the name under which its drops are counted, a function of one section's fates so far and the arrangement
# that yields arrays of the numbers of the documents to drop. They apply in order.
REASONS = {
    "where": "tokenmill.mill.arrange.unwanted:find_unmatched",
    "sample": "tokenmill.mill.arrange.unwanted:find_unsampled",
}

# The last two reasons depend on other sections, so they have stages of their own.
FATES = (*SPLITS, *REASONS, "duplicate", "max_tokens")
DUPLICATE, PAST_BUDGET = FATES.index("duplicate"), FATES.index("max_tokens")


def apply_reasons(fates: Fates, arrangement: Arrangement) -> Fates:
    """Decide all that a section can decide alone."""
    if isinstance(arrangement.val, float):  # A share does not depend on what is dropped, so it comes first.
        hold_out(fates, arrangement.seed, threshold(arrangement.val))
    for name, finder in REASONS.items():
        for numbers in resolve_name(finder)(fates, arrangement):
            fates.array[numbers] = FATES.index(name)
    return fates
