"""The plan of a conversion: what several datasets have in common, and the version of each."""

import logging
from collections.abc import Sequence

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace as amend

from tokenmill.config.options import Arrangement, Foreign
from tokenmill.core.schema import Input, digest
from tokenmill.dataset.agreement import common_tokenizer, template_warnings
from tokenmill.dataset.manifest import Contents, TokenizerInfo
from tokenmill.dataset.reading import Dataset
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.formats import find_format

log = logging.getLogger(__name__)


def apply_options(datasets: Sequence[Dataset], foreign: Foreign) -> None:
    """Opening our own datasets takes no notice of --tokenizer and --eos-id, so they are dealt with here."""
    own = [dataset for dataset in datasets if dataset.manifest]
    if foreign.eos_id is not None and len(own) == len(datasets):
        for dataset in own:
            if foreign.eos_id not in (dataset.contents.bos, dataset.contents.eos):
                raise UsageError(f"{dataset.path} records where its documents end. Leave out --eos-id.")
    if not (foreign.tokenizer and own):
        return
    from tokenmill.tokenizer import resolve

    tokenizer = resolve(foreign.tokenizer)
    recorded = [(d, info) for d in own if (info := d.contents.tokenizer) and info.hash]
    if len(recorded) == len(datasets):  # Otherwise it describes the others, and one vocabulary is enough.
        for dataset, info in recorded:
            if info.hash != tokenizer.hash and info.hash != tokenizer.as_transformers_loads().hash:
                raise UsageError(
                    f"{dataset.path} was made with the tokenizer {info}, and convert does not tokenize. "
                    f"Leave out --tokenizer, or build from the text with --tokenizer {foreign.tokenizer}."
                )
    for dataset in own:
        if not (dataset.contents.tokenizer and dataset.contents.tokenizer.hash):
            dataset.contents = amend(dataset.contents, tokenizer=TokenizerInfo.of(tokenizer))
            dataset.tokenizer = tokenizer


def merged_contents(datasets: Sequence[Dataset], arrangement: Arrangement) -> Contents:
    tokenizer, first = common_tokenizer(datasets), datasets[0]
    for dataset in datasets:
        if dataset.contents.kind != first.contents.kind:
            raise TokenmillError(
                f"{first.path} is a {first.contents.kind} dataset and {dataset.path} a {dataset.contents.kind} "
                "one. Keep them apart, and blend them with a Mix."
            )
        if not dataset.knows_documents:
            log.warning(
                "%s has no index, so each file is one document. --eos-id finds the real ones.", dataset.path
            )
    for warning in template_warnings(datasets):
        log.warning("%s", warning)
    format = find_format(arrangement.format or first.contents.format)
    format.check_tokenizer_name(tokenizer.name if tokenizer else "")
    # With no vocabulary, keep the stored width if the output allows it. Each id is checked as it is written.
    stored = max(np.iinfo(dataset.contents.dtype).max for dataset in datasets)
    widest = 0 if arrangement.dtype else min(stored, np.iinfo(format.dtypes[-1]).max)
    max_id = tokenizer.max_id if tokenizer and tokenizer.max_id else widest
    dtype = format.dtype_for(max_id, arrangement.dtype)
    framings = {(d.contents.bos, d.contents.eos) for d in datasets}
    if len(framings - {(None, None)}) > 1:
        log.warning(
            "These datasets put different BOS and EOS ids around their documents. Each keeps its own."
        )
    bos, eos = framings.pop() if len(framings) == 1 else (None, None)
    masked = any(dataset.contents.masked for dataset in datasets)
    shared = amend(first.contents, format=format.name, dtype=dtype, tokenizer=tokenizer)
    return amend(shared, bos=bos, eos=eos, masked=masked, fim=_common_markers(datasets))


def _common_markers(datasets: Sequence[Dataset]) -> tuple[int, int, int] | UnsetType:
    paths = {dataset.contents.fim: dataset.path for dataset in datasets if dataset.contents.fim}
    if len(paths) > 1:
        raise TokenmillError(
            f"{' and '.join(paths.values())} were built with different --fim-tokens. Build them with the same."
        )
    return next(iter(paths), UNSET)


def records_width(dataset: Dataset) -> bool:
    format = find_format(dataset.contents.format)
    return bool(dataset.manifest) or all(format.records_width(shard.files) for shard in dataset.all_shards)


def as_input(dataset: Dataset) -> Input:
    files = [file for shard in dataset.all_shards for file in shard.files.values()]
    manifest = dataset.manifest and amend(dataset.manifest, versions={})
    version = manifest or [dataset.contents, [(file.url, file.version) for file in files]]
    return Input(dataset.path, sum(file.size for file in files), digest(version))
