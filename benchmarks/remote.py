"""Reading from a stand-in Hub: how well downloading overlaps tokenizing, and how long planning takes."""

import sys

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Bench, Command, table
from tests.stand_in_hub import Hub

_FILES = 4
_DOWNLOAD = """
import shutil, sys, urllib.request
for url in sys.argv[1:]:
    shutil.copyfileobj(urllib.request.urlopen(url), open("/dev/null", "wb"))
"""


def _at(hub: Hub, command: Command) -> Command:
    return ["env", *(f"{name}={value}" for name, value in hub.env.items()), *command]


def overlap(bench: Bench) -> None:
    text = pq.read_table(bench.corpora / "code.parquet", columns=["text"])
    ids = pa.array(f"<urn:uuid:{number:036}>" for number in range(len(text)))
    rows, share = text.append_column("id", ids), -(-len(text) // _FILES)
    (folder := bench.scratch / "fineweb").mkdir()
    group = max(len(text) * 5_000_000 // text.nbytes, 1)  # as many bytes as FineWeb's 1,000 rows
    for number in range(_FILES):
        pq.write_table(rows.slice(number * share, share), folder / f"{number}.parquet", row_group_size=group)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    size, results = sum(map(len, files.values())), []
    local = bench.build(folder, tokenizer=bench.gpt2.parent)
    alone = bench.race({"local": local}, 1)["local"]
    with Hub() as hub:
        hub.add("stand/in", files)
        urls = [f"{hub.url}/datasets/stand/in/resolve/main/{name}" for name in files]
        commands = {
            "download": _at(hub, [sys.executable, "-c", _DOWNLOAD, *urls]),
            "tokenize": local,
            "build": _at(hub, bench.build("hf://datasets/stand/in", tokenizer=bench.gpt2.parent)),
        }
        for slowness in (0.5, 1, 1.5):  # equal speeds are the hardest case
            hub.rate = size / (alone * slowness)
            times = bench.race(commands)
            ratio = times["build"] / max(times["download"], times["tokenize"])
            results.append([f"{hub.rate / 1e6:.0f}", *(f"{t:.2f}" for t in times.values()), f"{ratio:.2f}"])
    table(
        f"Downloading while tokenizing {size / 1e6:.0f} MB of Parquet",
        ["Link, MB/s", "Download alone, s", "Tokenize alone, s", "Build, s", "To the slower (target 1.3)"],
        results,
    )


def planning(bench: Bench) -> None:
    files = {f"data/{n // 1000:03}/{n:06}.jsonl": b'{"text": "document %d"}\n' % n for n in range(100_000)}
    folder = bench.scratch / "many"
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    with Hub() as hub:
        hub.add("stand/in", files)
        times = bench.race(
            {
                "Local": bench.build(folder, "--dry-run", tokenizer="bytes"),
                "Stand-in Hub": _at(
                    hub, bench.build("hf://datasets/stand/in", "--dry-run", tokenizer="bytes")
                ),
            }
        )
        listing, reading = (hub.count(*routes) // bench.rounds for routes in (("info", "tree"), ("resolve",)))
    table(
        "Planning 100,000 files, with --dry-run",
        ["Source", "Seconds (target 10)", "Listing requests", "Downloads for the sample"],
        [[name, f"{times[name]:.1f}", *counts] for name, counts in zip(times, [(0, 0), (listing, reading)])],
    )
