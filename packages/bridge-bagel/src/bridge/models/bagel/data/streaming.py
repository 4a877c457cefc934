"""`data.stream=true`: each group is a stream of records, and the packer draws from them as it does from an index."""

import base64
from collections.abc import Iterator
from pathlib import Path

from bridge.data import media
from bridge.data.energon.stores import data_path
from bridge.data.rows import BadRowError, ReadOptions, Row
from bridge.data.sources import File, Part
from bridge.data.stream.encoding import EncodedRow, StreamedSample, StreamEncoder
from bridge.data.stream.feed import Feed
from bridge.data.stream.samples import Ledger, SampleStream
from bridge.data.stream.sampling import CHECKED_ROWS, SAMPLED_ROWS, StreamedData
from bridge.data.stream.slices import StreamRow
from bridge.errors import ConfigError, DataError
from bridge.models.bagel.architecture import BagelArchitecture
from bridge.models.bagel.config import BagelConfig, BagelDataConfig, GroupConfig
from bridge.models.bagel.data.dataset import BagelDataset, BagelGroup, RecordIndex
from bridge.models.bagel.data.energon import BagelSample
from bridge.models.bagel.data.files import captioned_image, cells_of, find_files, shard_cells
from bridge.models.bagel.data.index import COLUMNS, Summary
from bridge.models.bagel.data.records import Record, all_pictures, recognise
from bridge.models.bagel.data.stream import Packs
from bridge.models.bagel.tokens import BagelTokenizer

_ROWS_PER_PACK = 16
"""A guess, by which the workers' rounds grow with `train.batch_size`."""


class _CaptionedImage(File):
    """An image with its caption beside it, which is one row."""

    @property
    def place(self) -> str:
        return f"{self.path}, row"

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        yield Row(1, None)


class RecordEncoder(StreamEncoder[Record]):
    named_columns = COLUMNS

    def __init__(self, images: Path | None, encoding: str | None) -> None:
        self._images = images
        self._encoding = encoding

    def encode(self, row: StreamRow) -> EncodedRow[Record]:
        file = row.part
        assert isinstance(file, File)
        remarks: list[str] = []
        try:
            if isinstance(file, _CaptionedImage):
                cells = captioned_image(file.path, ReadOptions(self._encoding, notify=remarks.append))
            elif file.is_shard:
                cells = shard_cells(row.read(), file.rules)
            else:
                cells = cells_of(row.read(), self._images or file.folder, {"file": str(file.path)})
        except (UnicodeError, DataError) as error:
            raise BadRowError(f"has text that cannot be read ({error})") from None
        if isinstance(cells, BadRowError):
            raise cells
        for place, source in all_pictures(cells):
            if "item" in place and isinstance(source, bytes):  # a row group is too large to read again
                place["base64"] = base64.b64encode(source).decode()
        checked = recognise(row.origin, cells)
        return EncodedRow([StreamedSample(checked.record, {})], remarks + list(dict.fromkeys(checked.remarks)))

    def digest(self, content: Record) -> bytes:
        return repr([content["kind"], content["texts"]]).encode()


class _SampledRecords:
    """A few rows of a group, in place of its index."""

    def __init__(self, group: GroupConfig, data: BagelDataConfig, sampled_rows: int) -> None:
        self.notices: list[str] = []
        files = find_files(group, False, self.notices, streamed=True)
        parts: list[Part] = [
            _CaptionedImage(file.path) if file.path.suffix.lower() in media.IMAGE_SUFFIXES else file for file in files
        ]
        images = data_path(group.images) if group.images else None
        encoder = RecordEncoder(images or (data.media_folder(Path()) if data.media_root else None), data.encoding)
        self.streamed = StreamedData(data, encoder, sampled_rows)
        self._listed = self.streamed.add(group.path, parts, None, lambda record: record)
        found = self._listed.findings
        if not len(self):
            reason = f" {found.bad_examples[0]}." if found.bad_examples else ""
            raise DataError(f"{group.path} has no usable row.{reason}")
        self.summary = Summary(found.rows, found.bad_rows, found.bad_examples, fingerprint=found.fingerprint)
        self.summary.unit_starts = [0]
        remarks = [f"{remark} ({count:,} rows)" for remark, count in sorted(found.remarks.items())]
        self.notices += [f"{group.path}: {notice}" for notice in found.notices + remarks]

    def __len__(self) -> int:
        return len(self._listed)

    def __getitem__(self, row: int) -> Record:
        return self._listed[row]

    def discard(self) -> None:
        """Nothing of it is stored."""

    def earlier_fingerprint(self) -> str:
        return self.summary.fingerprint


def _samples(group: BagelGroup, stream: SampleStream[Record]) -> Iterator[BagelSample]:
    """Not a generator, which an error would end for good."""

    def next_sample() -> BagelSample:
        return group.sample_of(next(stream).content, stream.samples_given)

    return iter(next_sample, None)


class StreamedGroups(BagelDataset):
    """Its training groups are samples, for all that is settled before step 1. `feed` gives the run's packs."""

    def __init__(
        self, config: BagelConfig, shape: BagelArchitecture, tokens: BagelTokenizer, enforce_budget: bool = True
    ) -> None:
        self._sampled: list[_SampledRecords] = []
        self._sampled_rows = SAMPLED_ROWS if enforce_budget else CHECKED_ROWS
        super().__init__(config, shape, tokens, enforce_budget)
        if len(self.train) > 1 and self.train[0].config.weight is None:
            raise ConfigError("A stream does not count its rows, so give each group of data.train a weight.")

    def _open(self, group: GroupConfig, validation: bool, budget: int | None) -> RecordIndex:
        if validation:
            return super()._open(group, validation, budget)
        self._sampled.append(_SampledRecords(group, self.config.data, self._sampled_rows))
        return self._sampled[-1]

    @property
    def identity(self) -> dict[str, object]:
        return self._sampled[0].streamed.identity

    def notices(self) -> list[str]:
        return [self._sampled[0].streamed.notice, *super().notices()]

    def feed(self) -> Feed[Packs]:
        train = self.config.train
        ledger = Ledger(self.config.data.max_bad_rows, sum(group.index.summary.bad_rows for group in self.validation))
        streams = []
        for number, sampled in enumerate(self._sampled):
            step_rows = _ROWS_PER_PACK * train.batch_size
            streams.append(sampled.streamed.stream(f"{train.seed}/{number}", step_rows, ledger))
        packer = self.packer(list(map(_samples, self.train, streams)))
        return Feed(list(streams), ledger, lambda: [packer.next_placed() for _ in range(train.batch_size)], packer)
