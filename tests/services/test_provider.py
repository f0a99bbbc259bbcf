"""The FSDP2 provider under torchrun: raw JSON Lines in, training steps out."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from sample_data import texts, write_jsonl
from tiny_tokenizers import train

# The provider tokenizes in a fresh process. As `sitecustomize`, this counts the records of every process.
TALLY = """
from tokenmill.compat.preprocess import Texts

def encode(self, batch, real=Texts.encode):
    with open("tokenized", "a") as tally:
        tally.write("." * len(batch.rows))
    return real(self, batch)

Texts.encode = encode
"""

RANK = """
import json
from pathlib import Path
from types import SimpleNamespace as Args

import torch
import torch.distributed as dist
import torch.distributed.nn  # now, or DDP imports it later and its default arguments keep the group alive

from tokenmill.compat.mindspeed import train_valid_test_datasets_provider

dist.init_process_group("gloo")
rank = dist.get_rank()
data, _, _ = train_valid_test_datasets_provider(
    Args(model_name_or_path="model"),
    Args(dataset={"file_name": "2,a.jsonl,1,b.jsonl"}, cutoff_len=32, workers=1),
    Args(max_steps=6, per_device_train_batch_size=4),
)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(1024, 8), torch.nn.Linear(8, 1024))
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer, losses, rows = torch.optim.SGD(model.parameters(), 1.0), [], []
for batch in torch.utils.data.DataLoader(data, 4, sampler=range(rank, 48, 2)):
    loss = torch.nn.functional.cross_entropy(model(batch["input_ids"]).transpose(1, 2), batch["labels"])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    rows += batch["input_ids"].tolist()
first = data[0]["input_ids"].tolist()
Path(f"rank{rank}.json").write_text(json.dumps({"losses": losses, "rows": rows, "first": first}))
del model  # or gloo's threads outlive the group, and can abort the exit
dist.destroy_process_group()
"""


def launch():
    """What each rank saw, and how many records were tokenized."""
    Path("tokenized").write_text("")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} rank.py"
    )
    result = subprocess.run([sys.executable, *words.split()], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(Path(f"rank{n}.json").read_text()) for n in "01"], len(Path("tokenized").read_text())


def test_two_ranks_tokenize_once_and_notice_a_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    Path("sitecustomize.py").write_text(TALLY)
    train("qwen", tmp_path / "model")
    Path("rank.py").write_text(RANK)
    write_jsonl(tmp_path / "a.jsonl", texts(40))
    write_jsonl(tmp_path / "b.jsonl", texts(30, 1))
    (zero, one), tokenized = launch()
    assert tokenized == 70
    assert zero["first"] == one["first"] and len({tuple(row) for row in zero["rows"] + one["rows"]}) == 48
    assert len(zero["losses"]) == 6 and zero["losses"][-1] < zero["losses"][0]
    assert launch() == ([zero, one], 0)
    write_jsonl(tmp_path / "b.jsonl", texts(25, 2))
    changed, tokenized = launch()
    assert tokenized == 25 and changed != [zero, one]
