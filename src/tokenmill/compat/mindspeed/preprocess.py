"""MindSpeed-LLM's `preprocess_data.py`."""

import json
import logging
import os
from argparse import Namespace
from collections import Counter
from typing import Any

from tokenmill.compat.megatron.indexed import IndexedDataset, IndexedDatasetBuilder
from tokenmill.compat.preprocess import Conversion, Texts, write_pairs
from tokenmill.core.schema import dump
from tokenmill.errors import TokenmillError, UsageError, choices
from tokenmill.options import Recipe, RunOptions, parse
from tokenmill.pipeline.states import check_room, names_in
from tokenmill.pipeline.status import prefix_folder
from tokenmill.storage import is_url, locate, open_folder
from tokenmill.tokenizer import Tokenizer, resolve
from tokenmill.tokenizer.huggingface import HuggingFace

log = logging.getLogger(__name__)

_MERGED = "merged.json"
PRETRAINING = "GeneralPretrainHandler"
_HANDLERS = (
    PRETRAINING,
    "AlpacaStyleInstructionHandler",
    "AlpacaStylePairwiseHandler",
    "SharegptStyleInstructionHandler",
    "SharegptStylePairwiseHandler",
)
_EXTENSIONS = ("parquet", "arrow", "csv", "json", "jsonl", "txt")
_RECIPE = Recipe(text_unit="line", special_text="token")


def raw_files(path: str) -> list[str]:
    """In a folder, only the top level counts, and only its most frequent format."""
    if is_url(path) or not os.path.isdir(path):
        return [path]
    visible = sorted(name for name in os.listdir(path) if not name.startswith("."))
    names = [name for name in visible if os.path.isfile(os.path.join(path, name))]
    extensions = {name: name.rpartition(".")[2] for name in names}
    if not (counts := Counter(each for each in extensions.values() if each in _EXTENSIONS)):
        raise TokenmillError(
            f"{path} has no files that end in .{', .'.join(_EXTENSIONS)}. `tokenmill build` reads more."
        )
    common = counts.most_common(1)[0][0]
    if ignored := [name for name, each in extensions.items() if each not in (common, "bin", "idx")]:
        message = "Reading only the .%s files of %s, as the original does, and not %d such as %s."
        log.warning(message, common, path, len(ignored), ignored[0])
    return [os.path.join(path, name) for name, each in extensions.items() if each == common]


def _eos(tokenizer: Tokenizer) -> int:
    if tokenizer.eos_id is None:
        raise TokenmillError(f"Tokenizer {tokenizer.name} does not say what its EOS is. Set its eos_token.")
    return tokenizer.eos_id


def conversion(args: Namespace, tokenizer: Tokenizer) -> Conversion:
    if args.handler_name != PRETRAINING:
        return _instructions(args, tokenizer)
    eod = _eos(tokenizer) if args.append_eod else None
    handler = Texts(args.json_keys, "int32", tokenizer.wraps, eod, keep_empty=False, longest=args.seq_length)
    handler.pad_to, handler.pad_id = args.pad_to_multiple_of, tokenizer.max_id + 1
    return Conversion(tokenizer, handler, _RECIPE, repr(handler))


