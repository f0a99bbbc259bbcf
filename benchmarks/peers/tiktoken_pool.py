"""A process pool over tiktoken, as FineWeb scripts have it, on every core. TOKENIZER INPUT OUT"""

import json
import multiprocessing
import sys
from pathlib import Path

import numpy as np
import tiktoken
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str

tokenizer, path, out = sys.argv[1:]
files = (str(Path(tokenizer).with_name(name)) for name in ("merges.txt", "vocab.json"))
ranks = data_gym_to_mergeable_bpe_ranks(*files)
encoding = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


def encode(text: str) -> np.ndarray:
    return np.array([*encoding.encode_ordinary(text), 50256], np.uint16)


context = multiprocessing.get_context("fork")
with open(path, "rb") as lines, open(f"{out}/tokens.bin", "wb") as file, context.Pool() as pool:
    for ids in pool.imap(encode, (json.loads(line)["text"] for line in lines), chunksize=16):
        file.write(ids)
