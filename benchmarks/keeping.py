"""What keeping three columns adds to a build."""

import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Bench, compared, table


def _with_fields(corpus: Path, folder: Path) -> list[Path]:
    """The corpus with a number, a short label and a URL in each record, as Parquet and as JSON Lines."""
    rng, paths = random.Random(0), [folder / "fields.parquet", folder / "fields.jsonl"]
    with open(corpus, "rb") as lines:
        rows = [
            {
                "text": json.loads(line)["text"],
                "score": 5 * rng.random(),
                "language": rng.choice(["en", "de", "fr"]),
                "url": f"https://host{rng.randrange(1000)}.example/page/{number}",
            }
            for number, line in enumerate(lines)
        ]
    pq.write_table(pa.Table.from_pylist(rows), paths[0], row_group_size=1000)
    with open(paths[1], "w") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return paths


def cost(bench: Bench) -> None:
    def row(path: Path) -> tuple[str, ...]:
        keep = bench.build(path, "--keep", "score,language,url")
        return path.suffix[1:], *compared(*bench.laps({"plain": bench.build(path), "keep": keep}).values())

    for name in ("prose.jsonl", "code.jsonl"):
        paths = _with_fields(bench.corpora / name, bench.scratch)
        table(
            f"Keeping three columns of {name}",
            ("Input", "Plain, s", "With --keep, s", "Ratio"),
            map(row, paths),
        )
