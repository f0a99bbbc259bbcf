"""datatrove's MinHash signatures, the first of its four stages. It prints that stage's CPU seconds. CORPUS OUT"""

import sys
import time
from pathlib import Path

import xxhash
from datatrove.pipeline.dedup import MinhashDedupSignature
from datatrove.pipeline.readers import JsonlReader

corpus, out = map(Path, sys.argv[1:])
step = MinhashDedupSignature(str(out))
# Its own function passes a str, which xxhash now refuses.
step._hash_func = lambda text: xxhash.xxh64_intdigest(text.encode())
step.get_shingles("This loads spaCy before the clock starts.")
started = time.process_time()
step.run(JsonlReader(str(corpus.parent), glob_pattern=corpus.name).run())
print(time.process_time() - started)
