"""Megatron's `tools/preprocess_data.py`."""

import glob
from argparse import Namespace
from typing import Any

from tokenmill.compat.preprocess import Conversion, Texts, write_pairs
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.options import Recipe, RunOptions, flag, parse
from tokenmill.tokenizer import Tokenizer, resolve
from tokenmill.tokenizer.engines.preload import resolve_and_load

_WIDEST_IN_16_BITS = 65499
_SENTENCEPIECE = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")
_TOKENIZER_TYPES = ("HuggingFaceTokenizer", "GPT2BPETokenizer", *_SENTENCEPIECE, "NullTokenizer")


def _needed(args: Namespace, name: str) -> Any:
    if getattr(args, name) is None:
        raise UsageError(f"--tokenizer-type {args.tokenizer_type} needs {flag(name)}.")
    return getattr(args, name)


def _tokenizer(args: Namespace, run: RunOptions) -> Tokenizer:
    if args.tokenizer_type not in _TOKENIZER_TYPES:
        raise UsageError(
            f"--tokenizer-type {args.tokenizer_type} is not supported. Use {', '.join(_TOKENIZER_TYPES)}."
        )
    if args.tokenizer_type == "NullTokenizer":
        return resolve("bytes")  # never asked to encode
    if args.tokenizer_type == "GPT2BPETokenizer":
        from tokenmill.tokenizer.huggingface import HuggingFace

        return HuggingFace.from_gpt2_files(_needed(args, "vocab_file"), _needed(args, "merge_file"))
    if args.vocab_file or args.merge_file:
        raise UsageError(
            "--vocab-file and --merge-file are supported only with GPT2BPETokenizer. Leave them out."
        )
    model = _needed(args, "tokenizer_model")
    tokenizer = resolve_and_load(model, run.engine, plain=False, as_transformers=True)
    if (args.tokenizer_type in _SENTENCEPIECE) != (tokenizer.kind == "pieces"):
        wanted = "SentencePiece .model" if args.tokenizer_type in _SENTENCEPIECE else "tokenizer.json"
        raise UsageError(f"--tokenizer-type {args.tokenizer_type} needs a --tokenizer-model with a {wanted}.")
    return tokenizer


def conversion(args: Namespace, tokenizer: Tokenizer) -> Conversion:
    size, eod, wraps = tokenizer.max_id + 1, tokenizer.eos_id, tokenizer.wraps
    integers_below = None
    if args.tokenizer_type == "NullTokenizer":
        size = integers_below = _needed(args, "vocab_size")
        eod = size - 1
    if args.tokenizer_hf_no_include_special_tokens or args.tokenizer_type != "HuggingFaceTokenizer":
        wraps = [], []
    if args.append_eod and eod is None:
        raise TokenmillError(
            f"Tokenizer {tokenizer.name} does not say what its EOS is. Leave out --append-eod."
        )
    if args.partitions < 1:
        raise UsageError("--partitions must be at least 1.")
    deal = 1 if args.keep_sequential_samples else args.partitions
    dtype = "uint16" if size <= _WIDEST_IN_16_BITS else "int32"
    handler = Texts(args.json_keys, dtype, wraps, eod if args.append_eod else None, deal, integers_below)
    recipe = Recipe(input_format="jsonl", special_text="plain" if tokenizer.kind == "pieces" else "token")
    return Conversion(tokenizer, handler, recipe, repr(handler))


def preprocess(args: Namespace) -> dict[str, Any]:
    options = parse(RunOptions, vars(args) | {"update": True})
    # Sorted, where the original takes whatever order the file system gives.
    inputs = (sorted(glob.glob(args.input)) if args.partitions > 1 else None) or [args.input]
    return write_pairs(inputs, vars(args) | {"project": "megatron"}, _tokenizer(args, options), options)
