"""Workers are forked, so the coordinator must leave no engine's threads behind for them to wait on."""

import subprocess
import sys

import tokenizers
from support import write_jsonl

from tokenmill.tokenizer import resolve

SAMPLING = """
import sys, tokenmill as tm

inputs, output, tokenizer = sys.argv[1:]
options = {"tokenizer": tokenizer, "engine": "fastokens", "eos": False, "shuffle": True}
tm.build(inputs, output, dry_run=True, **options)
print(len(tm.build(inputs, output, **options)))
"""


def test_sampling_a_long_document_does_not_hang_the_workers(tmp_path):
    # fastokens matches a pattern that it does not know on several threads, once a text is long.
    library, steps = tokenizers.Tokenizer.from_buffer(resolve("gpt2").model), tokenizers.pre_tokenizers
    split = steps.Split(tokenizers.Regex(r"\p{L}+|\p{N}{1,2}|\s+(?!\S)|\s+|[^\s\p{L}\p{N}]+"), "isolated")
    library.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    library.save(str(tokenizer := tmp_path / "tokenizer.json"))
    write_jsonl(inputs := tmp_path / "a.jsonl", [{"text": f"hello wörld {n} " * 20_000} for n in range(8)])
    command = [sys.executable, "-c", SAMPLING, inputs, tmp_path / "out", tokenizer]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout == "8\n", done.stderr
