"""The provider follows Megatron's flags, or names the one that it cannot follow."""

import pickle
import sys
from types import SimpleNamespace as Args

import pytest
from megatron_core import megatron
from sample_data import texts, write_jsonl

import tokenmill as tm
from tokenmill.compat.megatron import Split, mix_provider

MASKING = {"dataloader_inter_document_masking": True}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("provider")
    source = write_jsonl(folder / "in.jsonl", texts(40, words=3))
    return tm.build(source, folder / "out", tokenizer="bytes", workers=1).path


@pytest.mark.parametrize(
    ("boundaries", "flags", "named"),
    [
        (True, {}, "--dataloader-inter-document-masking"),
        (False, MASKING, "--dataloader-inter-document-masking"),
        (False, {"sft": True}, "--sft"),
        (False, {"reset_position_ids": True}, "--reset-position-ids"),
        (False, {"reset_attention_mask": True}, "--reset-attention-mask"),
        (False, {"eod_mask_loss": True}, "--eod-mask-loss"),
        (False, {"seq_length": 64}, "--seq-length"),
        (False, {"hybrid_context_parallel": True}, "--hybrid-context-parallel"),
        (True, {"sft": True, "context_parallel_size": 2}, "--context-parallel-size"),
        (False, {"dataloader_type": "cyclic"}, "--dataloader-type single"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_named(data, monkeypatch, boundaries, flags, named):
    mix = tm.Mix(data, seq_len=32, boundaries=boundaries, samples=8).then(data, at_sample=4)
    provide = mix_provider(mix)  # scripts make the provider before Megatron parses its flags
    monkeypatch.setitem(sys.modules, "megatron.training", Args(get_args=lambda: Args(**flags)))
    with pytest.raises(tm.TokenmillError, match=named):
        provide([8, 0, 0])


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (None, True),
        (Args(tensor_model_parallel_size=2, create_attention_mask_in_dataloader=True), True),
        (Args(tensor_model_parallel_size=2, create_attention_mask_in_dataloader=False), False),
        (Args(tensor_model_parallel_size=1, create_attention_mask_in_dataloader=True), False),
    ],
)
def test_a_mask_is_made_only_where_a_rank_may_wait_for_it(data, args, expected):
    view, _, _ = mix_provider(tm.Mix(data, seq_len=32), args=args)([8, 0, 0])
    assert ("attention_mask" in view[0]) == ("attention_mask" in view.__getitems__([0])[0]) == expected


def test_with_boundaries_the_mask_and_the_loss_are_those_of_megatrons_own_flags(data):
    import torch

    flags = {"reset_position_ids": True, "reset_attention_mask": True, "eod_mask_loss": True}
    mix = tm.Mix(data, seq_len=32, boundaries=True)
    view, _, _ = mix_provider(mix, args=Args(sft=True, **flags))([None, 0, 0])
    original = megatron("gpt_dataset")._get_ltor_masks_and_position_ids
    for sample in view.__getitems__(range(len(view))):
        wanted = original(torch.tensor(sample["tokens"]), 256, create_attention_mask=True, **flags)
        for key, tensor in zip(("attention_mask", "loss_mask", "position_ids"), wanted):
            assert sample[key].tolist() == tensor.tolist()


def test_megatron_recognises_each_split(data):
    mix, theirs = tm.Mix(data, seq_len=32), megatron("utils").Split
    views = pickle.loads(pickle.dumps(mix_provider(mix, mix, mix)([8, 8, 8])))
    assert [view.split in (theirs.valid, theirs.test) for view in views] == [False, True, True]
    assert [view.split == theirs.valid for view in views] == [False, True, False]
    assert {theirs.valid: "found"}[Split.valid] == "found"


def test_a_longer_stage_is_served_to_a_run_that_resumes_there(data):
    mix = tm.Mix(data, seq_len=16, samples=8).then(data, at_sample=4, seq_len=32)

    def train(size, **flags):
        return mix_provider(mix, args=Args(**flags))([size, 0, 0])[0]

    with pytest.raises(tm.UsageError, match="--train-samples 4, and resume with --seq-length 32"):
        train(8, seq_length=16)
    with pytest.raises(tm.UsageError, match="seq_len 32 at sample 4, but --seq-length is 16"):
        train(8, seq_length=16, consumed_train_samples=4)
    assert train(4, seq_length=16)[3]["attention_mask"].shape == (1, 16, 16)
    resumed = train(8, seq_length=32, consumed_train_samples=4)[4]
    assert resumed["attention_mask"].shape == (1, 32, 32)
    assert resumed["tokens"].tolist() == mix[4]["input_ids"].tolist()


@pytest.mark.parametrize(
    "schedule",
    ["0:2 192:4 448:8", "0:2,0.17K:4 400:8 1M:8", "0:2 160:3 192:4 448:8", "0:2 224:4 448:8", "0:2"],
)
def test_a_ramp_is_accepted_only_if_megatron_would_make_the_same_steps(data, schedule):
    megatron("utils")
    from megatron.core.num_microbatches_calculator import StepBatchsizeNumMicroBatchesCalculator

    calculator, sizes = StepBatchsizeNumMicroBatchesCalculator(1, 1, False, 1, schedule, 32), []
    for _ in range(7):
        calculator.update(sum(sizes), consistency_check=True)
        sizes.append(calculator.get_current_global_batch_size())
    mix = tm.Mix(data, seq_len=32, global_batch={0: 2, 3: 4, 5: 8})
    provide = mix_provider(mix, args=Args(step_batch_size_schedule=schedule, global_batch_size=1))
    if sizes == [2, 2, 2, 4, 4, 8, 8]:
        assert len(provide([30, 0, 0])[0]) == 30
    else:
        with pytest.raises(tm.UsageError, match='--step-batch-size-schedule "0:2 192:4 448:8"'):
            provide([30, 0, 0])


def test_the_global_batch_of_the_train_mix_must_be_megatrons(data):
    mix, other = (tm.Mix(data, seq_len=32, global_batch=size) for size in (4, 2))
    assert all(mix_provider(mix, other, other, args=Args(global_batch_size=4))([8, 8, 8]))
    for args in (Args(global_batch_size=2), Args(global_batch_size=4, rampup_batch_size=[1, 1, 8])):
        with pytest.raises(tm.UsageError, match="--global-batch-size 4"):
            mix_provider(mix, args=args)([8, 0, 0])
