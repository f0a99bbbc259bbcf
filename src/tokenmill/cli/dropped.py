"""`inspect --dropped` and `inspect --repaired`: the records, one a line, with their files and reasons."""

import logging

import msgspec

from tokenmill.cli.display import show, show_json, tally
from tokenmill.config.units import plural
from tokenmill.dataset.noted import falls_under, noted_records
from tokenmill.dataset.reading import Dataset
from tokenmill.errors import TokenmillError, UsageError

log = logging.getLogger(__name__)


def show_noted(dataset: Dataset, wanted: str, repaired: bool, json: bool) -> None:
    """`wanted` is a reason, or empty for all. With `json`, each line is an object."""
    if not dataset.manifest:
        raise TokenmillError(f"{dataset.path} has no manifest, so nothing says what its build left out.")
    what = "repaired" if repaired else "dropped"
    counts = dataset.records.repaired if repaired else dataset.records.dropped
    listed = 0
    for each in noted_records(dataset.folder, wanted, repaired):
        listed += 1
        if json:
            show_json(msgspec.to_builtins(each))
        else:
            show(f"{each.file}:{each.record}\t{each.reason}\t{' '.join(each.problem.split())}".rstrip())
    counted = sum(count for reason, count in counts.items() if falls_under(reason, wanted))
    if wanted and not listed and not counted:
        raise UsageError(f"No record was {what} as {wanted!r}. Those {what} are: {tally(counts) or 'none'}.")
    if listed < counted:
        log.warning(
            "Counted but not listed: %s. No lines are kept for duplicates, for what lies past --max-tokens, "
            "or for what tokenmill 0.1.0 filtered out or repaired.",
            plural(counted - listed, "record"),
        )
    elif not listed:
        log.info("No record was %s.", what)
