"""Write a small corpus of made-up stories to corpus/, and a benchmark to quiz.jsonl, in the current folder.

The corpus has the faults of a crawl: spam with a low score, empty records, reposts, and leaked questions.
"""

import json
import random
from pathlib import Path

PEOPLE = ["miller", "baker", "sailor", "teacher", "doctor", "farmer", "painter", "weaver"]
TRAITS = ["old", "young", "quiet", "clever", "tired", "cheerful"]
VERBS = ["found", "carried", "mended", "sold", "painted", "lost", "borrowed", "hid"]
COLOURS = ["red", "blue", "green", "white", "yellow"]
THINGS = ["basket", "lantern", "ladder", "kettle", "coat", "clock", "drum", "chair"]
PLACES = {
    "sea": ["on the beach", "in the harbour", "by the lighthouse"],
    "town": ["at the market", "under the bridge", "behind the school"],
    "farm": ["in the barn", "by the well", "near the orchard"],
}
SPAM = "Click here to win a prize!"
QUESTIONS = [
    "A mill grinds 12 sacks of wheat an hour. How many sacks does it grind in 7 hours?",
    "A boat sails 9 miles before noon and 14 miles after it. How far has it sailed by night?",
    "Three sisters share 48 apples equally, and each eats two. How many apples does each have left?",
]


def story(rng: random.Random, topic: str) -> list[str]:
    slots = [TRAITS, PEOPLE, VERBS, COLOURS, THINGS, PLACES[topic]]
    return ["The {} {} {} a {} {} {}.".format(*map(rng.choice, slots)) for _ in range(rng.randint(3, 8))]


def corpus() -> list[dict]:
    rng = random.Random(0)
    records = []
    for _ in range(1900):
        topic, score = rng.choice(list(PLACES)), rng.choice([1, 2, 3, 3, 4, 4, 5])
        sentences = story(rng, topic) + [SPAM] * max(3 - score, 0)
        records.append({"text": " ".join(sentences), "score": score, "topic": topic})
    records[10]["text"] += " " + QUESTIONS[0]
    records[500]["text"] += " " + QUESTIONS[1].lower()
    reposts = [record | {"text": record["text"] + " Shared again."} for record in records[1000:1097]]
    return records + reposts + [{"text": "", "score": 1, "topic": "town"}] * 3


def write(path: Path, records: list[dict]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    print(f"Wrote {len(records):,} records to {path}")


if __name__ == "__main__":
    write(Path("corpus/stories.jsonl"), corpus())
    write(Path("quiz.jsonl"), [{"question": question} for question in QUESTIONS])
