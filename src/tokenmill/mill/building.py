"""`tokenmill.build`: raw files to a dataset."""

from collections.abc import Mapping
from typing import Any

from tokenmill.dataset.manifest import SHARD_NAME
from tokenmill.errors import UsageError, explain_os_errors
from tokenmill.executors.pool import usable_cores
from tokenmill.inputs.discover import discover
from tokenmill.mill.build_job import BuildJob
from tokenmill.mill.plan import describe_contents, make_plan
from tokenmill.mill.preview import check_where, estimate, first_document
from tokenmill.mill.selection import filter_version
from tokenmill.options import Arrangement, Recipe, Run, Sources, as_list, check_names, parse, text
from tokenmill.storage import PathLike, open_folder
from tokenmill.tokenizer import resolve


def prepare(inputs: Sources, output: PathLike, options: Mapping[str, Any]) -> BuildJob:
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
    versions = {"filter": filter_version(recipe.filter)} if recipe.filter else {}
    return BuildJob(folder, make_plan(recipe, arrangement, contents, files, versions), tokenizer, run)


def preview(job: BuildJob) -> dict[str, Any]:
    plan = job.plan
    check_where(plan, job.encode)
    found = estimate(plan, job.encode)
    (origin, first), workers = first_document(found), job.run.workers or usable_cores()
    ids = first.ids.tolist()
    return {
        "dry_run": True,
        "path": job.folder.url,
        "format": plan.contents.format,
        "dtype": plan.contents.dtype,
        "engine": job.encoder.engine,
        "engine_note": job.encoder.note,
        "files": len(plan.inputs),
        "bytes": sum(file.size for file in plan.inputs),
        "pieces": {"total": len(plan.pieces)},
        "workers": workers,
        "first_document": {"origin": origin, "ids": ids, "text": job.tokenizer.decode(ids)},
        "sample": {"bytes": found.sampled, "read": found.records.read, "dropped": found.records.dropped},
        "estimate": found.sizes | {"seconds": round(found.seconds / min(workers, usable_cores()), 2)},
    }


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
        return preview(job) if dry_run else job.carry_out()
