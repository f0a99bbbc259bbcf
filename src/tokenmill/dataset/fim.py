"""Reading the documents that `--fim` has cut in three."""

import logging
from collections.abc import Iterable

import numpy as np

from tokenmill.core.arrays import Array, Documents, gather, offsets_of
from tokenmill.dataset.split import DatasetSplit, decode

log = logging.getLogger(__name__)


def _eos(dataset: DatasetSplit) -> int | None:
    """Datasets that were merged may each have their own EOS, and then the contents name none."""
    contents = dataset.contents
    return dataset.tokenizer.eos_id if contents.bos is None and contents.eos is None else contents.eos


def text_order(dataset: DatasetSplit, documents: Documents) -> tuple[Array, Array]:
    """The places of some documents' tokens in the order of their texts, without the markers; and their offsets."""
    assert dataset.contents.fim
    ids, offsets = documents.ids, documents.offsets
    places = np.flatnonzero(np.isin(ids, dataset.contents.fim))
    firsts = places.searchsorted(offsets)
    cut = np.flatnonzero(np.diff(firsts) == 3)
    markers = places[firsts[cut, None] + np.arange(3)]
    is_cut = (ids[markers] == dataset.contents.fim).all(axis=1)
    cut, (prefix, suffix, middle) = cut[is_cut], markers[is_cut].T
    ends = offsets[cut + 1]
    eos = ends - (ids[ends - 1] == _eos(dataset))
    # Each document is five ranges. One that is whole uses only the first.
    starts, stops = np.zeros((2, len(documents), 5), np.int64)
    starts[:, 0], stops[:, 0] = offsets[:-1], offsets[1:]
    starts[cut] = np.column_stack([offsets[cut], prefix + 1, middle + 1, suffix + 1, eos])
    stops[cut] = np.column_stack([prefix, suffix, eos, middle, ends])
    filled = stops > starts
    return gather(np.arange(len(ids)), starts[filled], stops[filled]), offsets_of(
        (stops - starts).sum(axis=1)
    )


def fim_parts(dataset: DatasetSplit, document: int) -> dict[str, str]:
    """A document's parts in the order of its text, or none if it is whole.

    Where the suffix comes first, no marker stands between the prefix and the middle, so they are one part.
    """
    contents = dataset.contents
    ids = dataset[document]
    if not contents.fim or not len(ids):
        return {}
    places = np.flatnonzero(np.isin(ids, contents.fim))
    if ids[places].tolist() != list(contents.fim) or places[0] > 1:
        return {}
    prefix, suffix, middle = (part[1:] for part in np.split(ids, places)[1:])
    middle = middle[:-1] if ids[-1] == _eos(dataset) else middle
    runs: dict[str, Array] = (
        {"prefix": prefix, "middle": middle} if len(prefix) else {"prefix_and_middle": middle}
    )
    parts, so_far, shown = {}, ids[:0], 0
    for name, run in (runs | {"suffix": suffix}).items():
        # Decode from the start each time, because some decoders drop a leading space.
        so_far = np.concatenate([so_far, run])
        text = decode(dataset.tokenizer, so_far)
        parts[name], shown = text[shown:], len(text)
    return parts


def warn_of_cuts(datasets: Iterable[DatasetSplit]) -> None:
    """A search reads the parts in the order in which they are stored."""
    for path in dict.fromkeys(dataset.path for dataset in datasets if dataset.contents.fim):
        log.warning(
            "%s was built with --fim. Text that runs across one of a document's two cuts is not seen as one "
            "passage, so a match there can be missed. A build without --fim has no such gaps.",
            path,
        )
