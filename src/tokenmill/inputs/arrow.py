"""Arrow IPC, both the file flavour (Feather) and the stream flavour that `datasets` saves."""

import logging
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from tokenmill.errors import TokenmillError
from tokenmill.inputs import columnar
from tokenmill.inputs.base import FileRange, RawBlock

log = logging.getLogger(__name__)


def _open(file: IO[bytes], name: str, columns: list[int] | None = None) -> tuple[list[str], Iterator[Any]]:
    file.seek(0)
    magic = file.read(6)
    file.seek(0)
    if magic.startswith(b"FEA1"):
        raise TokenmillError(f"{name} is in version 1 of Feather. Save it again as version 2, or as Parquet.")
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=columns)
    if magic == b"ARROW1":
        reader = pa.ipc.open_file(file, options=options)
        return reader.schema.names, map(reader.get_batch, range(reader.num_record_batches))
    reader = pa.ipc.open_stream(file, options=options)
    return reader.schema.names, _to_the_end(reader, file, name)


def _to_the_end(reader: Any, file: IO[bytes], name: str) -> Iterator[Any]:
    """A stream's batches. Arrow stops silently at a cut or at an early end mark, so both are checked."""
    reached = file.tell()
    for batch in reader:
        reached = file.tell()
        yield batch
    if file.tell() == reached:  # The format allows that, so it is no error.
        log.warning("%s has no end mark. If it was cut short, rows are missing: fetch it again.", name)
    elif file.read(64).strip(b"\0"):
        raise TokenmillError(
            f"{name} goes on after its end mark. Give Arrow files apart, not joined with cat."
        )


def _validate(batch: Any) -> None:
    """Arrow trusts a file's offsets, and damaged ones would crash the process."""
    for values in batch.columns:
        try:
            values.validate(full=True)
        except pa.ArrowInvalid as error:
            if "UTF8" not in str(error):  # Bad text is found later, and costs only its own row.
                raise


def read(source: FileRange) -> Iterator[RawBlock]:
    with columnar.opened(source) as state:
        length, reached = state.file.seek(0, 2), 0
        names = _open(state.file, source.name)[0]
        columnar.check_names(names, source)
        columns = columnar.needed(names, source.reading)
        places = [at for at, name in enumerate(names) if name in columns]
        for batch in _open(state.file, source.name, places)[1]:
            batch = batch if columns else batch.select([])
            _validate(batch)
            position = max(state.file.tell() * source.size // length, reached)
            for block in columnar.blocks(batch, names, source.reading):
                block.progress, reached = position - reached, position
                yield block
            state.row += batch.num_rows
