"""Rows that a program holds. They go to a file in the cache, and are then read, checked and resumed like any other."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import pyarrow.parquet

from bridge.errors import DataError
from bridge.settings import cache_folder

_ROWS_PER_GROUP = 1000


def _as_plain(value: Any) -> Any:
    """Converts a value that JSON has no type for."""
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Path):
        return str(value.absolute())
    raise TypeError(f"it holds a {type(value).__name__}. Give media by path, or in a datasets.Dataset")


def _write_json(rows: Iterable[Any], file: IO[bytes], name: str) -> None:
    for number, row in enumerate(rows, 1):
        try:
            file.write(f"{json.dumps(row, default=_as_plain)}\n".encode())
        except (TypeError, ValueError) as error:
            raise DataError(f"{name}, row {number}: {error}.") from None


def _write_parquet(dataset: Any, file: IO[bytes]) -> None:
    tables = dataset.with_format("arrow")
    with pyarrow.parquet.ParquetWriter(file, tables[:0].schema) as writer:
        for table in tables.iter(_ROWS_PER_GROUP):
            writer.write_table(table)


def _is_arrow_dataset(rows: Any) -> bool:
    """Whether it is a `datasets.Dataset` that gives the rows that it stores. One with a transform does not."""
    return hasattr(rows, "to_parquet") and hasattr(rows, "_fingerprint") and rows.format["type"] != "custom"


def stored_rows(rows: Iterable[Any], name: str) -> Path:
    """Writes rows to a file in the cache, and returns its path.

    The file is named after `name`, and its folder after its content, so equal rows find their index again.
    """
    if isinstance(rows, str | Path | Mapping) or not hasattr(rows, "__len__") or hasattr(rows, "iloc"):
        raise DataError(f"{name} should be a list of rows or a datasets.Dataset, and is a {type(rows).__name__}.")
    is_arrow = _is_arrow_dataset(rows)
    root = cache_folder() / "rows"
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            written = Path(scratch, name + (".parquet" if is_arrow else ".jsonl"))
            with written.open("wb") as file:
                if is_arrow:
                    _write_parquet(rows, file)
                else:
                    _write_json(rows, file, name)
            with written.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            path = root / digest[:32] / written.name
            path.parent.mkdir(exist_ok=True)
            if not path.exists():
                written.replace(path)
    except OSError as error:
        raise DataError(f"Cannot write {name} to {root}: {error}. BRIDGE_CACHE moves the cache.") from None
    return path