def _instructions(args: Namespace, tokenizer: Tokenizer) -> Conversion:
    from tokenmill.compat.mindspeed.instructions import InstructionFlags, Instructions
    from tokenmill.compat.mindspeed.records import ExampleReader
    from tokenmill.compat.mindspeed.templates import Renderer, Slot, find_template

    template = find_template(args.prompt_type.strip(), args.prompt_type_path)
    pairwise = "Pairwise" in args.handler_name
    try:
        records = ExampleReader("Alpaca" in args.handler_name, pairwise, json.loads(args.map_keys or "{}"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--map-keys is not valid JSON: {error}.") from None
    # The padding falls back on the EOS that the tokenizer has before the template replaces it.
    pad = tokenizer.eos_id if tokenizer.pad_id is None else tokenizer.pad_id
    if template.stop_words:
        if not isinstance(tokenizer, HuggingFace):
            raise UsageError(f"The template {template.name} adds tokens, which needs a tokenizer.json.")
        new_eos = template.stop_words[0] if template.replace_eos else None
        tokenizer = tokenizer.with_special(template.stop_words, new_eos)
    eos = _eos(tokenizer)

    def token_id(slot: Slot) -> int | None:
        if not isinstance(slot, dict):
            return tokenizer.bos_id if "bos_token" in slot else eos
        if (found := tokenizer.token_id(slot.get("token", ""))) is None:
            raise UsageError(
                f"The template {template.name} needs the token {slot}, which the tokenizer lacks."
            )
        return found

    thinking = {"true": True, "false": False, "none": None}[args.enable_thinking]
    pad = eos if pad is None else pad
    packing = args.pack, args.neat_pack, args.n_subs
    settings = InstructionFlags(pairwise, args.seq_length, *packing, args.append_eod, eos, pad)
    handler = Instructions(records, template, Renderer(template, thinking, token_id), settings)
    flags = [args.handler_name, args.map_keys, template, thinking, settings, tokenizer.bos_id]
    return Conversion(tokenizer, handler, _RECIPE, flags)


def _claim(prefix: str, names: list[str], sources: list[str]) -> None:
    """Record that these files beside the prefix are a merge's, unless one of them is someone else's."""
    work, output = prefix_folder(prefix), open_folder(os.path.dirname(prefix))
    ours = set(work.read_json(_MERGED, list[str]) or ())
    taken = {*names} & {*names_in(output, "")}
    check_room(output, taken, taken & ours, sources, "--output-prefix")
    work.write(_MERGED, dump(sorted(ours | {*names})))


def _merge(folder: str, prefix: str, keys: list[str]) -> dict[str, Any]:
    stems = sorted(os.path.join(folder, name[:-4]) for name in os.listdir(folder) if name.endswith(".idx"))
    outputs = [f"{prefix}_{key}" for key in keys]
    for key, output in zip(keys, outputs):
        matching = [stem for stem in stems if key in os.path.basename(stem)]
        sources = [stem for stem in matching if os.path.abspath(stem) != os.path.abspath(output)]
        if not sources:
            raise TokenmillError(f"No pair in {folder} has {key!r} in its name. Check --merge-group-keys.")
        names = [os.path.basename(output) + suffix for suffix in (".bin", ".idx")]
        _claim(locate(prefix), names, [stem + suffix for stem in sources for suffix in (".bin", ".idx")])
        tokens, index = map(prefix_folder(locate(prefix)).draft, ("merged.bin.part", "merged.idx.part"))
        builder = IndexedDatasetBuilder(tokens, IndexedDataset(sources[0]).index.dtype.type)
        for source in sources:
            builder.add_index(source)
        builder.finalize(index)
        os.replace(tokens, f"{output}.bin")
        os.replace(index, f"{output}.idx")
    return {"prefixes": outputs, "records": None, "reused": False}


def _check(args: Namespace) -> None:
    if args.handler_name not in _HANDLERS:
        raise UsageError(
            f"--handler-name {args.handler_name} is not supported. {choices(args.handler_name, _HANDLERS)}"
        )
    if args.tokenizer_type != "PretrainedFromHF":
        raise UsageError("--tokenizer-type: only PretrainedFromHF is supported.")
    if not args.tokenizer_name_or_path:
        raise UsageError("Give --tokenizer-name-or-path.")
    if (args.handler_name == PRETRAINING) == bool(args.prompt_type):
        raise UsageError(
            f"--prompt-type goes with the Alpaca and ShareGPT handlers, which need it, and not with {PRETRAINING}."
        )
    if (args.neat_pack and not args.pack) or (args.pack and not args.seq_length):
        raise UsageError("--neat-pack needs --pack, which needs --seq-length.")
    if args.pack and "Instruction" not in args.handler_name:
        raise UsageError("--pack works only with the instruction handlers.")
    if min(args.n_subs, args.pad_to_multiple_of) < 1 or (args.seq_length is not None and args.seq_length < 2):
        raise UsageError("--n-subs and --pad-to-multiple-of must be at least 1, and --seq-length at least 2.")


def preprocess(args: Namespace) -> dict[str, Any]:
    if args.merge_group_keys:
        return _merge(args.input, args.output_prefix, args.merge_group_keys)
    args.handler_name = args.handler_name or PRETRAINING
    _check(args)
    options = parse(RunOptions, vars(args) | {"update": True})
    tokenizer = resolve(args.tokenizer_name_or_path).as_transformers_loads()
    return write_pairs(raw_files(args.input), vars(args) | {"project": "mindspeed"}, tokenizer, options)
