"""The scan's blocks, against reading a dataset one document at a time."""

import random

import byte_chats
import numpy as np
import pytest
from test_decontaminate import QUESTION, build, check, questions, sentence

import tokenmill as tm
from tokenmill.curate import corpus
from tokenmill.curate.corpus import Corpus
from tokenmill.pipeline.stretches import SizeLimit


def texts(count):
    return [sentence(random.Random(n).choice([1, 5, 300]), n) for n in range(count)]


@pytest.mark.parametrize("condition", [None, "tokens < 100", "record > 70", "tokens < 0"])
def test_blocks_hold_each_chosen_document_once(tmp_path, monkeypatch, condition):
    monkeypatch.setattr(corpus, "SCAN_DOCUMENTS", SizeLimit(1, 17, 17))
    dataset = build(tmp_path, texts(90), shard_tokens=20_000)
    whole = Corpus([dataset._split], [condition])
    blocks = [block for stretch in whole.stretches for block in whole.blocks(stretch, tokens=1000)]
    records = (dataset.where(condition) if condition else dataset).table("record")["record"].to_pylist()
    assert [number + 1 for block in blocks for number in block.numbers] == records
    for block in blocks:
        assert len(block) == 1 or block.tokens < 2000
        assert block.texts == [dataset.text(number) for number in block.numbers]
        assert np.array_equal(block.ids, np.concatenate([dataset[number] for number in block.numbers]))
        assert np.array_equal(block.origins["record"], block.numbers + 1) and block.roles is None


def test_scattered_chats_come_with_their_masks_and_roles(tmp_path):
    chats = byte_chats.build(tmp_path, [{"prompt": "q" * n, "completion": "a" * 900} for n in range(1, 12)])
    [block] = Corpus([chats._split]).fetch(np.array([0, 1, 7, 10]))
    assert np.array_equal(block.documents.mask, np.concatenate([chats.loss_mask(n) for n in block.numbers]))
    assert len(block.roles) == block.tokens


def test_a_damaged_shard_is_refused_whichever_part_of_it_is_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "SCAN_DOCUMENTS", SizeLimit(1, 10, 10))
    dataset = build(tmp_path, [sentence(9, n) for n in range(40)])
    dataset.where("record > 35")
    [shard] = (tmp_path / "data").glob("train_*.bin")
    data = bytearray(shard.read_bytes())
    data[-10] ^= 1
    shard.write_bytes(data)
    with pytest.raises(tm.TokenmillError, match="checksum"):
        check(dataset.path, questions(tmp_path / "b.jsonl", QUESTION), where="record > 35")
