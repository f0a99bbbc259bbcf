from sample_data import write_jsonl
from sample_reviews import reviews

import tokenmill as tm


def prepare(folder):
    texts = reviews(1000)
    texts[::10] = [f"Home | Shop | Page {number}" for number in range(100)]
    texts[3] += "\nWrite to ann.lee@mailbox.org, and quote order A-20931."
    tm.build(write_jsonl(folder / "web.jsonl", texts), folder / "data/web", tokenizer="gpt2", workers=1)
