"""A training split with `stream: true`, as one of Bridge's streams."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from bridge.builders.configs import DatasetSplitParams
from bridge.builders.data.encoding import OumiEncoder
from bridge.builders.data.mixing import SAMPLES_PACKED_TOGETHER, MixedDataset, MixedStream
from bridge.builders.data.opening import Derived, Opened
from bridge.builders.errors import DatasetError
from bridge.builders.registry import REGISTRY
from bridge.data.dataset import Selection, Stream
from bridge.data.index import Sample
from bridge.data.rows import BadRowError, ReadOptions, Row
from bridge.data.sources import Part
from bridge.data.stream.encoding import StreamedSample
from bridge.data.stream.feed import Feed
from bridge.data.stream.samples import SampleStream
from bridge.data.stream.sampling import CHECKED_ROWS, SAMPLED_ROWS, SampledSplits, StreamedData, sample_name
from bridge.data.stream.slices import StreamRow
from bridge.data.stream.tokens import TokenEncoder
from bridge.errors import DataError
from bridge.training.console import say


def stream_obstacle(split: DatasetSplitParams) -> str | None:
    """Why the split has to be read before the first step, if it has."""
    for params in split.datasets:
        name = params.dataset_name
        if params.sample_count is not None or params.dataset_kwargs.get("limit") or "[" in params.split:
            return f"{name} is cut to a number of rows, and a stream does not count them"
        if params.dataset_kwargs.get("data") is not None or REGISTRY.get_dataset(name, params.subset):
            return f"the rows of {name} are a program's own, and a stream reads files or the Hub"
    return None


def is_read_in_order(split: DatasetSplitParams) -> bool:
    """Whether a data set that is built from the split can stream, and still give the rows that it would as a table."""
    is_reordered = any(params.shuffle or params.mixture_proportion is not None for params in split.datasets)
    return split.stream and not is_reordered and stream_obstacle(split) is None


@dataclass(frozen=True)
class _OneRow:
    row: Row
    place: str = ""
    identity: Any = None
    folder: Path = Path()

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        yield self.row


def _innermost(part: Part) -> Part:
    return _innermost(part.part) if isinstance(part, Derived) else part


def _around(derived: Any, innermost: Part) -> Part:
    """`derived`, made from another part."""
    if not isinstance(derived, Derived):
        return innermost
    part: Any = replace(derived, part=_around(derived.part, innermost))
    return part


class _ShapingEncoder(TokenEncoder):
    """The stream slices the files themselves, and each row then takes the way that its data set has for all."""

    def __init__(self, encoder: OumiEncoder, parts: list[Part], positions: int | None) -> None:
        super().__init__(encoder, positions)
        self._derived = {id(_innermost(part)): part for part in parts}

    def values(self, row: StreamRow) -> list[Any]:
        (value,) = super().values(row)
        part = _around(self._derived[id(row.part)], _OneRow(Row(row.number, value)))
        shaped = [shaped.value for shaped in part.rows(ReadOptions())]
        for value in shaped:
            if isinstance(value, BadRowError):
                raise value
        return shaped


def _blocks(stream: SampleStream[Sample], count: int, length: int) -> list[StreamedSample[Sample]]:
    """As many whole samples as there are tokens in `count` blocks. They are packed with the step."""
    room = count * length
    samples = []
    while stream.peek().columns["length"] <= room:
        samples.append(next(stream))
        room -= samples[-1].columns["length"]
    return samples


class StreamedMixture(SampledSplits[Sample, Sample], MixedDataset):
    """Starts with a sample of each training set. Its owner sets `validation` from `mix`."""

    def __init__(
        self,
        encoder: OumiEncoder,
        split: DatasetSplitParams,
        sources: list[Opened],
        enforce_budget: bool,
        positions: int | None,
    ) -> None:
        MixedDataset.__init__(self, encoder, enforce_budget)
        encoder, self._block_length = self.encoder_for(split, sources)
        used = [source for source in sources if source.params.mixture_proportion != 0]
        parts = [self.finished_parts(source, encoder) for source in used]
        shaping = _ShapingEncoder(encoder, [part for own in parts for part in own], positions)
        self.streamed = StreamedData(encoder.config, shaping, SAMPLED_ROWS if enforce_budget else CHECKED_ROWS)
        selections = []
        for source, own in zip(used, parts, strict=True):
            weight = source.params.mixture_proportion
            sample = self.streamed.add(source.name, list(map(_innermost, own)), weight, self.load)
            self._notices += source.notices
            self.admit(sample_name(source.name), sample)
            selections.append(Selection(sample))
        weights = [source.weight for source in self.streamed.sources if source.weight]
        self.train = Stream(selections, weights or None, None)

    def load(self, content: Sample) -> Sample:
        return content

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | {"data.train.pack": self._block_length}

    def feed(self, seed: int, batch_size: int) -> Feed[list[StreamedSample[Sample]]]:
        length = self._block_length
        if length is None:
            return super().feed(seed, batch_size)
        ledger = self.ledger()
        stream = self.streamed.stream(str(seed), batch_size, ledger)
        return Feed([stream], ledger, lambda: _blocks(stream, batch_size, length))

    def windows(self) -> Iterator[MixedStream]:
        """One pass in file order, in the stretches that are packed together."""
        ledger = self.ledger()
        try:
            for samples in batched(self.streamed.one_pass(ledger), SAMPLES_PACKED_TOGETHER):
                for note in ledger.take_notes():
                    say(f"Note: {note}")
                yield MixedStream(self.rows(list(samples)), np.ones(len(samples), np.int64), None, self._block_length)
        except DataError as error:
            raise DatasetError(str(error)) from None
        for note in ledger.take_notes():
            say(f"Note: {note}")
