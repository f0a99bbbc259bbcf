"""Peak memory as the number of dropped records grows tenfold."""

from collections.abc import Iterator

from benchmarks.harness import TOKENMILL, Bench, table

_COUNTS = (300_000, 3_000_000)
_GOOD = '{"text":"a","n":1}\n'
_CASES = {
    "empty": ('{"text":""}\n', []),
    "bad": ('{"body":"a"}\n', ["--max-bad", "100%"]),
    "where": ('{"text":"a","n":0}\n', ["--where", "n > 0"]),
}


def memory(bench: Bench) -> None:
    corpus = bench.scratch / "dropped.jsonl"

    def peaks(line: str, options: list[str], count: int) -> list[tuple[float, float]]:
        corpus.write_text((line * 99 + _GOOD) * (count // 99))
        build = bench.build(corpus, "--workers", 2, *options, tokenizer="bytes")
        later = [*TOKENMILL, "status", bench.out], build
        return [bench.memory(build), *(bench.memory(command, clear=False) for command in later)]

    def rows() -> Iterator[tuple[str, ...]]:
        for name, (line, options) in _CASES.items():
            few, many = (peaks(line, options, count) for count in _COUNTS)
            for command, small, large in zip(("build", "status", "build again"), few, many):
                cells = (f"{a:.0f}, {b:.0f} ({b / a:.2f} times)" for a, b in zip(small, large))
                yield name, command, *cells

    header = ("Dropped as", "Command", "Largest process, MB", "All processes, MB")
    table("Peak memory with 300,000 and 3M dropped records", header, rows())
