"""`tokenmill.dedup`. Nothing heavy is imported until the work begins."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from typing_extensions import Unpack

from tokenmill.curate.dedup import DedupOptions
from tokenmill.curate.request import Named, OneDataset, name_datasets
from tokenmill.errors import UsageError, explain_os_errors
from tokenmill.keywords import DedupKeywords
from tokenmill.options import WHERE_TO_RUN, Foreign, RunOptions, only, parse, takes
from tokenmill.pipeline.executors import process

OPTIONS = (DedupOptions, Foreign, only(RunOptions, *WHERE_TO_RUN, "overwrite"))


class DedupRequest(NamedTuple):
    datasets: list[Named]
    against: list[Named]
    comparing: DedupOptions
    foreign: dict[str, Any]
    options: RunOptions


def make_request(datasets: object, against: object, given: Mapping[str, Any]) -> DedupRequest:
    if not (targets := name_datasets(datasets, "dedup")):
        raise UsageError("Name at least one dataset.")
    foreign = {name: value for name, value in vars(parse(Foreign, given)).items() if value is not None}
    others = name_datasets(against, "dedup")
    return DedupRequest(targets, others, parse(DedupOptions, given), foreign, parse(RunOptions, given))


@takes(*OPTIONS)
def dedup(
    datasets: OneDataset | Sequence[OneDataset],
    *,
    against: OneDataset | Sequence[OneDataset] | None = None,
    **options: Unpack[DedupKeywords],
) -> dict[str, Any]:
    """Mark each document that nearly copies an earlier one, and return what `--json` prints.

    The condition `not duplicate` then applies the marks. The datasets in `against` come first and are only read.
    Calling again resumes. After an append it reads only the new documents and changes no old mark, unless
    `overwrite=True`. With `detach=True` or `task=`, the result is the status.
    """
    request = make_request(datasets, against, options)
    return process.call_for(request.options, dedup_here, request)


def dedup_here(request: DedupRequest) -> dict[str, Any]:
    """Carry out the request in this process, which forks the workers."""
    from tokenmill.curate.corpus import find_members
    from tokenmill.curate.dedup.pipeline import Dedup
    from tokenmill.pipeline.executors.base import executor_for
    from tokenmill.pipeline.runner import run

    executor = executor_for(request.options)
    with explain_os_errors():
        members = find_members(request.datasets, request.against, request.foreign)
        return run(Dedup.planned(members, request.comparing, request.options), executor)
