"""One pass over a dataset's tokens, on several threads."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tokenmill.core.arrays import Array
from tokenmill.core.display import Progress
from tokenmill.curate.search.exact import ExactScanner
from tokenmill.curate.search.loose import LooseScanner
from tokenmill.curate.search.passages import read_passages
from tokenmill.dataset.split import DatasetSplit, decode
from tokenmill.pipeline.executors.local import usable_cores
from tokenmill.shards.reader import ShardRun

# Tokens count from the document's start. The passage that holds the match is tokens `low` to `high`.
HIT = np.dtype([(name, np.int64) for name in ("document", "start", "stop", "phrase", "low", "high")])
_STEP_TOKENS = 1 << 21
_MARGIN = 1 << 16  # So many tokens of spacing or punctuation may lie within a match.
_SAMPLE_TOKENS = 1 << 18
_MOST_THREADS = 8  # More would only wait for the interpreter's lock.


class Scan:
    """Looks for some phrases in any dataset that has the given one's tokenizer."""

    def __init__(self, dataset: DatasetSplit, phrases: Sequence[str], loose: bool) -> None:
        self.tokenizer = dataset.tokenizer
        self._margin = _MARGIN + max(len(phrase.encode()) for phrase in phrases)
        self._scanner: ExactScanner | LooseScanner
        if loose:
            self._scanner = LooseScanner(self.tokenizer, phrases)
        else:
            shard = dataset.stored[0]
            self._scanner = ExactScanner(
                self.tokenizer, phrases, shard.ids(0, min(shard.tokens, _SAMPLE_TOKENS))
            )

    def hits(self, dataset: DatasetSplit, shards: ShardRun, progress: Progress) -> Iterator[Array]:
        """Arrays of HIT, in the order of the documents. Only a few steps are in memory at a time."""
        threads, width = min(usable_cores(), _MOST_THREADS), np.dtype(dataset.contents.dtype).itemsize

        def step(number: int, start: int) -> Array:
            stop = min(start + _STEP_TOKENS, shards[number].tokens)
            hits = self._hits_from(dataset, shards, number, start, stop)
            progress.advance((stop - start) * width, stop - start)
            return hits

        with ThreadPoolExecutor(threads) as pool:
            running: deque[Future[Array]] = deque()
            for number, shard in enumerate(shards):
                for start in range(0, shard.tokens, _STEP_TOKENS):
                    running.append(pool.submit(step, number, start))
                    if len(running) > threads:
                        yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def _hits_from(
        self, dataset: DatasetSplit, shards: ShardRun, number: int, start: int, stop: int
    ) -> Array:
        """The matches that begin in a range of one shard's tokens."""
        passages = read_passages(
            shards[number], dataset.contents, start, stop, self._margin, self._scanner.continues
        )
        decode(self.tokenizer, np.array([passages.ids.min(), passages.ids.max()]))  # This refuses a stray id.
        parts = [np.empty(0, HIT)]
        for numbers, batch in passages.batches(self._scanner.candidates(passages)):
            phrases, firsts, lasts = self._scanner.find(batch).T
            within = batch.offsets.searchsorted(firsts, "right") - 1
            own, hits = numbers[within], np.empty(len(phrases), HIT)
            base = passages.document_starts[own]
            hits["phrase"], hits["document"] = (
                phrases,
                passages.documents[own] + shards.first_documents[number],
            )
            hits["low"], hits["high"] = passages.starts[own] - base, passages.stops[own] - base
            hits["start"] = hits["low"] + firsts - batch.offsets[within]
            hits["stop"] = hits["start"] + lasts + 1 - firsts
            in_shard = passages.first_token + base + hits["start"]
            hits = hits[(start <= in_shard) & (in_shard < stop)]
            parts.append(hits[np.lexsort((hits["phrase"], hits["start"], hits["document"]))])
        return np.concatenate(parts)
