"""What the scorers that run a model share: `#LABEL`, their columns, and finding the model's files."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tokenmill.core.arrays import Array
from tokenmill.core.tables import column_of, from_buffers
from tokenmill.curate.scorers.base import Scorer
from tokenmill.errors import TokenmillError, UsageError, choices, install_advice

_READ_BYTES = 1 << 20


class Classifier(Scorer):
    """It gives the top label and its probability; or one label's probability; or, having no labels, a number."""

    def __init__(self, name: str, argument: str) -> None:
        super().__init__(name, argument)
        self.source, self.label = argument, None
        if "#" in argument and not Path(argument).exists():
            self.source, _, self.label = argument.rpartition("#")
        if not self.source:
            raise UsageError(f"The scorer {name} names no model. Give one after the colon.")

    @abstractmethod
    def read_labels(self) -> list[str]:
        """The model's labels, in the order of its outputs."""

    @cached_property
    def labels(self) -> list[str]:
        labels = self.read_labels()
        if self.label is not None and not labels:
            raise UsageError(f"{self.source} gives a number, and has no labels. Leave out #{self.label}.")
        if self.label is not None and self.label not in labels:
            raise UsageError(f"{self.source} has no label {self.label!r}. {choices(self.label, labels)}")
        return labels

    def columns(self) -> list[str]:
        return [self.name, f"{self.name}_score"] if self.labels and self.label is None else [self.name]

    def with_label(self, source: object) -> str:
        return str(source) if self.label is None else f"{source}#{self.label}"

    def values_of(self, outputs: Array) -> dict[str, Any]:
        """`outputs` has a row for each document and a column for each label. A row of NaN gives nulls."""
        if self.label is not None or not self.labels:
            place = 0 if self.label is None else self.labels.index(self.label)
            return {self.name: scores_column(outputs[:, place])}
        return self.top_values(outputs.argmax(axis=1), outputs.max(axis=1))

    def top_values(self, places: Array, scores: Array) -> dict[str, Any]:
        chosen = from_buffers(pa.int64(), places.astype(np.int64), valid=~np.isnan(scores))
        return {self.name: self.label_values.take(chosen), f"{self.name}_score": scores_column(scores)}

    @cached_property
    def label_values(self) -> Any:
        return column_of(self.labels)


def scores_column(scores: Array) -> Any:
    return from_buffers(pa.float64(), scores.astype(np.float64), valid=~np.isnan(scores))


def require(packages: Sequence[str], extra: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise TokenmillError(f"This scorer needs {' and '.join(missing)}. {install_advice(extra)}")


def content_hash(paths: Sequence[Path]) -> str:
    state = xxhash.xxh3_128()
    for path in paths:
        with open(path, "rb") as file:
            while data := file.read(_READ_BYTES):
                state.update(data)
    return state.hexdigest()


@contextmanager
def explain_hub_errors(source: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except GatedRepoError as error:
        raise TokenmillError(
            f"{source} is gated. Accept its terms on the Hub, then run `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:  # The HTTP client's own errors share no base with the Hub's.
        raise TokenmillError(
            f"{source} is not on this machine, and the Hub did not give it ({type(error).__name__}). Check the "
            "name and the network. If it is private, run `hf auth login` or set HF_TOKEN."
        ) from error
