"""One reader per container format, chosen by file name."""

import csv
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from bridge.data.formats.columnar import read_arrow, read_parquet
from bridge.data.formats.delimited import read_delimited
from bridge.data.formats.json_rows import read_json
from bridge.data.formats.shards import read_tar
from bridge.data.formats.text import COMPRESSIONS, read_documents
from bridge.data.rows import ReadOptions, Row
from bridge.errors import DataError

type Reader = Callable[[Path, ReadOptions], Iterator[Row]]

TEXT_READERS: dict[str, Reader] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_documents,
}
BINARY_READERS: dict[str, Reader] = {
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".feather": read_arrow,
    ".tar": read_tar,
}
KNOWN_FORMATS = f"{', '.join(TEXT_READERS)} (also as .gz or .zst), {', '.join(BINARY_READERS)}"


def reader_for(path: Path) -> Reader | None:
    """The reader for a file's suffix, if Bridge has one."""
    suffix = path.suffix.lower()
    if suffix in COMPRESSIONS:
        return TEXT_READERS.get(Path(path.stem).suffix.lower())
    return TEXT_READERS.get(suffix) or BINARY_READERS.get(suffix)


def has_lines(path: Path) -> bool:
    """Whether the file's rows are named by their line in messages."""
    return path.suffix.lower() not in BINARY_READERS


def read_file(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Yields the file's rows. Damage that hides where later rows begin raises `DataError`."""
    reader = reader_for(path)
    if reader is None:
        raise DataError(f"{path}: the name does not tell its format. Bridge reads {KNOWN_FORMATS}.")
    try:
        yield from reader(path, options)
    except (OSError, EOFError, UnicodeError, zlib.error, csv.Error, tarfile.TarError, pa.ArrowException) as error:
        raise DataError(f"{path} cannot be read: {error}") from None
