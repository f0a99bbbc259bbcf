"""Label 2,000 short English sentences of a corpus with a sentiment model: CORPUS.jsonl OUT.jsonl."""

import json
import random
import re
import sys

from transformers import pipeline

corpus, output = sys.argv[1:]
sentence = re.compile(r"(?<=\. )[A-Z][a-z ,']{40,90}\.")
with open(corpus, "rb") as lines:
    texts = (
        " ".join(json.loads(line)["text"].split()) for number, line in enumerate(lines) if number % 4 == 0
    )
    found = sorted({each for text in texts for each in sentence.findall(text)})
chosen = sorted(random.Random(0).sample(found, 2000), key=len)
classify = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
records = [
    {"text": text, "label": top["label"]} for text, top in zip(chosen, classify(chosen, batch_size=32))
]
random.Random(0).shuffle(records)
with open(output, "w") as file:
    file.writelines(json.dumps(record) + "\n" for record in records)
