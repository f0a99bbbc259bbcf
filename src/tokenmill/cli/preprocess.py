"""Megatron's or MindSpeed-LLM's preprocess_data.py: its flags and its bytes, on our parallel, resumable build.

example:
  tokenmill preprocess megatron --input corpus.jsonl --output-prefix data/corpus --workers 8 \\
      --tokenizer-type HuggingFaceTokenizer --tokenizer-model gpt2 --append-eod
"""

import argparse
from importlib import import_module
from typing import Any

from tokenmill.cli.arguments import Parser, add_options
from tokenmill.cli.display import show
from tokenmill.errors import UsageError
from tokenmill.options import Run

_SENTENCES = ("--split-sentences", "--keep-newlines")
_NO_EFFECT = "accepted; it changes no byte of the output"


class _Unsupported(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        raise UsageError(f"{option_string} is not supported. Leave it out, or use the original script.")


def _shared(parser: Parser, unsupported: tuple[str, ...]) -> None:
    parser.add_argument("--input", required=True)
    parser.add_argument("--output-prefix", required=True)
    parser.add_argument("--json-keys", nargs="+", default=["text"])
    parser.add_argument("--append-eod", action="store_true")
    parser.add_argument("--log-interval", type=int, help=_NO_EFFECT)
    for name in unsupported:
        parser.add_argument(name, nargs="*", action=_Unsupported, help=argparse.SUPPRESS)
    add_options(parser, Run, only=["workers", "engine", "max_bad", "quiet"])


def configure(parser: Parser) -> None:
    projects = parser.add_subparsers(dest="project", required=True)
    megatron = projects.add_parser("megatron", help="Megatron-LM's tools/preprocess_data.py")
    _shared(
        megatron,
        (*_SENTENCES, "--lang", "--find-optimal-num-workers", "--workers-to-check", "--max-documents"),
    )
    megatron.add_argument("--tokenizer-type", required=True)
    for name in ("--tokenizer-model", "--vocab-file", "--merge-file"):
        megatron.add_argument(name)
    megatron.add_argument("--vocab-size", type=int)
    megatron.add_argument("--tokenizer-hf-no-include-special-tokens", action="store_true")
    megatron.add_argument("--partitions", type=int, default=1)
    megatron.add_argument("--keep-sequential-samples", action="store_true")

    mindspeed = projects.add_parser("mindspeed", help="MindSpeed-LLM's preprocess_data.py")
    _shared(mindspeed, (*_SENTENCES, "--hf-datasets-params"))
    mindspeed.add_argument("--tokenizer-type", default="PretrainedFromHF")
    for name in (
        "--handler-name",
        "--tokenizer-name-or-path",
        "--prompt-type",
        "--prompt-type-path",
        "--map-keys",
    ):
        mindspeed.add_argument(name)
    mindspeed.add_argument(
        "--enable-thinking", type=str.lower, choices=["true", "false", "none"], default="none"
    )
    mindspeed.add_argument("--seq-length", type=int)
    for name in ("--pack", "--neat-pack"):
        mindspeed.add_argument(name, action="store_true")
    for name in ("--n-subs", "--pad-to-multiple-of"):
        mindspeed.add_argument(name, type=int, default=1)
    mindspeed.add_argument("--merge-group-keys", nargs="+")
    mindspeed.add_argument("--cache-dir", help=_NO_EFFECT)
    for name in ("--overwrite-cache", "--streaming"):
        mindspeed.add_argument(name, action="store_true", help=_NO_EFFECT)
    mindspeed.add_argument(
        "--tokenizer-not-use-fast", action="store_true", help="accepted; tokenizer.json is used"
    )


def run(project: str, **flags: Any) -> None:
    result = import_module(f"tokenmill.compat.{project}.preprocess").preprocess(argparse.Namespace(**flags))
    for prefix in result["prefixes"]:
        show(f"{prefix}.bin and .idx{' are up to date' * result['reused']}")
