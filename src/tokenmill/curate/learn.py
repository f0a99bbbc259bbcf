"""`learn`: fit a linear model on ids to a column, and measure it on documents that it has not seen.

Only the labelled documents' numbers and values are held. Their tokens are read again in each epoch.
"""

import math
import posixpath
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tokenmill.core.arrays import Array, cut_by_size, salt, scramble
from tokenmill.core.tables import numbers_of
from tokenmill.curate.corpus import Corpus
from tokenmill.curate.linear import (
    LARGEST_WEIGHT,
    PAIRS,
    LinearModel,
    ModelHeader,
    Target,
    check_ids,
    pieces,
    softmax,
    text_ids,
    vocabulary_of,
)
from tokenmill.curate.request import OneDataset
from tokenmill.dataset.dataset import unwrapped
from tokenmill.dataset.split import DatasetSplit, open_dataset
from tokenmill.errors import TokenmillError, UsageError, explain_os_errors
from tokenmill.storage import locate, open_folder
from tokenmill.storage.folder import Folder
from tokenmill.values import PathLike, plural, text

_FEWEST_TEXTS = 10
_MOST_DOCUMENTS = 1_000_000  # Of more than these, a random sample is used.
_MOST_LABELS = 200  # Each takes over a megabyte while it is fitted.
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 10_000
_TOKENS_AT_A_TIME = 1 << 23
_DOCUMENT_COST = 100  # In tokens. It bounds the count of tiny documents that are held at a time.
_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 40_000, 2, 6  # A few documents are gone through more often than many.
_LABEL_RATE, _NUMBER_RATE = 3.0, 1.0
_BIAS_RATE = 0.05
_DAMPING = 1e-4  # AdaGrad's sums start here, so that a feature's first slight error is no full step.
_STANDARD_ERRORS = 2.33  # Luck gives a lead of so many once in a hundred times.


class _Labelled(NamedTuple):
    target: Target
    labels: list[str]
    total: int  # Of all the documents that have a value.
    numbers: Array  # Those that are used, in the corpus and in order.
    values: Array  # For a label, its place in `labels`.


def _open_corpus(given: OneDataset, where: str | None) -> Corpus:
    """A view stands for its own documents, and a dataset for all its splits."""
    split = unwrapped(given)
    if not isinstance(split, DatasetSplit):
        split = open_dataset(text(split, "A dataset's path"))
    names = [] if split.is_view else sorted({shard.split for shard in split.all_shards})
    splits = [open_dataset(split.path, name, **split.options) for name in names] or [split]
    return Corpus(splits if where is None else [each.where(where) for each in splits])


def _target_of(kind: Any, column: str) -> Target:
    if pa.types.is_boolean(kind):
        return "truth values"
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "numbers"
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_dictionary(kind):
        return "labels"
    raise UsageError(f"The column {column!r} holds {kind}. Name one of numbers, labels or truth values.")


def _present_values(corpus: Corpus, column: str) -> Iterator[tuple[Array, Any]]:
    """Runs of the documents that have a value: their numbers, and the values."""
    for split in range(len(corpus.splits)):
        if reason := corpus.columns(split).out_of_date(column):
            raise TokenmillError(f"The column {column!r} is out of date: {reason}. Compute it again.")
        for first, table in corpus.columns(split).chunks([column]):
            values = table[column].combine_chunks()
            present = pc.is_finite(values) if pa.types.is_floating(values.type) else pc.is_valid(values)
            if len(places := numbers_of(pc.indices_nonzero(present), "int64")):
                yield corpus.firsts[split] + first + places, values.filter(present)


def _label_codes(values: Any, codes: dict[str, int], column: str) -> Array:
    """A number for each label. `codes` gains those that are new."""
    encoded = values.cast(pa.string()).dictionary_encode()
    own = [codes.setdefault(label, len(codes)) for label in encoded.dictionary.to_pylist()]
    if len(codes) > _MOST_LABELS:
        raise UsageError(
            f"The column {column!r} has over {_MOST_LABELS} different labels. Choose fewer with --where, "
            "or store it as numbers if that is what they are."
        )
    return np.array(own)[numbers_of(encoded.indices, "int32")]


def _read_labelled(corpus: Corpus, column: str) -> _Labelled:
    target: Target = "numbers"
    codes: dict[str, int] = {}
    count, numbers, values = 0, np.empty(0, np.int64), np.empty(0)
    for own_numbers, own in _present_values(corpus, column):
        target, count = _target_of(own.type, column), count + len(own)
        if target == "numbers":
            own_values = numbers_of(own.cast(pa.float64(), safe=False), "float64")
        else:
            own_values = _label_codes(own, codes, column)
        numbers, values = np.concatenate([numbers, own_numbers]), np.concatenate([values, own_values])
        if len(numbers) > _MOST_DOCUMENTS:
            kept = np.sort(_shuffled(numbers, "sample")[:_MOST_DOCUMENTS])
            numbers, values = numbers[kept], values[kept]
    if target == "numbers":
        return _Labelled(target, [], count, numbers, values)
    labels = sorted(codes)
    places = np.array([labels.index(label) for label in codes])
    return _Labelled(target, labels, count, numbers, places[values.astype(np.int64)])


