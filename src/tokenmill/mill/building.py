"""`tokenmill.build`: raw files to a dataset."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from tokenmill.dataset.manifest import SHARD_NAME, WORK
from tokenmill.dataset.reading import Dataset
from tokenmill.errors import UsageError, explain_os_errors
from tokenmill.inputs.discover import discover
from tokenmill.mill.job import Job
from tokenmill.mill.plan import describe_contents, make_plan
from tokenmill.mill.rerun import already_built, begin
from tokenmill.options import Arrangement, Recipe, Run, check_names, parse, text
from tokenmill.storage import PathLike, open_folder
from tokenmill.storage.lease import Lease
from tokenmill.tokenizer import resolve

Sources = PathLike | Iterable[PathLike]


def as_list(sources: Sources, what: str) -> list[str]:
    many = (
        [sources] if isinstance(sources, str | os.PathLike) or not isinstance(sources, Iterable) else sources
    )
    if not (names := [text(source, what) for source in many]):
        raise UsageError(f"Give at least one {what}.")
    return names


def prepare(inputs: Sources, output: PathLike, options: Mapping[str, Any]) -> Job:
    """Check the request and plan it. Nothing is written."""
    check_names(options, Recipe, Arrangement, Run)
    recipe, arrangement, run = parse(Recipe, options), parse(Arrangement, options), parse(Run, options)
    if recipe.tokenizer is None:
        raise UsageError("Say which tokenizer to use, such as --tokenizer gpt2.")
    if run.update and run.overwrite:
        raise UsageError("--update keeps what it can and --overwrite keeps nothing. Give one of them.")
    folder = open_folder(text(output, "-o"))

    def ours(url: str) -> bool:
        directory, _, name = url.rpartition("/")
        return directory == folder.url and bool(SHARD_NAME.fullmatch(name))

    tokenizer = resolve(recipe.tokenizer)
    contents = describe_contents(recipe, arrangement, tokenizer)
    files = discover(as_list(inputs, "input"), recipe.input_format, ours)
    return Job(folder, make_plan(recipe, arrangement, contents, files), tokenizer, run)


def carry_out(job: Job) -> Dataset:
    folder, plan = job.folder, job.plan
    # With nothing to do there is no need for the lease, so a read-only dataset serves too.
    dataset = None if job.run.overwrite or folder.sizes(WORK) else already_built(folder, plan)
    if dataset is None:
        with Lease(folder) as lease:
            dataset = begin(folder, plan, job.run, lease.waited) or job.complete(lease)
    dataset.report.setdefault("pieces", {"total": len(plan.pieces), "reused": len(plan.pieces)})
    return dataset


def build(inputs: Sources | None = None, output: PathLike | None = None, **options: Any) -> Any:
    """Tokenize files, folders or globs into a dataset at `output`, and return it open.

    The options are the command's, with underscores: `tokenizer="gpt2", max_bad="1%"`. Calling again
    resumes, or returns at once if all is done. With `dry_run=True` nothing is written, and the result is a
    dict of estimates. With `config=FILE` the result is a list if the file describes several datasets.
    """
    if config := options.pop("config", None):
        from tokenmill.mill.config import read_config

        requests = read_config(config, {"inputs": inputs, "output": output, **options})
        results = [build(**request) for request in requests]
        return results if len(results) > 1 else results[0]
    if inputs is None or output is None:
        raise UsageError("Give the inputs and an output folder: tokenmill build corpus/ -o data/corpus.")
    dry_run = options.pop("dry_run", False)
    with explain_os_errors():
        job = prepare(inputs, output, options)
        if dry_run:
            from tokenmill.mill.preview import preview

            return preview(job)
        return carry_out(job)
