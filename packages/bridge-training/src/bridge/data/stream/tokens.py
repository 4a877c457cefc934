"""Streams of chats, pairs and documents, with or without media."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bridge.data.attachments import KINDS
from bridge.data.dataset import Dataset
from bridge.data.encoder import Encoder
from bridge.data.fitting import fit_row
from bridge.data.formats.shards import row_of_members
from bridge.data.index import Sample
from bridge.data.records import has_instruction
from bridge.data.rows import BadRowError, plain_name
from bridge.data.sequence import Sequence
from bridge.data.sources import File
from bridge.data.stream.encoding import EncodedRow, StreamedSample, StreamEncoder
from bridge.data.stream.sampling import CHECKED_ROWS, SAMPLED_ROWS, SampledSplits, StreamedData
from bridge.data.stream.slices import ExcludedError, StreamRow
from bridge.errors import ConfigError, some_of

type SampleCheck = Callable[[Sample], None]
"""Raises `BadRowError` for a sample that the run cannot use."""


def _columns(sequences: list[Sequence]) -> dict[str, int]:
    columns = {
        "length": sum(map(len, sequences)),
        "first": len(sequences[0]),
        "labels": sum(int(np.count_nonzero(sequence.trained)) for sequence in sequences),
    }
    spans = [span for sequence in sequences for span in sequence.media]
    return columns | {kind: sum(stop - start for item, start, stop in spans if item.kind == kind) for kind in KINDS}


class TokenEncoder(StreamEncoder[Sample]):
    """`positions` is the longest sequence that the model can take at all, if it has such a limit."""

    def __init__(self, encoder: Encoder, positions: int | None = None, check: SampleCheck | None = None) -> None:
        config = encoder.config
        if config.media_root and encoder.media is None:
            raise ConfigError("data.media_root has no effect, since this recipe trains on text alone.")
        self._encoder = encoder
        self._positions = positions
        self._check = check
        self._media_root = config.media_folder(Path()) if config.media_root else None
        self._alpaca_parts: set[str] = set()
        self.named_columns = frozenset(map(plain_name, config.columns.named().values()))

    def values(self, row: StreamRow) -> list[Any]:
        """What the row is read as: one value, unless a subclass knows better."""
        value = row.read()
        if isinstance(row.part, File) and row.part.is_shard:
            return [row_of_members(value, row.part.rules, self._encoder.media is not None)]
        return [value]

    def survey(self, rows: list[StreamRow]) -> None:
        for row in rows:
            try:
                if any(map(has_instruction, self.values(row))):
                    self._alpaca_parts.add(row.part.place)
            except (BadRowError, ExcludedError):
                continue

    def _add(self, encoded: EncodedRow[Sample], value: Any, row: StreamRow) -> None:
        encoder = self._encoder
        folder = (self._media_root or row.part.folder) if encoder.media else None
        record, unused = encoder.use.read(value, encoder.config.columns, folder, row.part.place in self._alpaca_parts)
        fitted = fit_row(encoder, record)
        for sequences in fitted.samples:
            longest = max(map(len, sequences))
            if longest > (self._positions or longest):
                limit = self._positions
                raise BadRowError(f"has {longest:,} tokens for {limit:,} positions. Set data.max_length={limit}")
            details = fitted.details if encoder.use.keeps_details else None
            sample = Sample(sequences, row.origin, details)
            if self._check is not None:
                self._check(sample)
            encoded.samples.append(StreamedSample(sample, _columns(sequences)))
        encoded.is_document = fitted.is_document
        encoded.excess += fitted.excess
        encoded.remarks += dict.fromkeys(remark for sequence in fitted.samples[0] for remark in sequence.remarks)
        encoded.remarks += unused.notes
        if unused.columns:
            encoded.remarks.append(f"columns not used: {some_of(unused.columns, shown=10)}")
        if unused.keys:
            encoded.remarks.append(f"keys inside messages not used: {some_of(unused.keys, shown=10)}")
        if fitted.excess and encoder.config.overlong == "truncate":
            encoded.remarks.append(f"what is over data.max_length={encoder.config.max_length} is cut")

    def encode(self, row: StreamRow) -> EncodedRow[Sample]:
        encoded: EncodedRow[Sample] = EncodedRow()
        for value in self.values(row):
            self._add(encoded, value, row)
        return encoded

    def digest(self, content: Sample) -> bytes:
        return b"".join(own.tokens.astype("<i4").tobytes() + own.trained.tobytes() for own in content.sequences)


class StreamedDataset(SampledSplits[Sample, Sample], Dataset):
    """Without `enforce_budget` it is for `bridge check`, and samples more rows."""

    def __init__(
        self,
        encoder: Encoder,
        seed: int,
        enforce_budget: bool = True,
        positions: int | None = None,
        check: SampleCheck | None = None,
    ) -> None:
        sampled_rows = SAMPLED_ROWS if enforce_budget else CHECKED_ROWS
        self.streamed = StreamedData(encoder.config, TokenEncoder(encoder, positions, check), sampled_rows)
        super().__init__(encoder, seed, enforce_budget)

    def load(self, content: Sample) -> Sample:
        return content
