"""A mix over views of a dataset in S3."""

import numpy as np
from sample_data import texts, write_jsonl

import tokenmill as tm


def test_views_serve_as_they_do_from_a_local_disk(s3, tmp_path):
    records = [{"text": text, "score": n % 3} for n, text in enumerate(texts(60))]
    corpus = write_jsonl(tmp_path / "in.jsonl", records)
    local = tm.build(
        corpus, tmp_path / "local", tokenizer="bytes", keep="score", shard_tokens=2000, workers=1
    )
    remote, expected = (
        tm.Mix(tm.Source(path, where="score > 0", by="score"), 32, epochs=1, boundaries=True)
        for path in (s3.upload(tmp_path / "local", "data"), local)
    )
    assert len(remote.sources) == 2
    np.testing.assert_equal(list(remote), list(expected))
