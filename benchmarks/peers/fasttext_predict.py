"""The CPU seconds that fastText takes to predict, with its model loaded and its lines read: MODEL CORPUS.jsonl."""

import json
import sys
import time

import fasttext

model = fasttext.load_model(sys.argv[1])
with open(sys.argv[2], "rb") as records:
    lines = [json.loads(record)["text"].replace("\n", " ") for record in records]
started = time.process_time()
model.predict(lines)
print(time.process_time() - started)
