"""In a bucket too, only what our records list is deleted."""

import pytest
from read_back import documents

import tokenmill as tm


def test_a_folder_in_s3_may_hold_its_inputs_and_other_files(s3):
    def build(**options):
        return tm.build(f"{s3.url}/b", f"{s3.url}/b", tokenizer="bytes", workers=1, **options)

    s3.put("b/a.jsonl", b'{"text": "a"}')
    s3.put("b/web_train_00001.bin", b"theirs")
    s3.put("b/README.md", b"theirs")
    build(format="parquet")
    for rerun in ({"update": True, "format": "parquet"}, {"overwrite": True}):
        dataset = build(**rerun)
        assert documents(dataset) == ["a"]
        assert dataset.summary()["left_out"] == {"note": 1, "other_format": 1}
    assert {"a.jsonl", "web_train_00001.bin", "README.md"} < set(s3.keys("b"))
    assert "train_00000.parquet" not in s3.keys("b")
    s3.put("b/train_00001.bin", b"theirs")
    with pytest.raises(tm.TokenmillError, match=r"train_00001\.bin is from another"):
        build(overwrite=True)
    assert "train_00001.bin" in s3.keys("b")
