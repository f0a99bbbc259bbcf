"""`NAME=fasttext:FILE`: a fastText classifier, on this machine or at `hf://OWNER/REPO/FILE`."""

import re
import struct
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.core.tables import flags
from tokenmill.curate.corpus import Block
from tokenmill.curate.scorers.base import COUNT
from tokenmill.curate.scorers.classifier import (
    Classifier,
    content_hash,
    explain_hub_errors,
    require,
    scores_column,
)
from tokenmill.dataset.decoding import strings_of
from tokenmill.dataset.split import DatasetSplit
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.values import plural

_PREFIX = "__label__"
_MOST_CHARACTERS = 1_000_000  # fastText holds all of a text's n-grams at once.
_HUB_FILE = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")
_HEADER = struct.Struct("<i4xi24xi32xi")  # The magic number, dimension, kind of model and count of labels.
_MAGIC, _SUPERVISED = 793712314, 3
_CENTROIDS = 256


def _check_file(path: Path, source: str) -> None:
    """Given a file that was cut short, fastText may never return, or may predict from what it did not read."""
    with open(path, "rb") as file:
        magic, dimension, kind, labels = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        if magic != _MAGIC:
            raise TokenmillError(f"{source} is not a fastText model. Give a .bin or .ftz file that it saved.")
        if kind != _SUPERVISED:
            raise TokenmillError(
                f"{source} holds word vectors. Give a classifier, from `fasttext supervised`."
            )
        # A file ends with the output matrix, or its quantizer, or that of its norms: 16 bytes, and then floats.
        endings = [
            (struct.pack("<qq", labels, dimension), labels * dimension),
            (struct.pack("<i", dimension), _CENTROIDS * dimension),
            (struct.pack("<4i", 1, 1, 1, 1), _CENTROIDS),
        ]
        for start, floats in endings:
            file.seek(max(path.stat().st_size - 16 - 4 * floats, 0))
            if file.read(len(start)) == start:
                return
    raise TokenmillError(f"{source} is cut short or damaged. Copy or download it again.")


class FastTextScorer(Classifier):
    def __init__(self, name: str, argument: str) -> None:
        super().__init__(name, argument)
        self.label: str | None = self.label and self.label.removeprefix(_PREFIX)
        self._hub_file = _HUB_FILE.fullmatch(self.source)
        if self.source.startswith("hf://") and not self._hub_file:
            raise UsageError(f"{self.source} names no file. Write hf://OWNER/REPO/FILE.")

    @cached_property
    def _path(self) -> Path:
        if hub := self._hub_file:
            from huggingface_hub import hf_hub_download

            with explain_hub_errors(self.source):
                return Path(hf_hub_download(hub["repo"], hub["file"], revision=hub["revision"]))
        if not (path := Path(self.source).expanduser().absolute()).is_file():
            raise UsageError(f"There is no file {self.source}. Give a path, or hf://OWNER/REPO/FILE.")
        return path

    @cached_property
    def _model(self) -> Any:
        require(["fasttext"], "score")
        import fasttext

        _check_file(self._path, self.source)
        try:
            return fasttext.load_model(str(self._path))
        except (ValueError, RuntimeError) as error:
            raise TokenmillError(f"fastText cannot load {self.source}: {error}") from None

    @cached_property
    def _places(self) -> dict[str, int]:
        """Of each label, as fastText spells it."""
        return {label: place for place, label in enumerate(self._model.get_labels())}

    def read_labels(self) -> list[str]:
        return [label.removeprefix(_PREFIX) for label in self._places]

    def settings(self) -> dict[str, Any]:
        return {"model": content_hash([self._path]), "label": self.label, "columns": len(self.columns())}

    def portable_argument(self) -> str:
        return self.with_label(self.source if self._hub_file else self._path)

    def prepare(self, datasets: Sequence[DatasetSplit]) -> None:
        self.columns()  # This loads the model, which may take gigabytes, once for all workers.

    def _top(self, line: str) -> tuple[int, float]:
        labels, scores = self._model.predict(line)
        return (self._places[labels[0]], scores[0]) if labels else (0, np.nan)

    def _probability(self, line: str, wanted: str) -> float:
        """A hierarchical softmax leaves out the labels that have next to no chance."""
        labels, scores = self._model.predict(line, k=-1)
        if not labels:
            return np.nan
        return float(scores[labels.index(wanted)]) if wanted in labels else 0.0

    def __call__(self, block: Block) -> Any:
        texts = strings_of(pc.utf8_slice_codeunits(block.said, 0, _MOST_CHARACTERS + 1))
        lines = (text[:_MOST_CHARACTERS].replace("\n", " ") for text in texts)
        if self.label is None:
            places, scores = zip(*map(self._top, lines))
            values = self.top_values(np.array(places), np.array(scores))
        else:
            wanted = list(self._places)[self.labels.index(self.label)]
            values = {self.name: scores_column(np.array([self._probability(line, wanted) for line in lines]))}
        cut = np.array([len(text) > _MOST_CHARACTERS for text in texts])
        return pa.table({**values, f"{COUNT}cut": flags(cut)})

    def notes(self, counts: Mapping[str, int], documents: int) -> list[str]:
        cut = plural(counts["cut"], "document")
        return (
            [f"{self.name} read only the first {_MOST_CHARACTERS:,} characters of {cut}."]
            if counts["cut"]
            else []
        )
