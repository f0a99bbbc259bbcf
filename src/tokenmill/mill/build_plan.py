"""From a request to the plan of its build: the inputs are listed and cut into pieces. Nothing is written."""

from tokenmill.core.paths import PENDING
from tokenmill.core.schema import Input, digest, load
from tokenmill.dataset.shard_files import is_shard_file
from tokenmill.inputs.discover import discover
from tokenmill.mill.arrange.budget import part_size
from tokenmill.mill.encode.filters import filter_version
from tokenmill.mill.plan.contents import describe_contents
from tokenmill.mill.plan.model import Plan
from tokenmill.mill.plan.pieces import with_piece_size, with_pieces
from tokenmill.mill.plan.request import Request
from tokenmill.pipeline.workspace import Pending
from tokenmill.storage import is_url
from tokenmill.storage.folder import Folder
from tokenmill.storage.secrets import hide
from tokenmill.tokenizer import Tokenizer


def _listed_by_another_share(request: Request, folder: Folder, named: str) -> list[Input] | None:
    """Shares go by the first one's listing of remote inputs, so that all of them read the same versions."""
    options = request.options
    if not options.task or options.update or not all(map(is_url, request.inputs)):
        return None
    pending = folder.read_json(PENDING, Pending)
    if not pending or pending.pipeline != "build" or (options.overwrite and not pending.afresh):
        return None
    plan = load(bytes(pending.plan), Plan, folder.path(PENDING))
    return plan.inputs if plan.request == named else None


def plan_build(request: Request, tokenizer: Tokenizer, folder: Folder) -> Plan:
    recipe, taken = request.recipe, set[str]()
    names = [hide(name, taken) if is_url(name) else name for name in request.inputs]
    contents = describe_contents(recipe, request.arrangement, tokenizer)
    named = digest([names, recipe.subset, recipe.hub_split, recipe.input_format])
    inside = folder.path("")  # The output may lie among the inputs, and its shards are not input.
    files = _listed_by_another_share(request, folder, named)
    files = files or discover(
        names, recipe, lambda url: url.startswith(inside) and is_shard_file(url.removeprefix(inside))
    )
    versions = {"filter": filter_version(recipe.filter)} if recipe.filter else {}
    templates = {}
    if recipe.kind != "text":
        from tokenmill.mill.encode.chats import find_templates

        templates = find_templates(recipe, tokenizer)
        versions["template"] = digest([templates, tokenizer.named_tokens, recipe.bos_token, recipe.eos_token])
    recipe = with_piece_size(recipe, files)
    plan = Plan(recipe, request.arrangement, contents, files, [], versions, templates, named)
    return with_pieces(plan, part_size(plan))
