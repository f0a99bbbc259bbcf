"""datatrove's validation shards have a folder of their own in a bucket too."""

from read_back import documents
from sample_data import texts, write_jsonl

import tokenmill as tm


def test_they_are_published_read_and_removed(s3, tmp_path):
    source, out = write_jsonl(tmp_path / "in.jsonl", texts(40)), f"{s3.url}/out"
    options = {"tokenizer": "bytes", "format": "datatrove", "workers": 1}
    train = tm.build(source, out, val=0.3, **options)
    assert sorted(key for key in s3.keys("out") if key.endswith(".ds")) == [
        "train_00000.ds",
        "val/val_00000.ds",
    ]
    assert sorted(documents(train) + documents(tm.open(out, split="val"))) == sorted(texts(40))
    assert tm.verify(out)["ok"]
    tm.build(source, out, update=True, **options)
    assert s3.keys("out/val") == [] and tm.verify(out)["ok"]
