"""A group's rows, checked once and then read by number.

The index holds texts, and the size and place of each image, but no pixels. That is all the packer
needs, so every rank can follow the one global stream while opening only its own packs' images.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import IO

import numpy as np

from bridge.checksums import checksum
from bridge.data import cache
from bridge.data.held_file import HeldFile, read_entries
from bridge.data.rows import BadRowError, ReadOptions
from bridge.data.scan import LISTED_BAD_ROWS, Findings, bad_rows_error, worker_count
from bridge.diffusion.progress import with_progress
from bridge.errors import DataError
from bridge.models.bagel.config import BagelDataConfig, GroupConfig
from bridge.models.bagel.data.edits import INSTRUCTION_COLUMNS, TARGET_COLUMNS
from bridge.models.bagel.data.files import IMAGE_COLUMNS, RawRow, files_read, find_files, read_rows
from bridge.models.bagel.data.records import TEXT_COLUMNS, Checked, Record, all_pictures, recognise
from bridge.settings import user_path

# Part of the cache key: raise it with any change to what a row becomes.
INDEX_VERSION = 3
_ENTRY = np.dtype([("start", "<i8"), ("size", "<i8"), ("checksum", "<u8")])
_ROWS_AT_ONCE = 128
_COLUMNS = frozenset({*IMAGE_COLUMNS, *TEXT_COLUMNS, *TARGET_COLUMNS, *INSTRUCTION_COLUMNS})


@dataclass
class Summary(Findings):
    fingerprint: str = ""
    unit_starts: list[int] = field(default_factory=list)
    """The first row of each run of rows that is cheap to read in any order."""


def _outcome(row: RawRow) -> Checked | BadRowError:
    try:
        return row.cells if isinstance(row.cells, BadRowError) else recognise(row.origin, row.cells)
    except BadRowError as error:
        return error


class Index:
    def __init__(self, group: GroupConfig, data: BagelDataConfig, validation: bool, budget: int | None) -> None:
        """Stops at more than `budget` bad rows."""
        self._data, self._budget, self.notices = data, budget, list[str]()
        self._files = find_files(group, validation, self.notices)
        self._images = user_path(group.images) if group.images else None
        if self._images is None and data.media_root:
            self._images = data.media_folder(Path())
        states = [[str(file), cache.file_state(str(file.absolute()))] for file in files_read(self._files)]
        described = [INDEX_VERSION, states, self._images and str(self._images.absolute()), data.encoding]
        self._folder = cache.folder_for("bagel", described)
        self.summary = cache.cached_index(self._folder, Summary, self._write, checked_by_row=["records"])
        if not len(self):
            reason = f" {self.summary.bad_examples[0]}." if self.summary.bad_examples else ""
            raise DataError(f"{group.path} has no usable row.{reason}")
        self.notices += [f"{group.path}: {notice}" for notice in self.summary.notices]
        self._entries = read_entries(self._folder / "entries", _ENTRY)
        self._records = HeldFile(self._folder / "records")

    def __len__(self) -> int:
        return self.summary.rows - self.summary.bad_rows

    def __getitem__(self, row: int) -> Record:
        start, size, expected = self._entries[row].tolist()
        record = self._records.read(start, size)
        if checksum(record) != expected:
            raise cache.damaged(self._folder)
        return json.loads(record)

    def discard(self) -> None:
        """Has the next run build it again. Looking at every image that rows name would slow each start too much."""
        cache.expire(self._folder)

    def _outcomes(self, summary: Summary) -> Iterator[tuple[RawRow, Checked | BadRowError]]:
        options = ReadOptions(self._data.encoding, _COLUMNS, summary.notices.append)

        def rows() -> Iterator[RawRow]:
            for file in with_progress(self._files, "Checking images", len(self._files)):
                row = None
                for row in read_rows(file, self._images, options):
                    yield row
                if row is None:
                    options.notify(f"{file.path.name} has no rows")

        with ThreadPoolExecutor(worker_count(self._data)) as pool:
            for some in batched(rows(), _ROWS_AT_ONCE):
                yield from zip(some, pool.map(_outcome, some), strict=True)

    def _write(self, folder: Path) -> Summary:
        summary, digest, remarks, unit = Summary(), hashlib.sha256(), Counter[str](), None
        with (
            (folder / "records").open("wb") as records,
            (folder / "entries").open("wb") as entries,
            (folder / cache.WATCHED).open("wb") as watched,
        ):
            for row, outcome in self._outcomes(summary):
                summary.rows += 1
                if isinstance(outcome, BadRowError):
                    self._refuse(summary, row, outcome, watched)
                    continue
                if row.unit != unit or not summary.unit_starts:
                    unit = row.unit
                    summary.unit_starts.append(summary.rows - summary.bad_rows - 1)
                record = json.dumps(outcome.record).encode() + b"\n"
                entries.write(np.array((records.tell(), len(record), checksum(record)), _ENTRY).data)
                records.write(record)
                digest.update(outcome.digest)
                remarks.update(r for r in set(outcome.remarks) if r in remarks or len(remarks) < LISTED_BAD_ROWS)
        summary.notices += [f"{remark} ({count:,} rows)" for remark, count in sorted(remarks.items())]
        summary.fingerprint = digest.hexdigest()
        return summary

    def _refuse(self, summary: Summary, row: RawRow, error: BadRowError, watched: IO[bytes]) -> None:
        """Mending one of the row's images will make a new index."""
        summary.refuse(f"{row.origin}: {error}")
        if self._budget is not None and summary.bad_rows > self._budget:
            raise bad_rows_error(summary.bad_examples, self._data.max_bad_rows)
        pictures = all_pictures(row.cells) if isinstance(row.cells, dict) else []
        cache.watch(watched, (picture.source for picture in pictures if isinstance(picture.source, Path)))
