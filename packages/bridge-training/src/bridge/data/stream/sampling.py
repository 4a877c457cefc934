"""Opens the sources of a stream. A few rows of each stand in for an index, for all that is settled before step 1."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.data.config import DataConfig, SourceConfig
from bridge.data.dataset import RowIndex, Rows, Splits
from bridge.data.index import IndexFindings
from bridge.data.report import DataReport
from bridge.data.rows import ReadOptions
from bridge.data.sources import File, HubSplit, Part, find_parts
from bridge.data.stream.encoding import StreamedSample, StreamEncoder
from bridge.data.stream.feed import Feed
from bridge.data.stream.readers import Cursor, ReaderPlan, SliceReader
from bridge.data.stream.samples import Ledger, SampleStream
from bridge.data.stream.schedule import OPEN_SLICES, Schedule, StreamSource
from bridge.data.stream.slices import Slices, StreamRow, WholePart, slice_parts

SAMPLED_ROWS = 32
"""Of each source, before a run."""
CHECKED_ROWS = 1000
"""The same for `bridge check`."""
MIN_ROUND_ROWS = 16
_ROWS_PER_SAMPLED_SLICE = 8


@dataclass
class ListedSamples[C, S]:
    """Samples in memory, as a `RowIndex`."""

    samples: list[StreamedSample[C]]
    load: Callable[[C], S]
    findings: IndexFindings = field(default_factory=IndexFindings)

    def column(self, name: str) -> NDArray[Any]:
        return np.array([sample.columns[name] for sample in self.samples])

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, row: int) -> S:
        return self.load(self.samples[row].content)

    def as_rows(self) -> Rows[S]:
        return Rows([self], np.zeros(len(self), np.int64), np.arange(len(self)))


def _described(sliced: WholePart) -> Any:
    """Without folders or times, so that a copy of the data, or the same in an object store, continues a run."""
    part = sliced.part
    if isinstance(part, File):
        return [part.path.name, sliced.size, sliced.count, sliced.rows, part.rules.identity]
    return part.identity if isinstance(part, HubSplit) else sorted(path.name for path in getattr(part, "files", ()))


class StreamedData[C]:
    """The training sources of a streamed run."""

    def __init__(self, config: DataConfig, encoder: StreamEncoder[C], sampled_rows: int = SAMPLED_ROWS) -> None:
        self.config = config
        self.encoder = encoder
        self.sampled_rows = sampled_rows
        self.sources: list[StreamSource] = []

    def _first_pass(self, parts: list[WholePart], rows: int, findings: IndexFindings) -> Iterator[StreamRow]:
        slices = Slices(parts)
        at_once = min(rows // _ROWS_PER_SAMPLED_SLICE, OPEN_SLICES)
        plan = ReaderPlan(slices, range(len(slices)), "sample", 1, at_once)
        options = ReadOptions(self.config.encoding, self.encoder.named_columns, findings.notices.append)
        reader = SliceReader(plan, Cursor(), options)
        for row in iter(reader.draw, None):
            if reader.passes:
                return
            yield row

    def add[S](self, name: str, parts: list[Part], weight: float | None, load: Callable[[C], S]) -> ListedSamples[C, S]:
        """Returns a sample of the source. It goes on past rows that may be skipped, until it has a usable one."""
        sliced = slice_parts(parts, self.config.encoding)
        self.sources.append(StreamSource(name, sliced, weight))
        surveyed = list(islice(self._first_pass(sliced, SAMPLED_ROWS, IndexFindings()), SAMPLED_ROWS))
        self.encoder.survey(surveyed)

        listed = ListedSamples[C, S]([], load)
        findings = listed.findings
        remarks = Counter[str]()
        for row in self._first_pass(sliced, self.sampled_rows, findings):
            encoded = self.encoder.outcome(row)
            findings.rows += bool(encoded.origin)
            if encoded.refusal:
                findings.refuse(encoded.refusal)
            listed.samples += encoded.samples
            remarks.update(encoded.remarks)
            findings.documents += encoded.is_document
            findings.overlong_rows += encoded.excess > 0
            findings.overlong_tokens += encoded.excess
            is_decided = listed.samples or findings.bad_rows > self.config.max_bad_rows
            if findings.rows >= self.sampled_rows and is_decided:
                break
        findings.remarks = dict(remarks)
        findings.notices = list(dict.fromkeys(findings.notices))
        digest = hashlib.sha256(json.dumps(list(map(_described, sliced))).encode())
        for sample in listed.samples:
            digest.update(self.encoder.digest(sample.content))
        findings.fingerprint = digest.hexdigest()
        return listed

    def one_pass(self, ledger: Ledger) -> Iterator[StreamedSample[C]]:
        """Every source once, in file order and in this process."""
        slices = Slices([part for source in self.sources for part in source.parts])
        options = ReadOptions(self.config.encoding, self.encoder.named_columns, ledger.remark)
        for number in range(len(slices)):
            for encoded in map(self.encoder.outcome, slices.rows(number, options)):
                if encoded.refusal:
                    ledger.refuse(encoded.refusal)
                for remark in encoded.remarks:
                    ledger.remark(remark, encoded.origin)
                yield from encoded.samples

    def stream(self, key: str, step_rows: int, ledger: Ledger) -> SampleStream[C]:
        """`key` seeds its order, and `step_rows` is about how many rows a step takes of it."""
        schedule = Schedule(self.sources, self.config, key, max(step_rows, MIN_ROUND_ROWS))
        return SampleStream(schedule, self.encoder, ledger)

    @property
    def notice(self) -> str:
        return (
            f"data.train is a stream: what is said of it here comes from a sample of up to {self.sampled_rows:,} rows "
            "of each source. The others are checked as the run reaches them"
        )

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that decide what the samples are and when they come, and that a few rows may not show."""
        keys = (
            "stream",
            "shuffle_buffer",
            "readers",
            "max_length",
            "overlong",
            "loss_on",
            "special_tokens",
            "encoding",
        )
        settings = {f"data.{key}": getattr(self.config, key) for key in keys}
        return settings | {"data.columns": self.config.columns.named()}