def _shuffled(numbers: Array, purpose: str) -> Array:
    """An order of some documents that is as good as random, and the same with every version of NumPy."""
    return np.argsort(scramble(numbers.astype(np.uint64) ^ salt("learn", purpose)))


def _documents(corpus: Corpus, numbers: Array) -> Iterator[Array]:
    for block in corpus.fetch(numbers):
        ids, offsets = text_ids(block)
        yield from (ids[start:stop] for start, stop in pairwise(offsets.tolist()))


def _measure_texts(corpus: Corpus, numbers: Array, id_count: int) -> tuple[Array, Array]:
    """Each document's length, and a hash that its copies share."""
    lengths, hashes = np.empty(len(numbers), np.int64), np.empty(len(numbers), np.uint64)
    for place, ids in enumerate(_documents(corpus, numbers)):
        check_ids(ids, id_count)
        lengths[place], hashes[place] = len(ids), xxhash.xxh3_64_intdigest(np.ascontiguousarray(ids).data)
    return lengths, hashes


def _features(ids: Array, rows: int) -> tuple[Array, Array]:
    """A document's distinct features, as rows of the weights, and how often each comes for a token."""
    runs = pieces(ids, np.array([0, len(ids)]))
    parts = (np.concatenate([pairs, own + PAIRS]).astype(np.int32) for _, own, pairs in runs)
    if 0 < len(ids) < rows:
        features, counts = np.unique(np.concatenate(list(parts)), return_counts=True)
    else:  # Counting by row takes no more memory for a longer document.
        counts = sum((np.bincount(part, minlength=rows) for part in parts), np.zeros(rows, np.int64))
        features = np.flatnonzero(counts)
        counts = counts[features]
    return features.astype(np.intp), (counts / max(len(ids), 1)).astype(np.float32)


