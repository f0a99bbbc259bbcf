"""The reasons for which the select stage drops a document."""

from collections.abc import Sequence
from pkgutil import resolve_name

from tokenmill.config.options import Arrangement
from tokenmill.mill.arrange.fates import SPLITS, Fates, HeldDocuments, KeyedShard, Wanted
from tokenmill.mill.arrange.validation import hold_out
from tokenmill.mill.ranks import threshold

# By the name under which its drops are counted, a function of the fates so far and the arrangement that
# yields arrays of the numbers of the documents to drop. They apply in order, and the budget must be last.
REASONS = {
    "where": "tokenmill.mill.arrange.unwanted:find_unmatched",
    "sample": "tokenmill.mill.arrange.unwanted:find_unsampled",
    "duplicate": "tokenmill.mill.arrange.duplicates:find_duplicates",
    "max_tokens": "tokenmill.mill.arrange.budget:find_past_budget",
}


def apply_reasons(
    sources: Sequence[KeyedShard],
    arrangement: Arrangement,
    scratch: str,
    held: HeldDocuments | None = None,
    wanted: Wanted | None = None,
) -> Fates:
    fates = Fates(sources, scratch, held, wanted)
    if isinstance(arrangement.val, float):  # A share does not depend on what is dropped, so it comes first.
        hold_out(fates, arrangement.seed, threshold(arrangement.val))
    for fate, (name, finder) in enumerate(REASONS.items(), len(SPLITS)):
        for numbers in resolve_name(finder)(fates, arrangement):
            if len(numbers):
                fates.array[numbers] = fate
                fates.first_dropped.setdefault(name, int(numbers[0]))
    return fates
