"""Pretrain a small model from raw files. Run it again, on any number of ranks, and it resumes.

torchrun --nproc-per-node 2 examples/pretrain.py corpus/ --stop-at 20
torchrun --nproc-per-node 1 examples/pretrain.py corpus/
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import tokenmill as tm

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("corpus", help="a file, folder, glob or URL, such as hf://datasets/OWNER/NAME")
parser.add_argument("--subset", help="a Hub dataset's configuration, such as sample-10BT")
parser.add_argument("--max-tokens", help="read no more than this, such as 10M")
parser.add_argument("--out", type=Path, default=Path("data/pretrain"))
parser.add_argument("--tokenizer", default="gpt2")
parser.add_argument("--seq-len", type=int, default=128)
parser.add_argument("--global-batch", type=int, default=8)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--stop-at", type=int, help="save and stop after this many steps")
args = parser.parse_args()

gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpu else torch.device("cpu")
dist.init_process_group("nccl" if gpu else "gloo", device_id=device if gpu else None)
rank, world = dist.get_rank(), dist.get_world_size()
if args.global_batch % world:
    parser.error(f"--global-batch must be a multiple of the {world} ranks")

# Every rank calls this: one builds, and the others wait for it.
data = tm.build(
    args.corpus, args.out / "data", tokenizer=args.tokenizer, subset=args.subset, max_tokens=args.max_tokens
)
mix = tm.Mix(data, seq_len=args.seq_len, samples=args.steps * args.global_batch, seed=0)
loader = tm.Loader(mix, args.global_batch // world, dp_rank=rank, dp_size=world, layout="hf", device=device)

torch.manual_seed(0)
size = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
config = LlamaConfig(vocab_size=data.tokenizer.max_id + 1, use_cache=False, **size)
model = LlamaForCausalLM(config).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
parts = {"model": model, "optimizer": optimizer, "loader": loader}
checkpoint = args.out / "checkpoint.pt"
if checkpoint.exists():
    for name, state in torch.load(checkpoint, map_location=device, weights_only=True).items():
        parts[name].load_state_dict(state)

parallel = torch.nn.parallel.DistributedDataParallel(model)
for step, batch in enumerate(loader, loader.step):
    loss = parallel(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    # The sum of the ids shows which data a step saw, however many ranks shared it.
    totals = torch.stack([loss.detach().double() / world, batch["input_ids"].sum().double()])
    dist.all_reduce(totals)
    if rank == 0:
        print(f"step {step} loss {totals[0]:.4f} ids {totals[1]:.0f}", flush=True)
    if step + 1 == args.stop_at:
        break

if rank == 0:  # the loader's state is the same on every rank
    torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint.with_suffix(".new"))
    checkpoint.with_suffix(".new").replace(checkpoint)
del parallel  # or it keeps gloo's threads running, and they can abort the process as it exits
dist.destroy_process_group()
