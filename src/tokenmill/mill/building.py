"""`tokenmill.build`: raw files to a dataset."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace as amend

from tokenmill.dataset.manifest import SHARD_NAME
from tokenmill.dataset.reading import trained_parts
from tokenmill.errors import UsageError, explain_os_errors
from tokenmill.executors.pool import usable_cores
from tokenmill.inputs.discover import discover
from tokenmill.mill.build_job import BuildJob
from tokenmill.mill.plan import describe_contents, make_plan
from tokenmill.mill.preview import check_where, estimate, first_document
from tokenmill.mill.selection import filter_version
from tokenmill.mill.workspace import PENDING, Pending, read_json
from tokenmill.options import Arrangement, Recipe, Run, Sources, as_list, check_names, parse, text
from tokenmill.schema import digest
from tokenmill.storage import PathLike, is_url, open_folder
from tokenmill.storage.secrets import hide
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

    if run.executor != "slurm" and (run.jobs or run.slurm or run.detach):
        raise UsageError("--jobs, --slurm and --detach need --executor slurm.")
    if run.task and run.executor != "local":
        raise UsageError("--task does one share on this machine. Leave out --executor.")
    taken: set[str] = set()
    sources = [hide(name, taken) if is_url(name) else name for name in as_list(inputs, "input")]
    tokenizer = resolve(recipe.tokenizer)
    if recipe.kind != "text":  # a model should be tuned on the ids that it will get at inference
        tokenizer = tokenizer.as_transformers_loads()
    contents = describe_contents(recipe, arrangement, tokenizer)
    request = digest([sources, recipe.subset, recipe.hub_split, recipe.input_format])
    # Shares go by the first one's listing: it is made once, and all of them read the same versions.
    shared = read_json(folder, PENDING, Pending) if run.task and all(map(is_url, sources)) else None
    if shared and shared.plan.request == request and not run.update and shared.afresh >= run.overwrite:
        files = shared.plan.inputs
    else:
        files = discover(sources, recipe, ours)
    versions = {"filter": filter_version(recipe.filter)} if recipe.filter else {}
    templates = {}
    if recipe.kind != "text":
        from tokenmill.mill.chats import find_templates

        templates = find_templates(recipe, tokenizer)
        versions["template"] = digest([templates, tokenizer.named_tokens, recipe.bos_token, recipe.eos_token])
    elif recipe.template or recipe.template_arg or recipe.map or recipe.train_on != Recipe.train_on:
        raise UsageError("--template, --template-arg, --map and --train-on are for chats. Give --kind chat.")
    plan = amend(
        make_plan(recipe, arrangement, contents, files, versions), request=request, templates=templates
    )
    if run.executor == "local" and not run.task:
        return BuildJob(folder, plan, tokenizer, run)
    from tokenmill.mill.cluster import JOBS

    return JOBS["share" if run.task else run.executor](folder, plan, tokenizer, run)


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
        "first_document": {"origin": origin, "ids": ids, "text": job.tokenizer.decode(ids)}
        | (trained_parts(job.tokenizer, first) if plan.contents.masked else {}),
        "sample": {"bytes": found.sampled, "read": found.records.read, "dropped": found.records.dropped},
        "estimate": found.sizes | {"seconds": round(found.seconds / min(workers, usable_cores()), 2)},
    }


def build(inputs: Sources | None = None, output: PathLike | None = None, **options: Any) -> Any:
    """Tokenize files, folders or globs into a dataset at `output`, and return it open.

    The options are the command's, with underscores: `tokenizer="gpt2", max_bad="1%"`. Calling again
    resumes, or returns at once if all is done. With `dry_run=True` nothing is written, and the result is a
    dict of estimates. With `config=FILE` the result is a list if the file describes several datasets.
    With `detach=True` or `task=`, it is the build's status.
    """
    dry_run, config = options.pop("dry_run", False), options.pop("config", None)
    requests = [{"inputs": inputs, "output": output, **options}]
    if config:
        from tokenmill.mill.config import read_config

        requests = read_config(config, requests[0])
    elif inputs is None or output is None:
        raise UsageError("Give the inputs and an output folder: tokenmill build corpus/ -o data/corpus.")
    with explain_os_errors():
        jobs = [prepare(request.pop("inputs"), request.pop("output"), request) for request in requests]
        for job in () if dry_run else jobs:  # so that a cluster gets every dataset before any is waited for
            job.start()
        results = [preview(job) if dry_run else job.finish() for job in jobs]
    return results if len(results) > 1 else results[0]
