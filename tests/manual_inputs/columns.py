import pyarrow as pa
import pyarrow.parquet as pq
from sample_data import write_jsonl
from sample_pages import pages


def prepare(folder):
    records = pages(2000)
    write_jsonl(folder / "raw/pages.jsonl", records)
    scores = [{"id": record["id"], "toxicity": n * 37 % 100 / 100} for n, record in enumerate(records[:1990])]
    pq.write_table(pa.Table.from_pylist(scores), folder / "scores.parquet")
