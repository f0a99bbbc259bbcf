"""Datasets may be merged or mixed only if an id means the same in all of them. Their chats should look alike."""

import logging
from collections.abc import Sequence

from tokenmill.dataset.split import DatasetSplit
from tokenmill.errors import TokenmillError
from tokenmill.shards.manifest import TokenizerInfo

log = logging.getLogger(__name__)

_MOST_NAMED = 4  # datasets in one message


def _with_vocabulary(info: TokenizerInfo, dataset: DatasetSplit) -> TokenizerInfo:
    try:
        return info if info.vocabulary else TokenizerInfo.of(dataset.tokenizer)
    except TokenmillError:  # a name from another tool's files may be a path on another machine
        return info


def templates_of(dataset: DatasetSplit) -> list[str]:
    """A hash of each chat template that made a dataset, with its special tokens. A merged one may have several."""
    return str(dataset.manifest.recipe.get("template", "")).split() if dataset.manifest else []


def merged_templates(datasets: Sequence[DatasetSplit]) -> dict[str, str]:
    """What a conversion adds to the recipe in its manifest, so that its chats' templates stay known."""
    templates = sorted({template for dataset in datasets for template in templates_of(dataset)})
    return {"template": " ".join(templates)} if templates else {}


def template_warnings(datasets: Sequence[DatasetSplit]) -> list[str]:
    made: dict[str, str] = {}
    for dataset in datasets:
        for template in templates_of(dataset):
            made.setdefault(template, dataset.path)
    if len(made) < 2:
        return []
    paths = list(dict.fromkeys(made.values()))
    which = f"{' and '.join(paths[:_MOST_NAMED])} were" if len(paths) > 1 else f"The parts of {paths[0]} were"
    return [
        f"{which} built with different chat templates, or with different special tokens in one, so a model would "
        f"learn {len(made)} forms of chat. Unless that is meant, build them with one --template and tokenizer."
    ]


def common_tokenizer(datasets: Sequence[DatasetSplit]) -> TokenizerInfo | None:
    """The tokenizer of the first dataset that names one. Datasets whose vocabularies differ are refused."""
    named: dict[TokenizerInfo, DatasetSplit] = {}
    for dataset in datasets:
        if dataset.contents.tokenizer:
            named.setdefault(dataset.contents.tokenizer, dataset)
    if named and (silent := [dataset for dataset in datasets if not dataset.contents.tokenizer]):
        log.warning(
            "%s does not say which tokenizer made it. To check that, give its source a tokenizer, or --tokenizer.",
            silent[0].path,
        )
    known = [(_with_vocabulary(info, d) if len(named) > 1 else info, d) for info, d in named.items()]
    for info, dataset in known[1:]:
        first, origin = known[0]
        if not info.vocabulary or info.vocabulary != first.vocabulary:
            unsure = not (info.vocabulary and first.vocabulary)
            advice = " If they are the same, say so with --tokenizer." if unsure else ""
            raise TokenmillError(
                f"{origin.path} was made with the tokenizer {first}, but {dataset.path} with {info}. An id means "
                f"something else in each: build both with one tokenizer.{advice}"
            )
    return known[0][0] if known else None
