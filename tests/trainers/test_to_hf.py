"""Datasets and mixes as objects of the `datasets` library."""

import datasets
import numpy as np
import pyarrow as pa
import pytest
from byte_chats import build, chats, shown, turns
from sample_data import texts, write_jsonl
from torch.utils.data import DataLoader

import tokenmill as tm

CHATS = [{"messages": turns("q" * n, "a" * n, "r", "b")} for n in range(1, 21)]


def as_chats(rows):
    return [shown(row["input_ids"], np.array(row["labels"]) != -100) for row in rows]


@pytest.fixture
def text(tmp_path):
    corpus = write_jsonl(tmp_path / "text.jsonl", texts(40, words=4))
    return tm.build(corpus, tmp_path / "text", tokenizer="bytes", shard_tokens=300, val=0.2, workers=1)


def test_chats_are_mapped_from_a_file_that_is_written_once(tmp_path):
    data = build(tmp_path, CHATS, shard_tokens=200)
    before = pa.total_allocated_bytes()
    rows = data.to_hf(tmp_path / "cache")
    assert pa.total_allocated_bytes() <= before
    assert (
        isinstance(rows, datasets.Dataset) and len(data._split.shards) > 1 and as_chats(rows) == chats(data)
    )
    [file] = (tmp_path / "cache").glob("*/*")
    written = file.stat().st_ino
    assert as_chats(data.to_hf(tmp_path / "cache")) == chats(data) and file.stat().st_ino == written


def test_another_mask_or_split_is_not_taken_from_the_cache(tmp_path, text):
    for train_on in ("last", "all"):
        data = build(tmp_path / train_on, CHATS, train_on=train_on)
        assert as_chats(data.to_hf(tmp_path)) == chats(data)
    for data in (text, tm.open(text.path, "val")):
        assert data.to_hf(tmp_path).to_list() == [{"input_ids": ids.tolist()} for ids in data]


def test_a_pairs_prompt_ends_before_answers_that_begin_alike(tmp_path):
    data = build(tmp_path, [{"prompt": "q", "chosen": "no", "rejected": "nah"}], kind="preference")
    parts = {"prompt_ids": [*b"Uq", 256, *b"A"], "chosen_ids": [*b"no", 256], "rejected_ids": [*b"nah", 256]}
    assert list(data.to_hf(tmp_path)) == list(tm.Mix(data, 32).to_hf()) == [parts]


@pytest.mark.parametrize("pack", [True, False])
def test_a_mix_gives_its_chats_in_the_order_of_trace(tmp_path, pack):
    data = build(tmp_path, CHATS)
    mix = tm.Mix(data, 64, pack=pack)
    expected = [chats(data)[span.document] for position in range(len(mix)) for span in mix.trace(position)]
    assert isinstance(mix.to_hf(), datasets.IterableDataset) and as_chats(mix.to_hf()) == expected
    assert sorted(expected) == sorted(chats(data))


@pytest.mark.parametrize("boundaries", [False, True])
def test_a_mix_of_text_gives_windows_or_their_documents(text, boundaries):
    mix = tm.Mix(text, 32, tokens="100B", boundaries=boundaries)
    rows = [row["input_ids"] for row in mix.to_hf().take(9)]
    stream = np.concatenate([mix[position]["input_ids"] for position in range(9)]).tolist()
    joined = np.concatenate(rows).tolist()
    assert joined == stream[: len(joined)] and (len(joined) == 9 * 32) != boundaries
    assert any(256 in row[:-1] for row in rows) != boundaries


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_repeat_nothing(text):
    rows = tm.Mix(text, 32).to_hf()
    assert list(DataLoader(rows, batch_size=None, num_workers=2)) == list(rows)
