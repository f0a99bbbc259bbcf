from sample_data import write_jsonl
from sample_pages import pages

import tokenmill as tm

QUESTION = (
    "A baker sells 48 rolls in the morning and half as many in the afternoon. How many rolls does she sell?"
)


def prepare(folder):
    records = pages(1000)
    records[100:220] = records[50:60] * 12
    records[41]["text"] = f"Homework for Friday. {QUESTION} Show your work."
    records[700]["text"] += f" Here is a puzzle for the weekend. {QUESTION}"
    for record in records[-60:]:
        record["text"] = ""
    path, out = write_jsonl(folder / "web.jsonl", records), folder / "data/web"
    tm.build(path, out, tokenizer="gpt2", keep=["language", "score"], workers=1)
    tm.dedup(out, workers=1)
    tm.decontaminate(out, benchmark=write_jsonl(folder / "test.jsonl", [QUESTION]), key="text", workers=1)