class _Fitter:
    """Softmax regression for labels and least squares for numbers, by AdaGrad, one document at a time."""

    def __init__(self, corpus: Corpus, labelled: _Labelled) -> None:
        self.corpus, self.labelled, self.dataset = corpus, labelled, corpus.splits[0]
        info = self.dataset.contents.tokenizer
        id_count = 1 + ((info and info.max_id) or self.dataset.tokenizer.max_id)
        self.rows = PAIRS + id_count
        self.lengths, self.hashes = _measure_texts(corpus, labelled.numbers, id_count)

    def _epochs(self, chosen: Array) -> Iterator[tuple[int, Array]]:
        """The place and the ids of each chosen document, several times over, in a new order each time."""
        for epoch in range(min(max(_STEPS // len(chosen), _FEWEST_EPOCHS), _MOST_EPOCHS)):
            order = chosen[_shuffled(chosen, f"epoch {epoch}")]
            for first, last in cut_by_size(self.lengths[order] + _DOCUMENT_COST, _TOKENS_AT_A_TIME):
                places = np.sort(order[first:last])
                ids = dict(zip(places.tolist(), _documents(self.corpus, self.labelled.numbers[places])))
                yield from ((place, ids[place]) for place in order[first:last].tolist())

    def _descend(self, chosen: Array, values: Array) -> tuple[Array, Array]:
        """The weights and the bias, with a column for each label."""
        labels = len(self.labelled.labels)
        rate = _LABEL_RATE if labels else _NUMBER_RATE
        weights, bias = np.zeros((self.rows, labels or 1), np.float32), np.zeros(labels or 1, np.float32)
        squares, bias_squares = np.full(self.rows, _DAMPING, np.float32), 1.0
        for place, ids in self._epochs(chosen):
            features, shares = _features(ids, self.rows)
            own = weights.take(features, axis=0)
            outputs = np.einsum("f,fc->c", shares, own) + bias  # BLAS would round by its count of threads.
            if labels:
                errors = softmax(outputs)
                errors[values[place]] -= 1
            else:
                errors = outputs - float(values[place])
            square = float(np.square(errors).sum())
            squares[features] = own_squares = squares.take(features) + square * shares * shares
            weights[features] = own - np.outer(rate * shares / np.sqrt(own_squares), errors)
            bias_squares += square
            bias -= _BIAS_RATE / math.sqrt(bias_squares) * errors
        return weights, bias

    def fit(self, chosen: Array) -> LinearModel:
        """`chosen` has places among the labelled documents."""
        target, labels, _, _, values = self.labelled
        if labels:
            weights, bias = self._descend(chosen, values)
            weights, bias, unit = weights[:, 1:] - weights[:, :1], bias[1:] - bias[0], 1.0
        else:
            mean, unit = float(values[chosen].mean()), float(values[chosen].std()) or 1.0
            weights, bias = self._descend(chosen, (values - mean) / unit)
            bias = bias.astype(np.float64) * unit + mean
        step = float(np.abs(weights).max()) / LARGEST_WEIGHT or 1.0
        info = self.dataset.contents.tokenizer
        header = ModelHeader(
            format="tokenmill linear model 1",
            target=target,
            labels=labels,
            tokenizer=posixpath.basename(info.name) if info else "",
            vocabulary=vocabulary_of(self.dataset),
            scale=step * unit,
            bias=bias.tolist(),
        )
        return LinearModel(header, np.rint(weights / step).astype(np.int16))


def _ranks(values: Array) -> Array:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[places]


def _number_figures(found: Array, true: Array, texts: int) -> dict[str, Any]:
    varies = np.ptp(found) > 0 and np.ptp(true) > 0
    correlation = float(np.corrcoef(_ranks(found), _ranks(true))[0, 1]) if varies else 0.0
    return {
        "rank_correlation": correlation,
        "mean_error": float(np.abs(found - true).mean()),
        "better_than_guessing": correlation > _STANDARD_ERRORS / math.sqrt(texts - 1),
    }


def _label_figures(found: Array, true: Array, texts: int) -> dict[str, Any]:
    """To guess is to give every document the commonest label."""
    right, guessed = found == true, true == np.bincount(true).argmax()
    lead = right.astype(np.float64) - guessed
    return {
        "accuracy": float(right.mean()),
        "guessing": float(guessed.mean()),
        "better_than_guessing": bool(lead.mean() > _STANDARD_ERRORS * lead.std() / math.sqrt(texts)),
    }


def _held_out_figures(fitter: _Fitter, texts: Array) -> dict[str, Any]:
    """`texts` has the distinct hashes, in order. Those that are held out take all their copies with them."""
    count = min(round(_HELD_OUT_SHARE * len(texts)), _MOST_HELD_OUT)
    held, labelled = fitter.hashes < texts[count], fitter.labelled
    model = fitter.fit(np.flatnonzero(~held))
    predictions = (model.predict(*text_ids(block)) for block in fitter.corpus.fetch(labelled.numbers[held]))
    found = np.concatenate([each.argmax(axis=1) if labelled.labels else each[:, 0] for each in predictions])
    figures = _label_figures if labelled.labels else _number_figures
    return {"held_out": len(found), **figures(found, labelled.values[held], count)}


def _check_output(folder: Folder, name: str) -> None:
    path = folder.path(name)
    if not name.endswith(".npz"):
        raise UsageError(f"`score` knows a learned model by its name, so end {path} in .npz.")
    if (data := folder.find(name)) is not None:
        try:
            LinearModel.from_bytes(data, path)
        except TokenmillError:
            raise UsageError(f"{path} exists, and is not a learned model. Choose another name.") from None


def learn(dataset: OneDataset, *, column: str, output: PathLike, where: str | None = None) -> dict[str, Any]:
    """Fit a fast scorer to a column of numbers, labels or truth values, from the documents that have one.

    It is measured on documents that were held out, then fitted to them all and written to `output`, a .npz file
    for `score`. The result has `accuracy` and `guessing`, or `rank_correlation` and `mean_error`; and
    `better_than_guessing`.
    """
    column = text(column, "column")
    directory, name = posixpath.split(locate(text(output, "output")))
    with explain_os_errors():
        _check_output(folder := open_folder(directory), name)
        corpus = _open_corpus(dataset, where)
        labelled = _read_labelled(corpus, column)
        fitter = _Fitter(corpus, labelled)
        if len(texts := np.unique(fitter.hashes)) < _FEWEST_TEXTS:
            raise TokenmillError(
                f"The column {column!r} has a value for {plural(len(texts), 'different text')} of those chosen, "
                f"and learn needs {_FEWEST_TEXTS} or more. Label more documents."
            )
        if np.ptp(labelled.values) == 0:
            raise TokenmillError(
                f"The column {column!r} has the same value for every document, so there is nothing to learn. "
                "Label some that differ."
            )
        figures = _held_out_figures(fitter, texts)
        folder.write(name, fitter.fit(np.arange(len(labelled.numbers))).to_bytes())
    return {
        "output": folder.path(name),
        "column": column,
        "target": labelled.target,
        "labels": labelled.labels,
        "labelled": labelled.total,
        "documents": len(labelled.numbers),
        **figures,
    }
