"""From what a user asked for to a job, or to a preview of it. Nothing is written."""

from typing import Any

from msgspec.structs import replace as amend

from tokenmill.dataset.manifest import SHARD_NAME
from tokenmill.dataset.reading import trained_parts
from tokenmill.executors.pool import usable_cores
from tokenmill.inputs.discover import discover
from tokenmill.mill.build_job import BuildJob
from tokenmill.mill.plan import describe_contents, make_plan
from tokenmill.mill.preview import check_where, first_document
from tokenmill.mill.selection import filter_version
from tokenmill.mill.workspace import PENDING, Pending, read_json
from tokenmill.options import Arrangement, Recipe, Run
from tokenmill.schema import digest
from tokenmill.storage import PathLike, is_url, open_folder
from tokenmill.storage.secrets import hide
from tokenmill.tokenizer import Tokenizer
from tokenmill.values import Sources, as_list, text


def prepare(
    inputs: Sources,
    output: PathLike,
    recipe: Recipe,
    arrangement: Arrangement,
    run: Run,
    tokenizer: Tokenizer,
) -> BuildJob:
    folder = open_folder(text(output, "-o"))

    def ours(url: str) -> bool:
        directory, _, name = url.rpartition("/")
        return directory == folder.url and bool(SHARD_NAME.fullmatch(name))

    taken: set[str] = set()
    sources = [hide(name, taken) if is_url(name) else name for name in as_list(inputs, "input")]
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
    found = job.sample()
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
