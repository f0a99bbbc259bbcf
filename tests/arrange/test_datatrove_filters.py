"""datatrove's filters keep the same texts here, and give the same reasons, as in datatrove's own pipeline."""

import random
from collections import Counter

import pytest
from datatrove.data import Document
from datatrove.pipeline import filters
from read_back import documents
from sample_data import write_jsonl

import tokenmill as tm
from tokenmill.builder.filter_loading import identity
from tokenmill.errors import UsageError

STOP_WORDS = ["the", "be", "to", "of", "and", "that", "have", "with"]
WORDS = [*STOP_WORDS, "river", "stone", "garden", "window", "morning", "people", "travel", "market", "winter"]


def pages():
    draw = random.Random(0)

    def lines(count, words=12, end="."):
        return [" ".join(draw.choices(WORDS, k=words)).capitalize() + end for _ in range(count)]

    shapes = [
        lines(8),
        lines(1),
        lines(8, end=""),
        lines(8, end="..."),
        lines(30, words=3),
        lines(2) * 5,
        [*lines(8), "Home | About", "Please enable javascript to see this.", "It was so.[1]"],
        [*lines(8), "Lorem ipsum dolor sit amet."],
        [*lines(8), "The code has a { in it."],
        [f"- {line}" for line in lines(8)],
        lines(9),
    ]
    return ["\n".join(shape) for shape in shapes]


def their_verdicts(*steps):
    stream = (Document(text, str(number)) for number, text in enumerate(pages()))
    for step in steps:
        stream = step.run(stream)
    kept = [document.text for document in stream]
    reasons = Counter()
    for step in steps:
        for name, stat in step.stats.stats.items():
            if name.startswith("dropped_"):
                reasons[type(step).__name__, name.removeprefix("dropped_")] = stat.total
    return kept, reasons


def build(folder, filter, **options):
    write_jsonl(folder / "in.jsonl", [{"page": {"body": text}} for text in pages()])
    options |= {"tokenizer": "bytes", "workers": 1, "text_key": "page.body"}
    return tm.build(folder / "in.jsonl", folder / "out", filter=filter, **options)


@pytest.mark.parametrize(
    "name", ["GopherQualityFilter", "GopherRepetitionFilter", "C4QualityFilter", "FineWebQualityFilter"]
)
def test_each_filter_gives_its_own_verdicts(tmp_path, name):
    kept, reasons = their_verdicts(getattr(filters, name)())
    assert kept and reasons
    data = build(tmp_path, f"datatrove.pipeline.filters:{name}")
    assert documents(data) == kept
    assert data.records.dropped == {f"filter:{why}": count for (_, why), count in reasons.items()}
    rewritten = len(set(kept) - set(pages()))
    assert bool(rewritten) == (name == "C4QualityFilter")
    assert data.records.repaired.get("filter:rewritten", 0) == rewritten


def test_a_later_filter_sees_the_text_that_c4_left(tmp_path):
    def steps():
        return [filters.C4QualityFilter(min_num_sentences=1), filters.GopherQualityFilter(max_doc_words=100)]

    kept, reasons = their_verdicts(*steps())
    data = build(tmp_path, steps())
    assert documents(data) == kept
    assert data.records.dropped == {f"filter:{by}:{why}": n for (by, why), n in reasons.items()}


def test_a_filter_is_the_same_after_it_has_run():
    step = filters.FineWebQualityFilter()
    before = identity(step)
    their_verdicts(step)
    step.stop_chars = step.stop_chars[::-1]  # They come from a set, so each process has its own order.
    assert identity(step) == before != identity(filters.FineWebQualityFilter(short_line_length=10))


def test_a_filter_of_texts_is_refused_for_chats(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": "a", "completion": "b"}])
    template = tmp_path / "chat.jinja"
    template.write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    options = {"tokenizer": "bytes", "kind": "chat", "template": template}
    with pytest.raises(UsageError, match="judges one text"):
        tm.build(tmp_path / "in.jsonl", tmp_path / "out", filter=filters.C4QualityFilter(), **options)
