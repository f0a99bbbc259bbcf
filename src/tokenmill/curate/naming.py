"""How a caller names the datasets of a curation. This imports nothing heavy, since it runs in their process."""

from typing import TYPE_CHECKING, Any, NamedTuple, Union

from tokenmill.errors import UsageError
from tokenmill.values import PathLike, each_of, text

if TYPE_CHECKING:
    from tokenmill.dataset.dataset import Dataset

OneDataset = Union[PathLike, "Dataset"]


class Named(NamedTuple):
    path: str
    options: dict[str, Any]  # Those that another tool's files were opened with.


def _name(dataset: Any, command: str) -> Named:
    if not hasattr(dataset, "conditions"):
        return Named(text(dataset, "A dataset's path"), {})
    if dataset.conditions:
        raise UsageError(
            f"{command} covers whole datasets, and this is a view of {dataset.path}. "
            "Give the dataset itself, or make a dataset of the view with `convert` and its where."
        )
    from tokenmill.dataset.dataset import unwrapped

    return Named(dataset.path, unwrapped(dataset).options)


def name_datasets(given: object, command: str) -> list[Named]:
    """Paths or open datasets, one or many. An open dataset stands for all its splits."""
    datasets = [given] if hasattr(given, "conditions") else each_of(given)
    return [_name(each, command) for each in datasets]
