"""The shortest fast script: everything in memory, no separators, no checks. TOKENIZER INPUT OUT"""

import sys

import gigatoken

tokenizer, path, out = sys.argv[1:]
if path.endswith(".parquet"):
    source = gigatoken.ParquetFileSource([path], column="text")
else:
    source = gigatoken.JsonlFileSource([path], field="text")
ids = gigatoken.Tokenizer(tokenizer).encode_files(source).layout.content.data
ids.astype("uint16").tofile(f"{out}/tokens.bin")