def as_sample_report(report: DataReport) -> DataReport:
    """A sample does not tell how long an epoch is."""
    return replace(report, steps_per_epoch=None)


def sample_name(source: str) -> str:
    return f"{source} (sampled)"


class SampledSplits[C, S](Splits[S]):
    """`train` is a sample of each source. The validation rows are indexed, as in any run."""

    streamed: StreamedData[C]

    def load(self, content: C) -> S:
        raise NotImplementedError

    def _open(self, source: SourceConfig, validation: bool) -> RowIndex[S]:
        if validation:
            return super()._open(source, validation)
        captions = self.config.reads_caption_files
        parts = find_parts(source, validation=False, notices=self._notices, captions=captions, streamed=True)
        self._trained_parts |= {str(part.identity) for part in parts}
        index = self.streamed.add(source.path, parts, source.weight, self.load)
        self.admit(sample_name(source.path), index)
        return index

    def notices(self) -> list[str]:
        return [self.streamed.notice, *super().notices()]

    @property
    def identity(self) -> dict[str, Any]:
        return self.streamed.identity

    def ledger(self) -> Ledger:
        """The sampled rows do not count, since the stream will meet them again."""
        indexed = [index for _, index in self.indexes if not isinstance(index, ListedSamples)]
        return Ledger(self.config.max_bad_rows, sum(index.findings.bad_rows for index in indexed))

    def feed(self, seed: int, batch_size: int) -> Feed[list[StreamedSample[C]]]:
        ledger = self.ledger()
        stream = self.streamed.stream(str(seed), batch_size, ledger)
        return Feed([stream], ledger, lambda: list(islice(stream, batch_size)))

    def rows(self, samples: list[StreamedSample[C]]) -> Rows[S]:
        return ListedSamples(samples, self.load).as_rows()
