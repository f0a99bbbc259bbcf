"""datatrove's three sets of rules on every document. It prints as JSON their CPU seconds and verdicts. CORPUS

The filters share one split into words, which datatrove caches. Start-up is left out.
"""

import json
import sys
import time

from datatrove.data import Document
from datatrove.pipeline.filters import FineWebQualityFilter, GopherQualityFilter, GopherRepetitionFilter

filters = [GopherQualityFilter(), GopherRepetitionFilter(), FineWebQualityFilter()]
with open(sys.argv[1], "rb") as lines:
    documents = [Document(json.loads(line)["text"], "") for line in lines]
filters[0].filter(Document("This loads spaCy.", ""))
started = time.process_time()
passes = [[each.filter(document) is True for each in filters] for document in documents]
seconds = time.process_time() - started
verdicts = [{"gopher": quality and repetition, "fineweb": fineweb} for quality, repetition, fineweb in passes]
print(json.dumps({"seconds": seconds, "verdicts": verdicts}))
