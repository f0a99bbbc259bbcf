"""The "padded" layout, each row's source, and the warning about shuffled stages."""

import numpy as np
import pytest
import torch
from byte_chats import build, chats, shown, turns
from sample_data import texts, write_jsonl
from torch.utils.data import DataLoader, DistributedSampler

import tokenmill as tm


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("padded")
    pairs = [{"prompt": "q" * n, "chosen": "y" * n, "rejected": "nnn"} for n in range(1, 7)]
    corpus = write_jsonl(root / "text.jsonl", texts(20, words=4))
    return {
        "chat": build(root / "chat", [{"messages": turns("q" * n, "a" * n)} for n in range(1, 11)]),
        "pairs": build(root / "pairs", pairs, kind="preference"),
        "text": tm.build(corpus, root / "text", tokenizer="bytes", workers=1),
    }


def rows(batch, side=""):
    ids, labels, real = (batch[side + key] for key in ("input_ids", "labels", "attention_mask"))
    assert (labels[real == 0] == -100).all()
    return [shown(ids[n][real[n] == 1], labels[n] != -100) for n in range(len(ids))]


def test_a_row_is_one_chat_though_the_mix_packs(data, caplog):
    mix = tm.Mix(data["chat"], 64)
    batches = list(tm.Loader(mix, batch_size=5, layout="padded"))
    assert sorted(row for batch in batches for row in rows(batch)) == sorted(chats(data["chat"]))
    for batch in batches:
        assert batch.keys() == {"input_ids", "labels", "attention_mask"}
        assert len(batch["input_ids"]) == 5 and batch["attention_mask"][:, -1].any()
    assert len(mix) == 3 and not caplog.text


@pytest.mark.parametrize("pack", [True, False])
def test_a_budget_that_changes_its_meaning_is_reported(data, pack, caplog):
    tm.Mix(data["chat"], 64, tokens=256, pack=pack).view("padded")
    assert ("pack=False" in caplog.text) == pack


def test_both_sides_of_pairs_have_one_width(data):
    batch = next(iter(tm.Loader(tm.Mix(data["pairs"], 64, shuffle=False), 2, layout="padded")))
    assert rows(batch, "chosen_") == ["Uq.A[y.]", "Uqq.A[yy.]"]
    assert rows(batch, "rejected_") == ["Uq.A[nnn.]", "Uqq.A[nnn.]"]
    assert {value.shape for value in batch.values()} == {(2, 9)}


def test_text_is_whole_windows_and_refuses_boundaries(data):
    mix = tm.Mix(data["text"], 16)
    padded, plain = (next(iter(tm.Loader(mix, 3, layout=layout))) for layout in ("padded", "hf"))
    np.testing.assert_equal(padded, plain | {"attention_mask": np.ones((3, 16))})
    with pytest.raises(tm.UsageError, match="leave out boundaries=True"):
        tm.Loader(tm.Mix(data["text"], 16, boundaries=True), 3, layout="padded")


def test_rows_that_fill_the_last_step_train_nothing(data):
    *_, last = tm.Loader(tm.Mix(data["chat"], 64), 4, layout="padded", drop_last=False, with_source=True)
    assert last["source_ids"].tolist() == [0, 0, -1, -1] and rows(last)[2:] == [".", "."]


def test_a_state_does_not_pass_between_packed_and_padded_rows(data):
    mix = tm.Mix(data["chat"], 64)
    with pytest.raises(tm.TokenmillError, match="another mix"):
        tm.Loader(mix, 1, layout="padded").load_state_dict(tm.Loader(mix, 1).state_dict())


@pytest.mark.parametrize("layout", ["hf", "padded", "megatron"])
@pytest.mark.parametrize("kinds", [["chat", "text"], ["text"], ["pairs"]], ids=str)
def test_a_view_gives_the_loaders_batches_and_sources(data, layout, kinds):
    mix = tm.Mix({data[kind]: 1 for kind in kinds}, 32, samples=8)
    loader = tm.Loader(mix, 4, layout=layout, with_source=True, device="cpu")
    batches, view = list(loader), mix.view(layout, with_source=True)
    singly = [tm.collate([view[start + n] for n in range(4)]) for start in (0, 4)]
    batched = list(DataLoader(view, 4, collate_fn=tm.collate))
    torch.testing.assert_close([batched, singly], [batches, batches], rtol=0, atol=0)
    sources = torch.cat([batch["source_ids"] for batch in batches]).tolist()
    assert sources == [sample["source"] for sample in loader.mix] and len(set(sources)) == len(kinds)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_only_shuffled_stages_are_warned_of(data, shuffle, staged, rank, caplog):
    mix = tm.Mix(data["text"], 8, samples=40)
    view = (mix.then(data["text"], at_sample=20) if staged else mix).view("hf")
    sampler = DistributedSampler(view, num_replicas=3, rank=rank, shuffle=shuffle)
    for _ in range(2):
        list(DataLoader(view, 2, sampler=sampler, collate_fn=tm.collate))
    assert caplog.text.count("out of order") == (shuffle and staged)
