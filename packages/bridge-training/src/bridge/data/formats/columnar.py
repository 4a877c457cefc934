"""Parquet and Arrow, a batch at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bridge.data.rows import MAX_ROW_SIZE, MAX_ROW_SIZE_TEXT, BadRowError, ReadOptions, Row
from bridge.errors import DataError

BATCH_ROWS = 256


def _without_filler(value: Any) -> Any:
    """A value without its nulls. A struct column gives each row the keys of all rows, which would reach tool calls."""
    if isinstance(value, dict):
        return {key: _without_filler(member) for key, member in value.items() if member is not None}
    return [_without_filler(item) for item in value] if isinstance(value, list) else value


def table_rows(batches: Iterable[pa.RecordBatch | pa.Table], path: Path | str) -> Iterator[Row]:
    """Each row of some Arrow batches as a dict. `path` names them in errors."""
    number = 0
    for batch in batches:
        if len(set(batch.schema.names)) < batch.num_columns:
            raise DataError(f"{path}: two of its columns ({', '.join(batch.schema.names)}) share a name. Rename one.")
        for start in range(0, batch.num_rows, BATCH_ROWS):
            part = batch.slice(start, BATCH_ROWS)
            may_be_oversized = part.nbytes > MAX_ROW_SIZE
            for place, cells in enumerate(part.to_pylist()):
                value = {name: _without_filler(cell) for name, cell in cells.items()}
                number += 1
                oversized = may_be_oversized and part.slice(place, 1).nbytes > MAX_ROW_SIZE
                yield Row(number, BadRowError(f"larger than {MAX_ROW_SIZE_TEXT}") if oversized else value)


def read_parquet(path: Path, options: ReadOptions) -> Iterator[Row]:
    """The rows of a Parquet file."""
    with path.open("rb") as file:
        yield from table_rows(pq.ParquetFile(file).iter_batches(BATCH_ROWS), path)


def read_arrow(path: Path, options: ReadOptions) -> Iterator[Row]:
    """The rows of an Arrow file, in either the stream or the file format."""
    with path.open("rb") as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            yield from table_rows(pa.ipc.open_stream(file), path)
        else:
            reader = pa.ipc.open_file(file)
            yield from table_rows(map(reader.get_batch, range(reader.num_record_batches)), path)
