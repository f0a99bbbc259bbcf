"""Serve one batch of a dataset, and trace its first sample back to the input."""

import sys

import tokenmill as tm

mix = tm.Mix(sys.argv[1], seq_len=2048, seed=0)
batch = next(iter(tm.Loader(mix, batch_size=8)))
print(f"{mix} gives batches of {batch['input_ids'].shape}. The first sample is made of:")
for span in mix.trace(0):
    print(f"  tokens {span.start} to {span.stop} of {span.file}, line {span.record}")
