"""A dataset stays usable while its replacement is being built."""

from sample_data import texts, write_jsonl

import tokenmill as tm


def test_asking_for_the_dataset_keeps_an_unfinished_update(tmp_path):
    old, new, out = tmp_path / "old.jsonl", tmp_path / "new.jsonl", tmp_path / "out"
    write_jsonl(old, [{"text": text} for text in texts(5)])
    write_jsonl(new, [{"text": text} for text in texts(7, seed=1)])
    tm.build(old, out, tokenizer="bytes")
    tm.build([old, new], out, tokenizer="bytes", update=True, task="0/1")
    assert len(tm.build(old, out, tokenizer="bytes")) == 5
    updated = tm.build([old, new], out, tokenizer="bytes", update=True)
    assert updated._split.report["pieces"] == {"total": 1, "reused": 1}
    assert len(tm.open(out)) == 12
