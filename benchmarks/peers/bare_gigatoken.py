"""The shortest fast script: everything in memory, no separators, no checks. TOKENIZER INPUT OUT"""

import sys

import gigatoken

tokenizer, path, out = sys.argv[1:]
if path.endswith(".parquet"):
    source = gigatoken.ParquetFileSource([path], column="text")
else:
    source = gigatoken.JsonlFileSource([path], field="text")
engine = gigatoken.Tokenizer(tokenizer)
ids = engine.encode_files(source).layout.content.data
ids.astype("uint16" if engine.vocab_size <= 65536 else "uint32", copy=False).tofile(f"{out}/tokens.bin")
