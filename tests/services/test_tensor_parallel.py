"""Megatron-Core's own broadcast over two gloo ranks, of which only the first reads the mix."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from sample_data import texts, write_jsonl

import tokenmill as tm

RANK = """
import json
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace as Args

import torch
import torch.distributed as dist
from megatron_core import megatron

import tokenmill as tm
from tokenmill.compat.megatron import mix_provider

megatron("utils")
from megatron.core.utils import get_batch_on_this_tp_rank

torch.cuda.current_device = lambda: "cpu"  # where Megatron puts the tensors that a rank receives
rank, results = int(sys.argv[1]), []
store = Path("store").absolute().as_uri()
dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
for options, flags in json.loads(Path("cases.json").read_text()):
    args = Args(seq_length=64, tensor_model_parallel_size=2, **flags)
    try:
        view, _, _ = mix_provider(tm.Mix(**options, seq_len=64), args=args)([4, 0, 0])
    except tm.TokenmillError as error:
        results.append(str(error))
        continue
    batches = []
    for read in torch.utils.data.DataLoader(view, 2):
        batch = get_batch_on_this_tp_rank(
            read if rank == 0 else {},
            has_cu_seqlens=args.sft or args.dataloader_inter_document_masking,
            is_hybrid_cp=False,
            create_attention_mask_in_dataloader=args.create_attention_mask_in_dataloader,
            broadcast_src_rank=0,
            broadcast_group=dist.group.WORLD,
            cp_size=1,
            tp_rank=rank,
            micro_batch_size=2,
            seq_length=args.seq_length,
            mtp_on_this_rank=False,
        )
        batches.append({k: [str(v.dtype), v.tolist()] for k, v in batch.items() if v is not None})
    results.append(batches)
Path(f"rank{rank}.json").write_text(json.dumps(results))
dist.destroy_process_group()
"""
MIXES = {
    "text": {"sources": "text"},
    "boundaries": {"sources": "text", "boundaries": True},
    "packed chats": {"sources": "chats"},
    "single chats": {"sources": "chats", "pack": False, "boundaries": False},
}
MASK, SFT, APART = "create_attention_mask_in_dataloader", "sft", "dataloader_inter_document_masking"
# Megatron's defaults come first. With its flag for keeping documents apart, it turns the mask off.
FLAGS = [(MASK,), (), (MASK, SFT), (SFT,), (APART,), (APART, SFT)]
CASES = list(product(MIXES, FLAGS))


@pytest.fixture(scope="module")
def received(tmp_path_factory):
    """For each case, what each rank got: its batches, or the words of a refusal."""
    folder = tmp_path_factory.mktemp("ranks")
    options = {"tokenizer": "bytes", "workers": 1}
    tm.build(write_jsonl(folder / "text.jsonl", texts(40, words=4)), folder / "text", **options)
    chats = write_jsonl(folder / "chats.jsonl", [{"prompt": f"q{n}", "completion": "a"} for n in range(40)])
    template = folder / "template.jinja"
    template.write_text("{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}")
    tm.build(chats, folder / "chats", kind="chat", template=str(template), **options)
    cases = [(MIXES[mix], {name: name in on for name in (MASK, SFT, APART)}) for mix, on in CASES]
    (folder / "cases.json").write_text(json.dumps(cases))
    (folder / "rank.py").write_text(RANK)
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parent.parent)}
    ranks = [subprocess.Popen([sys.executable, "rank.py", rank], cwd=folder, env=env) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    return dict(zip(CASES, zip(*(json.loads((folder / f"rank{n}.json").read_text()) for n in "01"))))


@pytest.mark.parametrize(("mix", "flags"), CASES)
def test_both_ranks_get_the_same_batches_or_the_same_refusal(received, mix, flags):
    first, second = received[mix, flags]
    assert first == second
    has_boundaries = mix in ("boundaries", "packed chats")
    if has_boundaries != (SFT in flags or APART in flags):
        assert ("--sft" if SFT in flags and APART not in flags else "--dataloader-inter-document") in first
        return
    keys = {"tokens", "labels", "loss_mask", "position_ids"}
    keys |= {"attention_mask"} if MASK in flags else set()
    keys |= {"cu_seqlens", "max_seqlen"} if has_boundaries else set()
    assert [set(batch) for batch in second] == [keys, keys] and second[0] != second[1]
