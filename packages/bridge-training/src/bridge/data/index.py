"""A source of chats, pairs or documents in the index, as tokens.

Every row is checked before the first step, any row can be fetched by number, and memory does not
grow with the data. The price is one pass before the first run, and 5 bytes of disk per token.
"""

import hashlib
import os
from collections.abc import Sequence as Listed
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bridge.checksums import checksum
from bridge.data import media_index
from bridge.data.attachments import KINDS
from bridge.data.details import Details
from bridge.data.encoder import Encoder
from bridge.data.fitting import FittedRow, fit_rows, media_of
from bridge.data.indexing.blocks import BlockWriter, Fields
from bridge.data.indexing.indexer import IndexFindings as IndexFindings
from bridge.data.indexing.table import RowTable
from bridge.data.progress import with_progress
from bridge.data.record_indexer import RecordIndexer, ScannedRow, in_runs
from bridge.data.rows import BadRowError
from bridge.data.sequence import Sequence
from bridge.data.sources import Part

# Part of the cache key: raise it with any change to what a row becomes.
INDEX_VERSION = 6

_SIZE_COLUMNS: Fields = [("length", "<i4"), ("first", "<i4"), ("labels", "<i4")]
_MEDIA_COLUMNS: Fields = [(kind, "<i4") for kind in KINDS]
_TOKEN = np.dtype("<i4")


@dataclass
class Sample:
    """What one row contributes to a step: one sequence, or the two of a preference pair."""

    sequences: list[Sequence]
    origin: str
    details: Details | None = None


class _Stored(NamedTuple):
    """A sample's record. It holds each sequence's tokens and mask, a line with any details, and then any media."""

    sequences: list[bytes]
    details: bytes
    media: bytes

    @classmethod
    def parse(cls, record: bytes, length: int, first: int) -> "_Stored":
        middle = first * (_TOKEN.itemsize + 1)
        end = length * (_TOKEN.itemsize + 1)
        sequences = [record[:middle], record[middle:end]] if length > first else [record[:end]]
        details, _, media = record[end:].partition(b"\n")
        return cls(sequences, details, media)


def _as_bytes(sequence: Sequence) -> bytes:
    return sequence.tokens.astype(_TOKEN, copy=False).tobytes() + sequence.trained.tobytes()


def _from_bytes(stored: bytes) -> Sequence:
    length = len(stored) // (_TOKEN.itemsize + 1)
    tokens = np.frombuffer(stored, _TOKEN, length)
    trained = np.frombuffer(stored, np.bool_, offset=tokens.nbytes)
    return Sequence(tokens.copy(), trained.copy())


class TokenIndexer(RecordIndexer):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder.config, encoder.media is not None, encoder.use.read)
        # Workers are the parallelism. A tokenizer that has used its own threads also warns at every fork.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self._encoder = encoder if self.config.decode_media else encoder.measuring_media()
        self.columns = _SIZE_COLUMNS + _MEDIA_COLUMNS if self.has_media else _SIZE_COLUMNS
        media = [self.config.reads_item_settings, self.config.decode_media] if self.has_media else []
        self.identity = ["tokens", INDEX_VERSION, encoder.identity, self.reading_identity, media]

    def add(self, part: Part, rows: Listed[ScannedRow], block: BlockWriter) -> None:
        readings = [self.read(part, row) for row in rows]
        records = [reading.record for reading in readings if not isinstance(reading, BadRowError)]
        if self.has_media:
            for record in records:
                block.watch(media_index.files_of(media_of(record)))
        outcomes = iter(fit_rows(self._encoder, records))
        for row, reading in zip(rows, readings, strict=True):
            if isinstance(reading, BadRowError):
                block.refuse(row.number, reading)
                continue
            fitted = next(outcomes)
            if isinstance(fitted, BadRowError):
                block.refuse(row.number, fitted)
                continue
            block.unused.add(**vars(reading.leftovers))
            self._store(row.number, fitted, block)

    def _store(self, number: int, fitted: FittedRow, block: BlockWriter) -> None:
        use = self._encoder.use
        remarks = [remark for sequence in fitted.samples[0] for remark in sequence.remarks]
        block.accept(dict.fromkeys(remarks), fitted.excess)
        block.findings.documents += fitted.is_document
        details = fitted.details.as_json() if use.keeps_details and fitted.details else b""
        for sequences in fitted.samples:
            labels = sum([int(np.count_nonzero(sequence.trained)) for sequence in sequences])
            columns: tuple[int, ...] = sum(map(len, sequences)), len(sequences[0]), labels
            media = media_index.NO_MEDIA
            if self.has_media:
                media = media_index.stored_media(fitted.media, sequences)
                columns += media.tokens
            tokens = b"".join(map(_as_bytes, sequences))
            digest = checksum(tokens, details if use.learns_from_details else b"", media.taught)
            block.add_sample(number, columns, b"".join([tokens, details, b"\n", media.record]), digest)


class Index:
    """Opens the index of `parts`, and builds what is missing of it.

    With `workers=1` this process alone reads the parts, which suits rows that may differ each time they are read.
    """

    def __init__(
        self, parts: list[Part], encoder: Encoder, bad_row_budget: int | None, workers: int | None = None
    ) -> None:
        self._places = [part.place for part in parts]
        self._use = encoder.use
        self.table = RowTable(in_runs(parts), TokenIndexer(encoder), bad_row_budget, workers)
        self.findings = self.table.findings
        self.entries = self.table.entries
        self.folder = self.table.folder
        self.was_cached = self.table.was_cached

    @property
    def files(self) -> list[Path]:
        paths = (Path(place.rpartition(",")[0]) for place in self._places)
        return [path for path in paths if path.is_file()]

    def __len__(self) -> int:
        return len(self.entries)

    def _stored(self, row: int) -> _Stored:
        entry = self.entries[row]
        return _Stored.parse(self.table.record(row), int(entry["length"]), int(entry["first"]))

    def __getitem__(self, row: int) -> Sample:
        stored = self._stored(row)
        sequences = list(map(_from_bytes, stored.sequences))
        if stored.media:
            for sequence, spans in zip(sequences, media_index.media_spans(stored.media), strict=True):
                sequence.media = spans
        details = Details.from_json(stored.details) if stored.details else None
        return Sample(sequences, self.table.origin(row), details)

    def column(self, name: str) -> NDArray[Any]:
        """Each sample's `length`, `labels` or the length of its `first` sequence, or its tokens of a kind of media."""
        is_absent = name in KINDS and name not in (self.entries.dtype.names or ())
        return np.zeros(len(self), np.int32) if is_absent else self.entries[name]

    def earlier_fingerprint(self) -> str:
        """The fingerprint that releases before 0.2 gave these rows. It takes a pass over them and all their media."""
        digest = hashlib.sha256()
        for row in with_progress(range(len(self)), "Comparing the rows with the checkpoint's", len(self)):
            stored = self._stored(row)
            digest.update(media_index.earlier_fingerprint(stored.media) if stored.media else b"")
            digest.update(stored.details if self._use.learns_from_details else b"")
            digest.update(b"".join(stored.sequences))
        return digest.hexdigest()
