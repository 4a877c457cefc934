"""A group's rows in the index.

The index holds texts, and the size and place of each image, but no pixels. That is all the packer
needs, so every rank can follow the one global stream while opening only its own packs' images.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from bridge.checksums import checksum
from bridge.data import cache, media
from bridge.data.indexing.blocks import BlockWriter, Fields
from bridge.data.indexing.indexer import MEDIA_WEIGHT
from bridge.data.indexing.table import RowTable
from bridge.data.media_folders import runs_of
from bridge.data.progress import with_progress
from bridge.data.rows import BadRowError, ReadOptions
from bridge.data.scan import Findings
from bridge.data.sources import File
from bridge.errors import DataError
from bridge.models.bagel.config import BagelDataConfig, GroupConfig
from bridge.models.bagel.data.edits import INSTRUCTION_COLUMNS, TARGET_COLUMNS
from bridge.models.bagel.data.files import IMAGE_COLUMNS, Fetcher, RawRow, files_read, find_files, is_image, read_rows
from bridge.models.bagel.data.records import TEXT_COLUMNS, Record, all_pictures, recognise
from bridge.settings import user_path

# Part of the cache key: raise it with any change to what a row becomes.
INDEX_VERSION = 4
COLUMNS = frozenset({*IMAGE_COLUMNS, *TEXT_COLUMNS, *TARGET_COLUMNS, *INSTRUCTION_COLUMNS})
_NO_ROW_GROUP = -1


@dataclass
class Summary(Findings):
    fingerprint: str = ""
    unit_starts: list[int] = field(default_factory=list)
    """The first row of each run of rows that is cheap to read in any order."""


@dataclass(frozen=True)
class _Files:
    """What is indexed as one: a file of rows, or some neighbouring images with their captions."""

    files: list[File]

    @property
    def place(self) -> str:
        return self.files[0].place

    @property
    def identity(self) -> Any:
        states = [cache.file_state(str(path.absolute())) for path in files_read(self.files)]
        return [states, self.files[0].rules.identity]


def _parts(files: list[File]) -> list[_Files]:
    parts: list[_Files] = []
    for are_images, alike in groupby(files, key=lambda file: is_image(file.path)):
        stretch = list(alike)
        runs = runs_of(stretch, lambda file: file.path) if are_images else ([file] for file in stretch)
        parts += map(_Files, runs)
    return parts


class PictureIndexer:
    """A sample's record is the JSON of its `Record`."""

    columns: Fields = [("row_group", "<i4")]  # noqa: RUF012

    def __init__(self, data: BagelDataConfig, images: Path | None) -> None:
        self.config = data
        self._images = images
        folder = images and str(images.absolute())
        self.identity = ["bagel", INDEX_VERSION, folder, data.encoding, data.decode_media]

    def rows(self, part: _Files, notify: Callable[[str], None]) -> Iterator[RawRow]:
        options = ReadOptions(self.config.encoding, COLUMNS, notify)
        for file in part.files:
            row = None
            for row in read_rows(file, self._images, options):
                yield row
            if row is None:
                notify(f"{file.path.name} has no rows")

    def weight(self, row: RawRow) -> int:
        return MEDIA_WEIGHT

    def add(self, part: _Files, rows: Sequence[RawRow], block: BlockWriter) -> None:
        for row in rows:
            pictures = all_pictures(row.cells) if isinstance(row.cells, dict) else []
            paths = [picture.source for picture in pictures if isinstance(picture.source, Path)]
            try:
                if isinstance(row.cells, BadRowError):
                    raise row.cells
                checked = recognise(row.origin, row.cells, decode=self.config.decode_media)
            except BadRowError as error:
                block.refuse(0, BadRowError(f"{row.origin}: {error}"))
                block.watch(paths)
                continue
            # Looking at every good image would slow each start too much. One that has changed shows when it is read.
            block.watch(paths, at_every_start=False)
            block.accept(set(checked.remarks))
            row_group = row.unit[1] if row.unit else _NO_ROW_GROUP
            block.add_sample(0, (row_group,), json.dumps(checked.record).encode(), checksum(checked.digest))

    def origin(self, part: _Files, number: int) -> str:
        """Rows have no numbers here, since each brings its own origin."""
        return part.place


class BagelIndex:
    def __init__(self, group: GroupConfig, data: BagelDataConfig, validation: bool, budget: int | None) -> None:
        """Stops at more than `budget` bad rows."""
        self.notices: list[str] = []
        files = find_files(group, validation, self.notices)
        images = user_path(group.images) if group.images else None
        if images is None and data.media_root:
            images = data.media_folder(Path())
        self.table = RowTable(_parts(files), PictureIndexer(data, images), budget)
        found = self.table.findings
        if not len(self):
            reason = f" {found.bad_examples[0]}." if found.bad_examples else ""
            raise DataError(f"{group.path} has no usable row.{reason}")
        notices = found.notices + [f"{remark} ({count:,} rows)" for remark, count in sorted(found.remarks.items())]
        self.summary = Summary(
            found.rows, found.bad_rows, found.bad_examples, notices, found.fingerprint, self._unit_starts()
        )
        self.notices += [f"{group.path}: {notice}" for notice in notices]

    def _unit_starts(self) -> list[int]:
        """Each Parquet row group is a unit, and so is each stretch of other rows."""
        row_groups = self.table.entries["row_group"]
        files = np.where(row_groups == _NO_ROW_GROUP, _NO_ROW_GROUP, self.table.entries["part"])
        changes = np.flatnonzero((np.diff(row_groups) != 0) | (np.diff(files) != 0))
        return [0, *(changes + 1).tolist()]

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, row: int) -> Record:
        return json.loads(self.table.record(row))

    def discard(self) -> None:
        """Has the next run look at every image, and index those again that have changed."""
        self.table.expire()

    def earlier_fingerprint(self) -> str:
        """The fingerprint that releases before 0.2 gave these rows. It takes a pass over all of every image."""
        fetch = Fetcher()
        digest = hashlib.sha256()
        for row in with_progress(range(len(self)), "Comparing the rows with the checkpoint's", len(self)):
            record = self[row]
            try:
                contents = "".join(media.digest(fetch(place)).hex() for place in record["images"])
            except BadRowError as error:
                self.discard()
                raise DataError(f"{record['origin']} has changed since it was checked, and {error}.") from None
            described = json.dumps([record["kind"], record["texts"]], ensure_ascii=False)
            digest.update(hashlib.sha256((described + contents).encode()).digest())
        return digest.hexdigest()
