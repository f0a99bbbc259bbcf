"""Fine-tune SmolLM2-135M-Instruct on packed chats with the transformers Trainer.

python examples/finetune.py chats.jsonl
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import tokenmill as tm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("chats")
parser.add_argument("--out", type=Path, default=Path("data/finetune"))
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--seq-len", type=int, default=512)
parser.add_argument("--steps", type=int, default=10)
args = parser.parse_args()

data = tm.build(args.chats, args.out / "data", tokenizer=args.model, kind="chat")
mix = tm.Mix(data, seq_len=args.seq_len, overlong="drop")

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
settings = TrainingArguments(
    args.out / "model",
    max_steps=args.steps,
    per_device_train_batch_size=1,
    train_sampling_strategy="sequential",  # the mix has shuffled already, and its order must be kept
    learning_rate=5e-5,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
trainer = Trainer(model, settings, train_dataset=mix.view("hf"), data_collator=tm.collate)
trainer.train()
trainer.save_model()
