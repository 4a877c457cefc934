"""A mixture as a `datasets.Dataset`, mapped from an Arrow file in Bridge's cache."""

import hashlib
import uuid
from collections.abc import Callable, Iterator
from itertools import batched
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets.iterable_dataset import ExamplesIterable

from bridge.builders.data.encoding import as_token_row
from bridge.builders.data.mixing import MixedStream
from bridge.builders.errors import DatasetError
from bridge.builders.processing import IGNORE_INDEX
from bridge.data.encoder import Sequence
from bridge.settings import cache_folder

# Part of the cache key: raise it with any change to what a row becomes.
_TABLE_VERSION = 1
_ROWS_PER_BATCH = 256


def _block(samples: list[Sequence], length: int, pad_token: int, is_masked: bool) -> dict[str, Any]:
    """transformers keeps samples apart where the positions start again, given no attention mask and no cache."""
    room = length - sum(map(len, samples))
    samples = [*samples, Sequence(np.full(room, pad_token, np.int32), np.zeros(room, bool))]
    tokens = np.concatenate([s.tokens for s in samples])
    trained = np.concatenate([s.trained for s in samples])
    row = {
        "input_ids": tokens,
        "labels": np.where(trained, tokens, IGNORE_INDEX),
        "position_ids": np.concatenate([np.arange(len(sample)) for sample in samples]),
    }
    return row | ({"assistant_masks": trained} if is_masked else {})


def _rows(stream: MixedStream, pad_token: int, is_masked: bool) -> Iterator[dict[str, Any]]:
    for place in range(len(stream)):
        taken = stream.take(place, 1)
        samples = [taken[number].sequences[0] for number in range(len(taken))]
        if stream.block_length:
            yield _block(samples, stream.block_length, pad_token, is_masked)
        else:
            yield from (as_token_row(sample, is_masked) for sample in samples)


def _batch(rows: tuple[dict[str, Any], ...]) -> pa.RecordBatch:
    offsets = np.cumsum([0, *(len(row["input_ids"]) for row in rows)], dtype=np.int32)
    flat = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    narrow = {name: values.astype(np.int8 if "mask" in name else np.int32) for name, values in flat.items()}
    return pa.record_batch({name: pa.ListArray.from_arrays(offsets, values) for name, values in narrow.items()})


def token_table(stream: MixedStream, pad_token: int, is_masked: bool) -> datasets.Dataset:
    described = _TABLE_VERSION, stream.fingerprint, stream.block_length, pad_token, is_masked
    path = cache_folder() / "tables" / f"{hashlib.sha256(repr(described).encode()).hexdigest()[:32]}.arrow"
    if not path.exists():
        scratch = path.with_suffix(f".{uuid.uuid4().hex}")
        batches = map(_batch, batched(_rows(stream, pad_token, is_masked), _ROWS_PER_BATCH))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            first = next(batches)
            with pa.ipc.new_stream(str(scratch), first.schema) as writer:
                writer.write_batch(first)
                for batch in batches:
                    writer.write_batch(batch)
            scratch.replace(path)
        except OSError as error:
            raise DatasetError(f"Cannot write {path}: {error}. BRIDGE_CACHE moves the cache.") from None
        finally:
            scratch.unlink(missing_ok=True)
    return datasets.Dataset.from_file(str(path))


def token_iterable(
    windows: Callable[[], Iterator[MixedStream]], pad_token: int, is_masked: bool
) -> datasets.IterableDataset:
    """The rows of `token_table`, made as they are asked for. `windows` gives the split a stretch at a time."""

    def numbered_rows() -> Iterator[tuple[int, dict[str, Any]]]:
        rows = (row for window in windows() for row in _rows(window, pad_token, is_masked))
        batches = map(_batch, batched(rows, _ROWS_PER_BATCH))
        return enumerate(row for batch in batches for row in batch.to_pylist())

    # `from_generator` would pickle the tokenizer, only to name a cache that is never written.
    return datasets.IterableDataset(ExamplesIterable(numbered_rows, {}))


def plain_table(rows: list[Any]) -> Any:
    """Rows as they were read. They stay a list where Arrow cannot hold them, as with columns of mixed type."""
    try:
        return datasets.Dataset.from_dict({name: [row.get(name) for row in rows] for name in _names(rows)})
    except (pa.ArrowException, TypeError, AttributeError):
        return rows


def _names(rows: list[Any]) -> list[str]:
    return list({name: None for row in rows for name in row})
