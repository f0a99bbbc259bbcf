"""Tiny random models and the Trainer, fed by the "hf" and "padded" layouts."""

from itertools import pairwise

import pytest
import torch
import transformers
from byte_chats import build, turns
from sample_data import texts

import tokenmill as tm

SIZE = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 16, "shared_intermediate_size": 32}
MODELS = {
    "llama": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "num_local_experts": 0, **MAMBA},
}


def tiny(name="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZE, **MODELS[name])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def chats(folder, letter, count):
    return build(folder, [{"messages": turns(letter * (n + 1), "ok" * (n % 3 + 1))} for n in range(count)])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return chats(tmp_path_factory.mktemp("chats"), "a", 8)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_packed_chat_has_its_own_logits_or_the_model_raises(data, name):
    model, mix = tiny(name), tm.Mix(data, 64)
    batch = next(iter(tm.Loader(mix, 2, layout="hf", device="cpu")))
    try:
        logits = model(**batch).logits
    except ValueError as error:  # without its GPU kernel
        assert name != "llama" and "keep packed sequences apart" in str(error)
        return
    bounds = batch["cu_seq_lens_q"].tolist()
    assert len(bounds) > 5
    for start, stop in pairwise(bounds):
        alone = model(batch["input_ids"][:, start:stop], use_cache=False).logits
        torch.testing.assert_close(logits[:, start:stop], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_padded_chat_has_its_own_logits_and_loss(data, name):
    model = tiny(name)
    loader = tm.Loader(tm.Mix(data, 64), batch_size=8, layout="padded", device="cpu")
    [batch] = loader
    output, total = model(**batch), 0
    for row in range(8):
        [span] = loader.mix.trace(row)
        ids = torch.tensor([data[span.document].tolist()])
        labels = ids.where(torch.tensor(data.loss_mask(span.document)), -100)
        alone = model(ids, labels=labels)
        torch.testing.assert_close(output.logits[row, : ids.numel()], alone.logits[0], atol=1e-4, rtol=1e-4)
        total += alone.loss * (labels != -100).sum()
    torch.testing.assert_close(output.loss, total / (batch["labels"] != -100).sum())


def test_a_flattened_batch_is_that_of_the_flattening_collator(data):
    batch = next(iter(tm.Loader(tm.Mix(data, 64), 2, layout="hf", device="cpu")))
    pieces = batch["input_ids"][0].split(batch["cu_seq_lens_q"].diff().tolist())
    collator = transformers.DataCollatorWithFlattening(return_seq_idx=True, return_flash_attn_kwargs=True)
    theirs = collator([{"input_ids": ids} for ids in pieces])
    del theirs["labels"]
    torch.testing.assert_close({key: batch[key] for key in theirs}, dict(theirs), rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("layout", ["hf", "padded"])
@torch.no_grad()
def test_a_model_takes_a_batch_with_its_source(tmp_path, name, layout):
    (tmp_path / "a.txt").write_text(" ".join(texts(5)))
    mix = tm.Mix(tm.build(tmp_path / "a.txt", tmp_path / "text", tokenizer="bytes", workers=1), 8)
    plain, told = (
        next(iter(tm.Loader(mix, 2, layout=layout, with_source=wanted, device="cpu")))
        for wanted in (False, True)
    )
    assert told["source_ids"].tolist() == [0, 0] and "source_ids" not in plain
    model = tiny(name)
    assert model(**told).loss == model(**plain).loss


def stages_seen(tmp_path, dataset, collator, **settings):
    """Each chat's first letter, as the model meets it."""
    model, seen = tiny(), []

    def note(module, args, batch):
        seen.extend(chr(ids[1]) for ids in batch["input_ids"].tolist())

    model.register_forward_pre_hook(note, with_kwargs=True)
    settings = {"per_device_train_batch_size": 1, "max_steps": 12, "use_cpu": True} | settings
    arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", report_to="none", **settings)
    transformers.Trainer(model, arguments, train_dataset=dataset, data_collator=collator).train()
    return "".join(seen)


@pytest.fixture
def staged(data, tmp_path):
    return tm.Mix(data, 32, pack=False, samples=12).then(chats(tmp_path / "b", "b", 8), at_sample=6)


@pytest.mark.parametrize("layout", ["hf", "padded"])
def test_a_sequential_trainer_sees_the_stages_in_order(tmp_path, staged, layout, caplog):
    settings = {"train_sampling_strategy": "sequential", "max_steps": 24}
    assert stages_seen(tmp_path, staged.view(layout), tm.collate, **settings) == "aaaaaabbbbbb" * 2
    assert "out of order" not in caplog.text


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_shuffling_trainer_is_warned(tmp_path, staged, batch_size, caplog):
    stages_seen(tmp_path, staged.view("hf"), tm.collate, per_device_train_batch_size=batch_size)
    assert caplog.text.count('train_sampling_strategy="sequential"') == 1


def test_the_trainer_keeps_the_order_of_to_hf_unasked(tmp_path, staged):
    assert stages_seen(tmp_path, staged.to_hf(), None) == "aaaaaabbbbbb"
