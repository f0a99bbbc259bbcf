"""`tokenmill.dedup`. Nothing heavy is imported until the work begins."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from typing_extensions import Unpack

from tokenmill.curate.naming import Named, OneDataset, name_datasets
from tokenmill.errors import UsageError, choices, explain_os_errors
from tokenmill.options import Foreign, Pairs, RunOptions, parse, show_keywords
from tokenmill.pipeline.executors import process
from tokenmill.values import PathLike, each_of, fraction, text

_LOWEST_THRESHOLD = 0.2  # Under it, the bands would miss many pairs or propose nearly all.


class DedupKeywords(TypedDict, total=False):
    tokenizer: PathLike | None
    dtype: str | type | None
    eos_id: int | None
    input_format: str | None
    workers: int | None
    executor: str
    jobs: int | None
    max_running: int | None
    slurm: Pairs
    detach: bool
    task: str | tuple[int, int] | None
    overwrite: bool
    quiet: bool


class DedupRequest(NamedTuple):
    datasets: list[Named]
    against: list[Named]
    threshold: float
    by: tuple[str, ...]
    foreign: dict[str, Any]
    options: RunOptions


def make_request(
    datasets: object, against: object, threshold: object, by: object, given: Mapping[str, Any]
) -> DedupRequest:
    for name in given.keys() - (known := DedupKeywords.__annotations__.keys()):
        raise UsageError(
            f"There is no option {name!r}. {choices(name, {*known, 'against', 'threshold', 'by'})}"
        )
    if not (targets := name_datasets(datasets, "dedup")):
        raise UsageError("Name at least one dataset.")
    if (least := fraction(threshold, "--threshold")) < _LOWEST_THRESHOLD:
        raise UsageError(f"--threshold must be from {_LOWEST_THRESHOLD} to 1. The usual value is 0.8.")
    columns = dict.fromkeys(name.strip() for each in each_of(by) for name in text(each, "--by").split(","))
    foreign = {name: value for name, value in vars(parse(Foreign, given)).items() if value is not None}
    others = name_datasets(against, "dedup")
    return DedupRequest(targets, others, least, tuple(columns), foreign, parse(RunOptions, given))


def dedup(
    datasets: OneDataset | Sequence[OneDataset],
    *,
    against: OneDataset | Sequence[OneDataset] | None = None,
    threshold: float = 0.8,
    by: str | Sequence[str] | None = None,
    **options: Unpack[DedupKeywords],
) -> dict[str, Any]:
    """Mark each document that nearly copies an earlier one, and return what `--json` prints.

    `where="not duplicate"` then applies the marks. The datasets in `against` come first and are only read.
    With `by`, only documents with the same value in that column are compared. Calling again resumes, or
    returns at once if all is done. With `detach=True` or `task=`, the result is the status.
    """
    request = make_request(datasets, against, threshold, by, options)
    return process.call_for(request.options, dedup_here, request)


show_keywords(dedup, DedupKeywords)


def dedup_here(request: DedupRequest) -> dict[str, Any]:
    """Carry out the request in this process, which forks the workers."""
    from tokenmill.curate.dedup.pipeline import Dedup, DedupSettings
    from tokenmill.curate.members import find_members, open_splits
    from tokenmill.pipeline.executors.base import executor_for
    from tokenmill.pipeline.runner import run

    executor, groups = executor_for(request.options), ""
    with explain_os_errors():
        members = find_members(request.datasets, request.against, request.foreign)
        if request.by:
            from tokenmill.curate.dedup.groups import groups_version

            if own := [name for name in request.by if name in Dedup.column_names]:
                raise UsageError(f"--by cannot be {own[0]!r}, since dedup writes that column.")
            groups = groups_version([split.dataset for split in open_splits(members)], request.by)
        settings = DedupSettings(request.threshold, request.by, groups)
        return run(Dedup.of(members, settings, request.options), executor)
