"""Small inputs to build from."""

import json
import random

EOS = 256  # of the `bytes` tokenizer


def texts(count, seed=0, words=40):
    """Distinct documents of uneven length."""
    rng = random.Random(seed)
    return [
        " ".join([f"doc{seed}.{n}", *(f"w{rng.randrange(5000)}" for _ in range(rng.randrange(words)))])
        for n in range(count)
    ]


def write_jsonl(path, records):
    """A string stands for {"text": string}."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = ({"text": record} if isinstance(record, str) else record for record in records)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
