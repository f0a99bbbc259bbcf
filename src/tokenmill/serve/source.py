"""What goes into a mix, and the ways of writing that down."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from tokenmill.config.values import dtype_name, text
from tokenmill.dataset.reading import Dataset, open_dataset
from tokenmill.errors import UsageError
from tokenmill.storage import locate

_LONGEST_NUMBER = 40  # characters
_RATIO = re.compile(r"[0-9]+/[0-9]+")


@dataclass(frozen=True)
class Source:
    """A dataset in a mix. `weight` is its share of tokens, relative to the others'.

    The last four say what another tool's files do not record, as in `tokenmill.open`.
    """

    path: str | os.PathLike[str] | Dataset
    weight: float | None = None
    name: str | None = None
    split: str | None = None
    max_epochs: float | None = None
    dtype: str | None = None
    tokenizer: str | None = None
    eos_id: int | None = None
    input_format: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", self.dtype and dtype_name(self.dtype))

    def open(self) -> Dataset:
        foreign = {key: getattr(self, key) for key in ("dtype", "tokenizer", "eos_id", "input_format")}
        return open_dataset(str(self.path), self.split or "train", **foreign)


Sources = Any  # a path, a Source or a Dataset; a list of those; or a dict from those to weights


def exact(value: object, what: str) -> Fraction:
    """Read a number exactly as it was written, so that 0.7 and 0.3 mean the same as 7 and 3, or as 70% and 30%."""
    written = str(value).strip()
    with suppress(ValueError, ZeroDivisionError):
        if _RATIO.fullmatch(written):
            return Fraction(written)
        # float() first, so that an exponent of a billion is never multiplied out.
        if len(written) <= _LONGEST_NUMBER and 0 <= (rough := float(written.removesuffix("%"))) < 1e30:
            number = Fraction(written.removesuffix("%")) if rough > 1e-30 else Fraction(0)
            return number / (100 if written.endswith("%") else 1)
    raise UsageError(f"{what} must be a number from 0 up, such as 0.3, not {value!r}.")


def _as_source(given: object, weight: object, split: str) -> Source:
    """Turn a path, a Dataset or a Source into a checked Source with an absolute path and a split."""
    source = given if isinstance(given, Source) else Source(given)  # type: ignore[arg-type]
    if isinstance(dataset := source.path, Dataset):
        own = dataset.split if dataset.split != "train" else None
        options = {key: value for key, value in dataset.options.items() if getattr(source, key) is None}
        source = replace(source, path=dataset.path, split=source.split or own, **options)
    spelled, split = text(source.path, "A source's path"), text(source.split or split, "A source's split")
    name = text(source.name, "A source's name") if source.name is not None else None
    if source.max_epochs is not None:
        exact(source.max_epochs, f"max_epochs of {name or spelled}")
    weight = source.weight if weight is None else weight
    return replace(source, path=locate(spelled).rstrip("/"), weight=weight, split=split, name=name)  # type: ignore[arg-type]


def listed(sources: Sources, split: str) -> list[Source]:
    """One stage's sources, each with an absolute path and a split, and with weights on all or on none."""
    if isinstance(sources, Mapping):
        if None in sources.values():
            raise UsageError("Every source in a dict needs a weight. For no weights, give a list.")
        found = [_as_source(source, weight, split) for source, weight in sources.items()]
    else:
        one = isinstance(sources, str | Dataset) or not isinstance(sources, Iterable)
        several = [sources] if one else sources
        found = [_as_source(source, None, split) for source in several]
    if not found:
        raise UsageError("A mix needs at least one source.")
    weights = [exact(s.weight, f"The weight of {s.name or s.path}") for s in found if s.weight is not None]
    if 0 < len(weights) < len(found):
        bare = next(source for source in found if source.weight is None)
        raise UsageError(
            f"{bare.name or bare.path} has no weight. Give a weight to every source, or to none."
        )
    if weights and not any(weights):
        raise UsageError("Every weight is 0. Give at least one source a weight above 0.")
    return found
