import pytest
from read_back import published
from sample_data import texts, write_jsonl

import tokenmill as tm
from tokenmill.builder.arrange import groups, select
from tokenmill.pipeline.stretches import SizeLimit


@pytest.mark.parametrize("format", ["megatron", "npy"])
def test_a_shuffle_gives_the_same_bytes_whether_or_not_runs_hold_the_ids(tmp_path, monkeypatch, format):
    monkeypatch.setattr(select, "HELD_TOKENS", SizeLimit(1, 20_000, 20_000))
    corpus = write_jsonl(tmp_path / "a.jsonl", texts(300, words=300) * 2)
    source = tm.build(corpus, tmp_path / "source", tokenizer="bytes", format=format, piece_size="64KiB")
    sources = [select.KeyedShard(shard, None) for shard in source._split.shards]
    results = []
    for limit, in_place in ((1 << 30, True), (0, False)):
        monkeypatch.setattr(groups, "_MOST_BYTES_IN_PLACE", limit)
        assert groups.can_read_in_place(sources, source._split.contents) == in_place
        tm.convert(source.path, tmp_path / str(limit), shuffle=True, dedup=True, val=0.2, shard_tokens=50_000)
        results.append(published(tmp_path / str(limit)))
    assert results[0] == results[1]
