"""MindSpeed-LLM's `preprocess_data.py`."""

import json
import logging
import os
from argparse import Namespace
from collections import Counter
from typing import Any

from tokenmill.compat.megatron.indexed import IndexedDataset, IndexedDatasetBuilder
from tokenmill.compat.preprocess.handler import Conversion
from tokenmill.compat.preprocess.pipeline import write_pairs
from tokenmill.compat.preprocess.texts import Texts
from tokenmill.config.options import Recipe, RunOptions, parse
from tokenmill.errors import TokenmillError, UsageError, choices
from tokenmill.storage import is_url
from tokenmill.tokenizer import Tokenizer, resolve
from tokenmill.tokenizer.huggingface import HuggingFace

log = logging.getLogger(__name__)

PRETRAINING = "GeneralPretrainHandler"
HANDLERS = (
    PRETRAINING,
    *(
        f"{style}Style{kind}Handler"
        for style in ("Alpaca", "Sharegpt")
        for kind in ("Instruction", "Pairwise")
    ),
)
_EXTENSIONS = ("parquet", "arrow", "csv", "json", "jsonl", "txt")
_RECIPE = Recipe(text_unit="line", special_text="token")


def raw_files(path: str) -> list[str]:
    """In a folder, only the top level counts, and only its most frequent format."""
    if is_url(path) or not os.path.isdir(path):
        return [path]
    names = sorted(
        name for name in os.listdir(path) if name[0] != "." and os.path.isfile(os.path.join(path, name))
    )
    extensions = {name: name.rpartition(".")[2] for name in names}
    if not (counts := Counter(each for each in extensions.values() if each in _EXTENSIONS)):
        raise TokenmillError(
            f"{path} has no files that end in .{', .'.join(_EXTENSIONS)}. `tokenmill build` reads more."
        )
    common = counts.most_common(1)[0][0]
    if ignored := [name for name, each in extensions.items() if each not in (common, "bin", "idx")]:
        log.warning(
            "Reading only the .%s files of %s, as the original does, and not %d such as %s.",
            common,
            path,
            len(ignored),
            ignored[0],
        )
    return [os.path.join(path, name) for name, each in extensions.items() if each == common]


def _eos(tokenizer: Tokenizer) -> int:
    if tokenizer.eos_id is None:
        raise TokenmillError(f"Tokenizer {tokenizer.name} does not say what its EOS is. Set its eos_token.")
    return tokenizer.eos_id


def conversion(args: Namespace, tokenizer: Tokenizer) -> Conversion:
    if args.handler_name != PRETRAINING:
        return _instructions(args, tokenizer)
    handler = Texts(
        args.json_keys,
        "int32",
        tokenizer.wraps,
        _eos(tokenizer) if args.append_eod else None,
        keep_empty=False,
        longest=args.seq_length,
        pad_to=args.pad_to_multiple_of,
        pad_id=tokenizer.max_id + 1,
    )
    return Conversion(tokenizer, handler, _RECIPE, repr(handler))


def _instructions(args: Namespace, tokenizer: Tokenizer) -> Conversion:
    from tokenmill.compat.mindspeed.instructions import Instructions, Settings
    from tokenmill.compat.mindspeed.records import Records
    from tokenmill.compat.mindspeed.templates import Renderer, Slot, find_template

    template, pairwise = (
        find_template(args.prompt_type.strip(), args.prompt_type_path),
        "Pairwise" in args.handler_name,
    )
    try:
        records = Records("Alpaca" in args.handler_name, pairwise, json.loads(args.map_keys or "{}"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--map-keys is not valid JSON: {error}.") from None
    pad = _eos(tokenizer) if tokenizer.pad_id is None and tokenizer.eos_id is not None else tokenizer.pad_id
    if template.stop_words:
        if not isinstance(tokenizer, HuggingFace):
            raise UsageError(f"The template {template.name} adds tokens, which needs a tokenizer.json.")
        tokenizer = tokenizer.with_special(
            template.stop_words, template.stop_words[0] if template.replace_eos else None
        )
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
    settings = Settings(
        pairwise,
        args.seq_length,
        args.pack,
        args.neat_pack,
        args.n_subs,
        args.append_eod,
        eos,
        eos if pad is None else pad,
    )
    handler = Instructions(records, template, Renderer(template, thinking, token_id), settings)
    flags = [args.handler_name, args.map_keys, template, thinking, settings, tokenizer.bos_id]
    return Conversion(tokenizer, handler, _RECIPE, flags)


def _merge(folder: str, prefix: str, keys: list[str]) -> dict[str, Any]:
    stems = sorted(os.path.join(folder, name[:-4]) for name in os.listdir(folder) if name.endswith(".idx"))
    outputs = [f"{prefix}_{key}" for key in keys]
    for key, output in zip(keys, outputs):
        parts = [
            s for s in stems if key in os.path.basename(s) and os.path.abspath(s) != os.path.abspath(output)
        ]
        if not parts:
            raise TokenmillError(f"No pair in {folder} has {key!r} in its name. Check --merge-group-keys.")
        builder = IndexedDatasetBuilder(f"{output}.bin.part", IndexedDataset(parts[0]).index.dtype.type)
        for part in parts:
            builder.add_index(part)
        builder.finalize(f"{output}.idx.part")
        for suffix in (".bin", ".idx"):
            os.replace(f"{output}{suffix}.part", output + suffix)
    return {"prefixes": outputs, "records": None, "reused": False}


def _check(args: Namespace) -> None:
    if args.handler_name not in HANDLERS:
        raise UsageError(
            f"--handler-name {args.handler_name} is not supported. {choices(args.handler_name, HANDLERS)}"
        )
    refusals = {
        "--tokenizer-type: only PretrainedFromHF is supported.": args.tokenizer_type != "PretrainedFromHF",
        "Give --tokenizer-name-or-path.": not args.tokenizer_name_or_path,
        f"--prompt-type goes with the Alpaca and ShareGPT handlers, which need it, and not with {PRETRAINING}.": (
            (args.handler_name == PRETRAINING) == bool(args.prompt_type)
        ),
        "--neat-pack needs --pack, which needs --seq-length.": args.neat_pack > args.pack
        or args.pack > bool(args.seq_length),
        "--pack works only with the instruction handlers.": args.pack
        and "Instruction" not in args.handler_name,
        "--n-subs and --pad-to-multiple-of must be at least 1, and --seq-length at least 2.": (
            min(args.n_subs, args.pad_to_multiple_of) < 1
            or (args.seq_length is not None and args.seq_length < 2)
        ),
    }
    for message, applies in refusals.items():
        if applies:
            raise UsageError(message)


def preprocess(args: Namespace) -> dict[str, Any]:
    if args.merge_group_keys:
        return _merge(args.input, args.output_prefix, args.merge_group_keys)
    args.handler_name = args.handler_name or PRETRAINING
    _check(args)
    options = parse(RunOptions, vars(args) | {"update": True})
    tokenizer = resolve(args.tokenizer_name_or_path).as_transformers_loads()
    return write_pairs(raw_files(args.input), vars(args) | {"project": "mindspeed"}, tokenizer, options)
