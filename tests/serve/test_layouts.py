"""Each layout against the trainer that takes it."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from megatron_core import megatron
from sample_data import EOS, texts, write_jsonl

import tokenmill as tm


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    corpus = write_jsonl(root / "a.jsonl", texts(120, words=4))
    return tm.build(corpus, root / "a", tokenizer="bytes", shard_tokens=300, workers=1)


@pytest.mark.parametrize("boundaries", [False, True])
@pytest.mark.parametrize("seq_len", [1, 7, 32])
def test_megatron_layout_has_megatrons_masks_and_positions(data, boundaries, seq_len):
    theirs = megatron("gpt_dataset")._get_ltor_masks_and_position_ids
    mix = tm.Mix(data, seq_len=seq_len, boundaries=boundaries, shuffle=False)
    batch = next(iter(tm.Loader(mix, len(mix), layout="megatron", device="cpu")))
    stream = torch.from_numpy(np.concatenate(list(data)).astype(np.int64))
    for row, tokens in enumerate(batch["tokens"]):
        window = stream[row * seq_len :][: seq_len + 1]
        blocked, mask, positions = theirs(tokens, EOS, boundaries, boundaries, boundaries, True)
        expected = {"tokens": window[:-1], "labels": window[1:] * mask.long(), "loss_mask": mask}
        for key, value in (expected | {"position_ids": positions}).items():
            assert batch[key].dtype == value.dtype and torch.equal(batch[key][row], value), (key, row)
        if boundaries:
            lengths = batch["cu_seqlens"][row].diff().tolist()
            seen = torch.block_diag(*(torch.ones(n, n).tril() for n in lengths))
            assert torch.equal(seen == 0, blocked[0]) and batch["max_seqlen"][row] == max(lengths)


def test_hf_layout_gives_the_loss_of_each_document_alone(data):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=300, use_cache=False, initializer_range=0.5, **size))
    batch = next(iter(tm.Loader(tm.Mix(data, seq_len=32, boundaries=True), 3, layout="hf", device="cpu")))
    pieces = [batch["input_ids"][:, a:b] for a, b in pairwise(batch["cu_seq_lens_q"].tolist())]
    assert len(pieces) > 3 and not any(EOS in piece[0, :-1] for piece in pieces)
    losses = [model(ids, labels=ids).loss * (ids.numel() - 1) for ids in pieces if ids.numel() > 1]
    torch.testing.assert_close(model(**batch).loss, sum(losses) / (96 - len(pieces)))


def test_hf_labels_are_unshifted(data):
    batch = next(iter(tm.Loader(tm.Mix(data, seq_len=32), 3, layout="hf")))
    assert batch.keys() == {"input_ids", "labels"} and np.array_equal(batch["labels"], batch["input_ids"])


@pytest.mark.parametrize("boundaries", [False, True])
@pytest.mark.parametrize("layout", [None, "hf", "megatron"])
def test_a_view_and_collate_equal_the_loader(data, boundaries, layout):
    mix = tm.Mix(data, seq_len=32, samples=12, boundaries=boundaries)
    view, ours = mix.view(layout) if layout else mix, list(tm.Loader(mix, 4, layout=layout, device="cpu"))
    batched = list(torch.utils.data.DataLoader(view, 4, collate_fn=tm.collate))
    singly = [tm.collate([view[start + n] for n in range(4)]) for start in (0, 4, 8)]
    torch.testing.assert_close([batched, singly], [ours, ours], rtol=0, atol=0)


def test_a_mistyped_layout_or_device_is_refused(data):
    with pytest.raises(tm.UsageError, match="Did you mean 'megatron'"):
        tm.Loader(tm.Mix(data, seq_len=32), 4, layout="megatorn")
    with pytest.raises(tm.UsageError, match="device cannot be 'gpu'"):
        tm.Loader(tm.Mix(data, seq_len=32), 4, device="gpu")
