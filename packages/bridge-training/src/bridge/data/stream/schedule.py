"""Which reader gives the row at each position of a stream, and which worker encodes it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bridge.data.config import DataConfig
from bridge.data.order import Integers, Mixture
from bridge.data.rows import ReadOptions
from bridge.data.stream.encoding import EncodedRow, StreamEncoder
from bridge.data.stream.readers import Cursor, ReaderPlan, SliceReader
from bridge.data.stream.slices import Slices, StreamRow, WholePart

OPEN_SLICES = 16
"""Over all readers of a stream."""
_MIN_OPEN_SLICES = 4
"""For each source."""
_MIN_SLICES_PER_READER = 16
"""Readers take turns by the bytes of their slices. With many slices each, that comes close to their rows."""
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_ROUNDING = 1e-9


class StreamSource(NamedTuple):
    name: str
    parts: list[WholePart]
    weight: float | None = None


class Turn(NamedTuple):
    position: int
    reader: int
    passes: int
    """Those that the reader had completed."""


@dataclass
class Share[C]:
    """One worker's part of a round."""

    drawn: list[tuple[Turn, StreamRow | None]] = field(default_factory=list)
    """Empty once they are `encoded`."""
    encoded: list[tuple[Turn, EncodedRow[C]]] = field(default_factory=list)
    cursors: dict[int, Cursor] = field(default_factory=dict)
    """After the round, by reader."""
    notices: list[str] = field(default_factory=list)
    failure: Exception | None = None

    def encode(self, encoder: StreamEncoder[C]) -> None:
        drawn = self.drawn
        self.drawn = []
        self.encoded = [(turn, encoder.outcome(row)) for turn, row in drawn]


def _reader_plans(slices: Slices, share: float, config: DataConfig, key: str) -> list[ReaderPlan]:
    """For a source that gives `share` of all rows."""
    if not config.shuffle:
        return [ReaderPlan(slices, range(len(slices)), None, 1, 1)]
    count = max(min(math.ceil(config.readers * share), len(slices) // _MIN_SLICES_PER_READER), 1)
    if not slices.has_sizes:  # several readers could not be given fair turns
        count = 1
    buffer_rows = max(config.shuffle_buffer // count, 1)
    at_once = math.ceil(max(OPEN_SLICES * share, _MIN_OPEN_SLICES) / count)
    return [ReaderPlan(slices, range(n, len(slices), count), f"{key}/{n}", buffer_rows, at_once) for n in range(count)]


class Schedule:
    """Sources are mixed by weight, or else joined as one. The stream is made in rounds of `round_rows` positions."""

    def __init__(self, sources: list[StreamSource], config: DataConfig, key: str, round_rows: int) -> None:
        if sources[0].weight is None:
            sources = [StreamSource("", [part for source in sources for part in source.parts])]
        weights = [source.weight or 1.0 for source in sources]
        self.round_rows = round_rows
        self._encoding = config.encoding
        self.readers: list[ReaderPlan] = []
        shares: list[float] = []
        for number, source in enumerate(sources):
            slices = Slices(source.parts)
            share = weights[number] / sum(weights)
            plans = _reader_plans(slices, share, config, f"{key}/{number}")
            sizes = slices.share_sizes(len(plans))
            self.readers += plans
            shares += (share * sizes / math.fsum(sizes)).tolist()
        self._mixture = Mixture(shares)
        self._edges = np.cumsum([0, *shares])

    def _worker_ranges(self, workers: int) -> tuple[Integers, Integers]:
        """Each reader's first and last worker. Readers lie side by side by share, and workers cut that line evenly."""
        first = np.floor(self._edges[:-1] * workers + _ROUNDING).astype(np.int64).clip(0, workers - 1)
        last = np.floor(self._edges[1:] * workers - _ROUNDING).astype(np.int64).clip(first, workers - 1)
        return first, last

    def shares[C](
        self, position: int, cursors: list[Cursor], worker: int, workers: int, encoder: StreamEncoder[C]
    ) -> Iterator[Share[C]]:
        """One of `workers`' shares of each round from `position` on, with its rows drawn and not yet encoded."""
        first, last = self._worker_ranges(workers)
        notices: list[str] = []
        options = ReadOptions(self._encoding, encoder.named_columns, notices.append)
        followed = np.flatnonzero((first <= worker) & (worker <= last)).tolist()
        readers = {number: SliceReader(self.readers[number], cursors[number], options) for number in followed}
        while True:
            numbers, draws = self._mixture.locate(np.arange(position, position + self.round_rows))
            # Multiples of the golden ratio spread any run of a reader's draws evenly over its workers.
            points = self._edges[numbers] + np.diff(self._edges)[numbers] * (draws * _GOLDEN_RATIO % 1)
            encoding_workers = (points * workers).astype(np.int64).clip(first[numbers], last[numbers])
            share: Share[C] = Share()
            for number, encoding_worker in zip(numbers.tolist(), encoding_workers.tolist(), strict=True):
                reader = readers.get(number)
                if reader is not None:
                    row = reader.draw()
                    if encoding_worker == worker:
                        share.drawn.append((Turn(position, number, reader.passes), row))
                        share.cursors[number] = reader.cursor
                position += 1
            share.notices += notices
            notices.clear()
            yield share
