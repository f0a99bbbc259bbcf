"""Reading from a stand-in Hub: how downloading overlaps tokenizing, the time to plan, and the requests made."""

import sys

import pyarrow as pa
import pyarrow.parquet as pq

import tokenmill
from benchmarks.harness import Bench, Command, ratios, spread, table
from tests.stand_in_hub import Hub

_FILES = 4
_DOWNLOAD = """
import shutil, sys, urllib.request
for url in sys.argv[1:]:
    shutil.copyfileobj(urllib.request.urlopen(url), open("/dev/null", "wb"))
"""


# The Hub's own file system, which datatrove reads through.
_STREAM = """
import sys, huggingface_hub, pyarrow.parquet as pq
with huggingface_hub.HfFileSystem().open(sys.argv[1]) as file:
    for _ in pq.ParquetFile(file).iter_batches(1000, columns=["text"]):
        pass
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


def resolves(bench: Bench) -> None:
    """Count the requests that the Hub's rate limit applies to, for one file that one task reads."""
    text, path = pq.read_table(bench.corpora / "prose.parquet", columns=["text"]), bench.scratch / "a.parquet"
    pq.write_table(text, path, row_group_size=max(len(text) * 5_000_000 // text.nbytes, 1))
    url, rows = "hf://datasets/stand/in/a.parquet", []
    ours = bench.build(url, "--workers", 4, "--piece-size", "8MiB", tokenizer="bytes")
    with Hub() as hub:
        hub.add("stand/in", {path.name: path.read_bytes()})
        cases = {
            "HfFileSystem": ([sys.executable, "-c", _STREAM, url], None),
            "tokenmill, 4 workers": (ours, None),
            "The same, when the address expires": (ours, hub.expire),
            "The same, with a passing 403": (ours, 403),
        }
        counts: dict[str, list[float]] = {name: [] for name in cases}
        fingerprints = set()
        for name, (command, fault) in cases.items():
            for _ in range(bench.rounds):
                hub.requests.clear()
                if fault:
                    hub.fail("cdn", fault, after=5)
                bench.race({name: _at(hub, command)}, 1)
                counts[name].append(hub.count("resolve"))
                if command is ours:
                    fingerprints.add(tokenmill.open(bench.out).fingerprint)
            share = ratios(counts[name], counts["HfFileSystem"])
            rows.append([name, hub.count("cdn"), spread(counts[name], 0), share])
    if len(fingerprints) != 1:
        sys.exit("A fault changed the dataset.")
    table(
        f"Requests for one Parquet file of {path.stat().st_size / 1e6:.0f} MB",
        ["Reader", "To the CDN", "`resolve` (target 3)", "To HfFileSystem's"],
        rows,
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
