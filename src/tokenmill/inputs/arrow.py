"""Arrow IPC, both the file flavour (Feather) and the stream flavour that `datasets` saves."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from tokenmill.inputs import columnar
from tokenmill.inputs.base import Block, Source


def _open(file: IO[bytes], columns: list[int] | None = None) -> tuple[list[str], Iterator[Any]]:
    file.seek(0)
    indexed = file.read(6) == b"ARROW1"
    file.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=columns)
    if indexed:
        reader = pa.ipc.open_file(file, options=options)
        return reader.schema.names, map(reader.get_batch, range(reader.num_record_batches))
    reader = pa.ipc.open_stream(file, options=options)
    return reader.schema.names, iter(reader)


def _validate(batch: Any) -> None:
    """Arrow trusts a file's offsets, and damaged ones would crash the process."""
    for values in batch.columns:
        try:
            values.validate(full=True)
        except pa.ArrowInvalid as error:
            if "UTF8" not in str(error):  # that costs only its own row, later
                raise


def read(source: Source) -> Iterator[Block]:
    with columnar.opened(source) as state:
        length, reached = state.file.seek(0, 2), 0
        names = _open(state.file)[0]
        columns = columnar.needed(names, source.reading)
        for batch in _open(state.file, [at for at, name in enumerate(names) if name in columns])[1]:
            batch = batch if columns else batch.select([])
            _validate(batch)
            position = max(state.file.tell() * source.size // length, reached)
            for block in columnar.blocks(batch, names, source.reading):
                block.progress, reached = position - reached, position
                yield block
            state.row += batch.num_rows
