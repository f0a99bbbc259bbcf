"""Searching a dataset in S3."""

from sample_data import write_jsonl

import tokenmill as tm


def test_a_search_finds_what_it_does_on_a_local_disk(s3, tmp_path):
    corpus = write_jsonl(tmp_path / "in.jsonl", [{"text": f"{n} is a needle"} for n in range(60)])
    local = tm.build(corpus, tmp_path / "local", tokenizer="bytes", shard_tokens=200, workers=1)
    remote = s3.upload(tmp_path / "local", "data")
    expected = tm.search(tm.Mix(local.path, 16), "7 is a")
    assert [match.record for match in expected] == [8, 18, 28, 38, 48, 58]
    assert tm.search(tm.Mix(remote, 16), "7 is a") == expected
