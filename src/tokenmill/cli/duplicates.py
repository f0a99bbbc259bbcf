"""What `inspect` shows of the marks that `dedup` left."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tokenmill.cli.display import show
from tokenmill.errors import TokenmillError

if TYPE_CHECKING:
    from tokenmill.dataset.manifest import Column
    from tokenmill.dataset.reading import Dataset


def show_marked(found: Mapping[str, Any]) -> None:
    if "stale" in found:
        return show(f"\nThe marks of dedup are out of date: {found['stale']}. Run it again.")
    share = found["marked"] / max(found["documents"], 1)
    show(
        f"\nMarked as duplicates in {found['split']}: {found['marked']:,} of {found['documents']:,} ({share:.1%})"
    )


def _open_home(dataset: "Dataset", column: "Column", place: str) -> "Dataset":
    """The split that a value of `duplicate_in` names, if its documents still have the numbers that they had."""
    from tokenmill.dataset.compared import path_from
    from tokenmill.dataset.reading import open_dataset

    if column.stale:
        raise TokenmillError(f"The marks are out of date: {column.stale}. Run `tokenmill dedup` again.")
    name, _, split = place.rpartition(":")
    fingerprint = column.compared.get(name)
    # A dataset knows itself by its fingerprint, so it may be renamed.
    path = dataset.path if fingerprint == dataset.fingerprint else path_from(dataset.path, name)
    if not fingerprint:
        raise TokenmillError(f"{path} holds another tool's files. Inspect them with their --tokenizer.")
    home = open_dataset(path, split)
    if home.manifest is None or home.fingerprint != fingerprint:
        raise TokenmillError(f"{path} has changed since it was compared. Run `tokenmill dedup` again.")
    return home


def find_partner(dataset: "Dataset", values: Mapping[str, Any]) -> dict[str, Any] | None:
    """The kept document that one with these columns is a copy of, or why it cannot be shown."""
    from tokenmill.dataset.overview import marks

    column = marks(dataset, "duplicate_of", "dedup")
    if (
        not column
        or not marks(dataset, "duplicate_in", "dedup")
        or (number := values["duplicate_of"]) is None
    ):
        return None
    try:
        home = _open_home(dataset, column, values["duplicate_in"])
    except TokenmillError as error:
        return {"unknown": str(error)}
    place = {"path": home.path, "split": home.split, "document": number}
    return place | home.origin(number)._asdict() | {"text": home.text(number)}


def show_partner(partner: Mapping[str, Any]) -> None:
    if "unknown" in partner:
        return show(f"\nThe document that it copies cannot be shown. {partner['unknown']}")
    show("\nIt copies document {document} of {path} [{split}], from {file}:{record}:\n".format(**partner))
    show(partner["text"])
