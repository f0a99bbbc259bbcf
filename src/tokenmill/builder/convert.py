"""`tokenmill.convert`: merge, reshard, shuffle, cut, hold out or change format, with no tokenizing."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, overload

from typing_extensions import Unpack

from tokenmill.errors import UsageError, explain_os_errors
from tokenmill.keywords import ConvertKeywords
from tokenmill.options import (
    Arrangement,
    Foreign,
    RunOptions,
    Selection,
    parse,
    takes,
)
from tokenmill.pipeline.executors import process
from tokenmill.values import PathLike, Paths, as_list, each_of, text

if TYPE_CHECKING:
    from tokenmill.dataset.dataset import Dataset
    from tokenmill.dataset.split import DatasetSplit


@overload
def convert(datasets: Paths, output: PathLike, **options: Unpack[ConvertKeywords]) -> "Dataset": ...
@overload
def convert(
    datasets: Paths,
    output: PathLike,
    *,
    detach: bool = False,
    task: str | tuple[int, int] | None = None,
    **options: Unpack[ConvertKeywords],
) -> "Dataset | dict[str, Any]": ...
@takes(Selection, Arrangement, Foreign, RunOptions)
def convert(
    datasets: Paths,
    output: PathLike,
    *,
    detach: bool = False,
    task: str | tuple[int, int] | None = None,
    **options: Unpack[ConvertKeywords],
) -> "Dataset | dict[str, Any]":
    """Regroup one or more datasets, ours or other tools', into a new one, and return it open.

    The options are the command's: `format="npy", shuffle=True, val=0.001`. `dtype` is the width of any
    input that does not record its own; if all of them do, it is the width of the output. With
    `detach=True` or `task=`, the result is the status.
    """
    given = {**options, "detach": detach, "task": task}
    _refuse_open_datasets(datasets)
    arguments = as_list(datasets, "dataset"), text(output, "-o"), given
    result = process.call_for(parse(RunOptions, given), convert_here, *arguments)
    from tokenmill.dataset.dataset import wrapped

    return wrapped(result)


def _refuse_open_datasets(datasets: object) -> None:
    """An open dataset or a view is one split, while a conversion takes them all."""
    for each in each_of(datasets):
        if (conditions := getattr(each, "conditions", None)) is not None:
            where = f", where={list(conditions)!r}" if conditions else ""
            raise UsageError(
                "convert takes a dataset's path, and covers all its splits. "
                f"Call convert({each.path!r}, output{where})."
            )


def convert_here(
    datasets: list[str], output: str, given: Mapping[str, Any]
) -> "DatasetSplit | dict[str, Any]":
    """Carry out the request in this process, which forks the workers."""
    from tokenmill.builder.convert_pipeline import Convert
    from tokenmill.pipeline.executors.base import executor_for
    from tokenmill.pipeline.runner import run

    executor = executor_for(parse(RunOptions, given))
    with explain_os_errors():
        return run(Convert.requested(datasets, output, given), executor)
