"""`datasets.map` over `apply_chat_template`, on every core. It makes no loss mask. TOKENIZER INPUT OUT [TEMPLATE]"""

import os
import sys
from pathlib import Path

from datasets import load_dataset
from transformers import AutoTokenizer

name, path, out, *template = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
if template:
    tokenizer.chat_template = Path(template[0]).read_text()
chats = load_dataset("json", data_files=path, split="train", cache_dir=out)
chats.map(
    lambda batch: {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)},
    batched=True,
    num_proc=len(os.sched_getaffinity(0)),
    remove_columns=chats.column_names,
)
