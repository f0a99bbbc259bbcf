"""`inspect --dropped`, `--repaired` and `--left-out`: the records or files, one a line, with the reasons."""

import logging

import msgspec

from tokenmill.cli.display import show, show_json, tally
from tokenmill.config.units import plural
from tokenmill.dataset.bare import describe_loss
from tokenmill.dataset.left_out import stored_left_out
from tokenmill.dataset.noted import falls_under, noted_records
from tokenmill.dataset.reading import Dataset
from tokenmill.errors import TokenmillError, UsageError

log = logging.getLogger(__name__)


def _require_lists(dataset: Dataset) -> None:
    if not dataset.manifest:
        raise TokenmillError(f"{dataset.path} has no manifest, so nothing says what its build left out.")
    if dataset.missing:
        raise TokenmillError(describe_loss(dataset.path, ["the lists of what its build left out"]))


def show_left_out(dataset: Dataset, json: bool) -> None:
    _require_lists(dataset)
    files = stored_left_out(dataset.folder)
    for file, reason in files.items():
        if json:
            show_json({"file": file, "reason": reason})
        else:
            show(f"{file}\t{reason}")
    if not files:
        log.info("No file is listed as left out.")


def show_noted(dataset: Dataset, wanted: str, repaired: bool, json: bool) -> None:
    """`wanted` is a reason, or empty for all. With `json`, each line is an object."""
    _require_lists(dataset)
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
