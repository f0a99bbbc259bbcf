from sample_data import write_jsonl
from sample_pages import pages

import tokenmill as tm

NOTICE = (
    "The town library opens at nine on weekdays and at ten on Saturdays. Members may borrow up to twelve books "
    "for three weeks, and can renew them by telephone or at the desk."
)
QUESTIONS = [
    "A baker sells 48 rolls in the morning and half as many in the afternoon. How many rolls does she sell?",
    "A train covers 120 miles in two hours and then 90 miles in one hour. What is its average speed?",
    "What is 7 times 8?",
]


def prepare(folder):
    texts = [record["text"] for record in pages(1000)]
    texts[3] = NOTICE
    texts[7] = f"{NOTICE} Share this page."
    texts[20] = NOTICE.upper()
    texts[41] = f"Homework for Friday. {QUESTIONS[0]} Show your work."
    texts[100:130] = texts[50:60] * 3
    tm.build(write_jsonl(folder / "web.jsonl", texts), folder / "data/web", tokenizer="gpt2", workers=1)
    write_jsonl(folder / "test.jsonl", [{"question": question} for question in QUESTIONS])
