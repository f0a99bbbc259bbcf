"""Cells that are too long for the csv module, whose limit belongs to the host."""

import csv
import io
import random

from tokenmill import inputs
from tokenmill.inputs.base import Reading
from tokenmill.inputs.csv import _quoted_cells


def test_long_cells_are_read_and_the_limit_is_left_alone():
    limit = csv.field_size_limit()
    cells = ['say "hi",\r\n' * limit, "a \0 b, c", "short"]
    data = "text,n\n" + "".join('"' + cell.replace('"', '""') + '",1\n' for cell in cells)
    file, size, reading = io.BytesIO(data.encode()), len(data), Reading()
    blocks = inputs.read_blocks(file, "a.csv", size, inputs.identify("a.csv"), 0, size, reading)
    assert [row["text"] for block in blocks for row in block.decode(reading).rows] == cells
    assert csv.field_size_limit() == limit


def by_csv(row, separator, spaced):
    return next(csv.reader([row], delimiter=separator, strict=True, skipinitialspace=spaced))


def outcome(split, row, spaced):
    try:
        return split(row, ",", spaced)
    except csv.Error:
        return None


def test_a_long_row_is_split_as_the_csv_module_splits_a_short_one():
    rng = random.Random(0)
    for _ in range(20_000):
        row = "".join(rng.choices('a,"" \n', k=rng.randrange(10))) + rng.choice(['"', '"\r\n', '",\n', "a\n"])
        spaced = rng.random() < 0.5
        assert outcome(_quoted_cells, row, spaced) == outcome(by_csv, row, spaced), row
