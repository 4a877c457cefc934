"""A group's rows, checked once and then read by number.

The index holds texts, and the size and place of each image, but no pixels. That is all the packer
needs, so every rank can follow the one global stream while opening only its own packs' images.
"""

import hashlib
import json
import mmap
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from rich.console import Console
from rich.progress import track

from bridge.data.rows import BadRowError, ReadOptions
from bridge.data.scan import LISTED_BAD_ROWS, Findings, bad_rows_error, worker_count
from bridge.errors import DataError
from bridge.models.bagel.config import BagelDataConfig, GroupConfig
from bridge.models.bagel.data.files import IMAGE_COLUMNS, RawRow, files_read, find_files, read_rows
from bridge.models.bagel.data.records import CAPTION_COLUMNS, Checked, Record, pictures_of, recognise
from bridge.settings import cache_folder

# Part of the cache key: raise it with any change to what a row becomes.
INDEX_VERSION = 1
_ROWS_AT_ONCE = 128
_COLUMNS = frozenset({*IMAGE_COLUMNS, *CAPTION_COLUMNS, "conversations", "instruction_list"})


@dataclass
class Summary(Findings):
    fingerprint: str = ""
    unit_starts: list[int] = field(default_factory=list)
    """The first row of each run of rows that is cheap to read in any order."""
    refused_files: dict[str, Any] = field(default_factory=dict)
    """The images of bad rows. Mending one makes a new index."""


def _stamp(path: Path) -> list[int] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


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
        self._images = Path(group.images).expanduser() if group.images else None
        stamps = [[str(file), str(file.absolute()), _stamp(file)] for file in files_read(self._files)]
        described = [INDEX_VERSION, stamps, self._images and str(self._images.absolute()), data.encoding]
        self._folder = cache_folder() / "bagel" / hashlib.sha256(json.dumps(described).encode()).hexdigest()[:32]
        try:
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder.with_suffix(".lock")):  # the first rank builds it, and the others wait
                self.summary = self._cached() or self._build()
        except OSError as error:
            raise DataError(f"Cannot write the index {self._folder}: {error}. BRIDGE_CACHE moves the cache.") from None
        if not len(self):
            reason = f" {self.summary.bad_examples[0]}." if self.summary.bad_examples else ""
            raise DataError(f"{group.path} has no usable row.{reason}")
        self.notices += [f"{group.path}: {notice}" for notice in self.summary.notices]
        self._offsets = np.memmap(self._folder / "offsets", "<i8", "r")
        with (self._folder / "records").open("rb") as file:
            self._records = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __len__(self) -> int:
        return self.summary.rows - self.summary.bad_rows

    def __getitem__(self, row: int) -> Record:
        return json.loads(self._records[self._offsets[row] : self._offsets[row + 1]])

    def discard(self) -> None:
        """Has the next run build it again. Looking at every image that rows name would slow each start too much."""
        (self._folder / "summary.json").unlink(missing_ok=True)

    def _cached(self) -> Summary | None:
        try:
            summary = Summary(**json.loads((self._folder / "summary.json").read_bytes()))
            size = np.memmap(self._folder / "offsets", "<i8", "r")[summary.rows - summary.bad_rows]
            is_whole = (self._folder / "records").stat().st_size == size
        except (OSError, ValueError, TypeError, IndexError):
            return None
        is_current = all(_stamp(Path(file)) == stamp for file, stamp in summary.refused_files.items())
        return summary if is_whole and is_current else None

    def _outcomes(self, summary: Summary) -> Iterator[tuple[RawRow, Checked | BadRowError]]:
        options = ReadOptions(self._data.encoding, _COLUMNS, summary.notices.append)
        shown = {"console": Console(stderr=True), "transient": True, "disable": not sys.stderr.isatty()}
        files = track(self._files, "Checking images", **shown)  # type: ignore[arg-type]

        def rows() -> Iterator[RawRow]:
            for file in files:
                row = None
                for row in read_rows(file, self._images, options):
                    yield row
                if row is None:
                    options.notify(f"{file.name} has no rows")

        with ThreadPoolExecutor(worker_count(self._data)) as pool:
            for some in batched(rows(), _ROWS_AT_ONCE):
                yield from zip(some, pool.map(_outcome, some), strict=True)

    def _build(self) -> Summary:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        summary, digest, remarks, unit = Summary(), hashlib.sha256(), Counter[str](), None
        with (self._folder / "records").open("wb") as records, (self._folder / "offsets").open("wb") as offsets:
            offsets.write(bytes(8))
            for row, outcome in self._outcomes(summary):
                summary.rows += 1
                if isinstance(outcome, BadRowError):
                    self._refuse(summary, row, outcome)
                    continue
                if row.unit != unit or not summary.unit_starts:
                    unit = row.unit
                    summary.unit_starts.append(summary.rows - summary.bad_rows - 1)
                records.write(json.dumps(outcome.record).encode() + b"\n")
                offsets.write(records.tell().to_bytes(8, "little"))
                digest.update(outcome.digest)
                remarks.update(r for r in set(outcome.remarks) if r in remarks or len(remarks) < LISTED_BAD_ROWS)
        summary.notices += [f"{remark} ({count:,} rows)" for remark, count in sorted(remarks.items())]
        summary.fingerprint = digest.hexdigest()
        (self._folder / "summary.json").write_text(json.dumps(asdict(summary)))
        return summary

    def _refuse(self, summary: Summary, row: RawRow, error: BadRowError) -> None:
        summary.refuse(f"{row.origin}: {error}")
        if self._budget is not None and summary.bad_rows > self._budget:
            raise bad_rows_error(summary.bad_examples, self._data.max_bad_rows)
        images, videos = pictures_of(row.cells) if isinstance(row.cells, dict) else ([], [])
        files = (picture.source for picture in images + videos if isinstance(picture.source, Path))
        summary.refused_files |= {str(file.absolute()): _stamp(file) for file in files}
