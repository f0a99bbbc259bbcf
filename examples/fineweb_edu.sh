#!/bin/sh
# FineWeb-Edu's 10B-token sample as NumPy shards. Further options are passed on, such as --max-tokens 100M.
exec tokenmill build hf://datasets/HuggingFaceFW/fineweb-edu --subset sample-10BT -o data/edu \
    --tokenizer gpt2 --format npy "$@"
