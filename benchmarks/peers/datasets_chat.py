"""`datasets.map` over `apply_chat_template`, on every core. It makes no loss mask. TOKENIZER INPUT OUT"""

import os
import sys

from datasets import load_dataset
from transformers import AutoTokenizer

name, path, out = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
chats = load_dataset("json", data_files=path, split="train", cache_dir=out)
chats.map(
    lambda batch: {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)},
    batched=True,
    num_proc=len(os.sched_getaffinity(0)),
    remove_columns=chats.column_names,
)
