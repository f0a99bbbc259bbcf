"""datatrove's NGramsDecontFilter, which prints the CPU seconds of its filtering alone. CORPUS QUESTIONS OUT

Its indexer needs lighteval, so the questions' n-grams are hashed here as the filter hashes a document's.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import xxhash
from datatrove.pipeline.decont import NGramsDecontFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.utils.text import ngrams, simplify_text

corpus, questions, out = map(Path, sys.argv[1:])
step = NGramsDecontFilter(str(out))
step.hash_func = lambda text: xxhash.xxh64_intdigest(
    text.encode()
)  # Its own passes a str, which xxhash now refuses.
hashes = set()
for line in questions.read_text().splitlines():
    words = step.tokenizer.word_tokenize(simplify_text(json.loads(line)["question"], step.config.norm_config))
    hashes |= {step.hash_func(" ".join(gram)) for gram in ngrams(words, step.config.n_grams)}
out.mkdir(exist_ok=True)
np.array(sorted(hashes), step.config.hash_config.np_descr).tofile(out / "questions.index.hashes")
step.load_index_hashes()
started = time.process_time()
for _ in step.run(JsonlReader(str(corpus.parent), glob_pattern=corpus.name).run()):
    pass
print(time.process_time() - started)
