"""datatrove's DocumentTokenizer, unshuffled. Its one task encodes on every core. TOKENIZER INPUT OUT"""

import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

tokenizer, path, out = sys.argv[1:]
pipeline = [
    JsonlReader(str(Path(path).parent), glob_pattern=Path(path).name, recursive=False),
    DocumentTokenizer(f"{out}/tokens", tokenizer, eos_token="<|endoftext|>", shuffle_documents=False),
]
LocalPipelineExecutor(pipeline, tasks=1, logging_dir=f"{out}/logs").run()
