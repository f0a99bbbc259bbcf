"""The files that the guide to building takes for granted. Other pages borrow its corpus."""

from itertools import product

from sample_data import write_jsonl

WHO = ["The baker", "A young doctor", "Our neighbour", "The old sailor", "My sister"]
DID = ["walked to", "wrote about", "painted", "told us about", "returned to"]
WHERE = ["the harbour", "the market", "a quiet village", "the northern coast", "the old library"]
WHEN = ["in spring", "after the storm", "last winter", "on the first day of the fair"]


def records():
    """Five hundred short sentences, and then the first twenty again."""
    texts = [" ".join(words) + "." for words in product(WHO, DID, WHERE, WHEN)]
    return [{"text": text, "score": 1 + number % 5} for number, text in enumerate(texts + texts[:20])]


def write_corpus(folder):
    (folder / "corpus").mkdir()
    write_jsonl(folder / "corpus/news.jsonl", records()[:300])
    write_jsonl(folder / "corpus/web.jsonl", records()[300:])


def prepare(folder):
    write_corpus(folder)
    (folder / "crawl").mkdir()
    write_jsonl(folder / "crawl/january.jsonl", records()[:300])
    write_jsonl(folder / "february.jsonl", records()[300:])
    (folder / "messy.jsonl").write_text('{"text": "A good line."}\n{"text": "Cut sho\n{"text": ""}\n')
    (folder / "code").mkdir()
    (folder / "code/area.py").write_text("def area(width, height):\n    return width * height\n")
