import numpy as np
import pytest
from byte_chats import build, shown, turns
from sample_data import EOS, texts, write_jsonl

import tokenmill as tm
from tokenmill.errors import TokenmillError
from tokenmill.serve.pack import pack

NO = -100


def records(*chats):
    return [{"messages": turns(*said)} for said in chats]


def rows_of(lengths, capacity):
    members, offsets = pack(np.array(lengths), capacity)
    return [row.tolist() for row in np.split(members, offsets[1:-1])]


def plainly_packed(lengths, capacity):
    left, rows = sorted(range(len(lengths)), key=lambda n: -lengths[n]), []
    while left:
        room, row = capacity, []
        for n in list(left):
            if lengths[n] <= room:
                room -= lengths[n]
                row.append(n)
                left.remove(n)
        rows.append(row)
    return rows


@pytest.mark.parametrize("capacity", [1, 2, 7, 16, 100])
def test_packing_equals_its_plain_twin(capacity):
    for seed in range(20):
        lengths = np.random.default_rng(seed).integers(1, capacity + 1, 1 + seed * 10).tolist()
        assert rows_of(lengths, capacity) == plainly_packed(lengths, capacity)


def test_the_order_of_packing_is_pinned():
    assert rows_of([3, 4, 8, 1, 5, 3, 2, 4, 7], 8) == [[2], [8, 3], [4, 0], [1, 7], [5, 6]]


def test_rows_are_full_and_hold_each_chat_once():
    lengths = np.random.default_rng(0).lognormal(5.7, 0.8, 300_000).clip(20, 2048).astype(int)
    members, offsets = pack(lengths, 2048)
    filled = np.add.reduceat(lengths[members], offsets[:-1])
    assert np.array_equal(np.sort(members), np.arange(len(lengths)))
    assert filled.max() <= 2048 and filled.mean() >= 0.99 * 2048


def test_nothing_crosses_a_boundary(tmp_path):
    source = (
        "{{ messages[0].content }}{% generation %}{{ messages[1].content }}{{ eos_token }}{% endgeneration %}"
    )
    mix = tm.Mix(build(tmp_path, records("qa", ("r", "bc")), source=source), 8)
    [batch], [hf] = (list(tm.Loader(mix, batch_size=1, layout=layout)) for layout in (None, "hf"))
    assert batch["input_ids"].tolist() == [[*b"rbc", EOS, *b"qa", EOS, mix.pad_id]]
    assert batch["targets"].tolist() == [[*b"bc", EOS, NO, *b"a", EOS, NO, NO]]
    assert hf["labels"].tolist() == [[NO, *b"bc", EOS, NO, *b"a", EOS, NO]]
    assert batch["position_ids"].tolist() == hf["position_ids"].tolist() == [[0, 1, 2, 3, 0, 1, 2, 0]]
    assert batch["cu_seqlens"].tolist() == hf["cu_seq_lens_q"].tolist() == [0, 4, 7, 8]


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize("packed", [True, False])
def test_packing_conserves_targets(tmp_path, packed, train_on):
    said = (("q" * (n % 7 + 1), chr(97 + n % 26) * n) for n in range(1, 40))
    data = build(tmp_path, records(*said), train_on=train_on, shard_tokens=300)
    expected = [
        (at, int(data[n][at]), int(data[n][at + 1]))
        for n in range(len(data))
        for at in np.flatnonzero(data.loss_mask(n)[1:]).tolist()
    ]
    mix = tm.Mix(data, max(len(data[n]) for n in range(len(data))), pack=packed)
    served = [
        triple
        for sample in mix
        for triple in zip(*(sample[key].tolist() for key in ("position_ids", "input_ids", "targets")))
        if triple[2] != NO
    ]
    assert sorted(served) == sorted(expected)
    assert (len(mix) < len(data)) == packed


def test_overlong_chats_follow_the_policy(tmp_path, caplog):
    data = build(tmp_path, records("qa", ("q", "a" * 80), ("q" * 80, "a")))
    with pytest.raises(TokenmillError, match=r"2 of the 3 chats.*in\.jsonl:2.*overlong="):
        tm.Mix(data, 64)
    assert len(tm.Mix(data, 64, overlong="drop")) == 1 and "2 dropped, 0 truncated" in caplog.text
    cut = tm.Mix(data, 64, overlong="truncate").view("hf")
    assert "1 dropped, 1 truncated" in caplog.text
    rows = {shown(row["input_ids"], row["labels"] != NO).rstrip(".") for row in cut}
    assert rows == {"Uq.A[a.]", f"Uq.A[{'a' * 60}]"}
    with pytest.raises(TokenmillError, match="anything to learn"):
        tm.Mix(data, 4, overlong="truncate")


@pytest.mark.parametrize("packed", [True, False])
def test_text_and_chats_in_one_mix(tmp_path, packed):
    chats = build(tmp_path, records(*((f"q{n}", "a" * n) for n in range(1, 70))))
    path = write_jsonl(tmp_path / "text.jsonl", texts(50))
    text = tm.build(path, tmp_path / "text", tokenizer="bytes", workers=1)
    mix = tm.Mix({text.path: 1, chats.path: 1}, 64, overlong="truncate", pack=packed)
    mix.save(tmp_path / "mix.toml")
    loaded = tm.Mix.load(tmp_path / "mix.toml")
    assert len(loaded) == len(mix) and {sample["source"] for sample in mix} == {0, 1}
    for position, sample in enumerate(mix):
        spans = mix.trace(position)
        ids = np.concatenate([(text, chats)[s.source][s.document][s.start : s.stop] for s in spans])[:64]
        assert np.array_equal(sample["input_ids"][: len(ids)], ids)
        assert position in mix.find(spans[0].file, spans[0].record)
        assert all(np.array_equal(value, loaded[position][key]) for key, value in sample.items())
