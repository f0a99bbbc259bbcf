"""Build from inside a training job: torchrun --nproc-per-node 2 examples/every_rank.py

There is no barrier and no rank check. On each disk one rank builds, and the others wait for it.
"""

import os

import tokenmill as tm

data = tm.build("corpus/", "data/corpus", tokenizer="gpt2")
print(f"rank {os.environ.get('RANK', 0)} has {data.num_tokens:,} tokens, fingerprint {data.fingerprint}")
