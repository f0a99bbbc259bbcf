"""The short cuts that keep a report quick on columns with very many values change no figure."""

import random
from collections import Counter

from report_pages import build, printed


def test_the_commonest_text_and_the_bands_are_right_over_several_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.columns.reader.AT_A_TIME", 100)
    monkeypatch.setattr("tokenmill.columns.breakdown._CANDIDATES", 30)
    # The last chunk has "z" only once, so there it sorts after every id.
    ids = [f"id{n:03}" for n in range(300)]
    ids[:10], ids[100:112], ids[200], ids[201:212] = ["z"] * 10, ["y"] * 12, "z", ["zz"] * 11
    # The first chunk has few numbers, so the later ones decide that there are bands.
    scores = [n % 2 if n < 100 else random.Random(n).random() for n in range(300)]
    records = [{"text": "a", "id": each, "score": float(score)} for each, score in zip(ids, scores)]
    path = build(tmp_path, records, keep=["id", "score"]).path
    by = printed("inspect", path, "--by", "id", "--by", "score")["by"]
    commonest = sorted(Counter(ids).items(), key=lambda each: (-each[1], each[0]))[:30]
    assert [(row["value"], row["documents"]) for row in by["id"][:-1]] == commonest
    for band in by["score"]:
        assert band["documents"] == sum((band["from"] or 0) <= each < (band["below"] or 2) for each in scores)
