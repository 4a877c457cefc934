"""Cuts a source into slices, each of which can be read without those before it. No row is read to find them."""

import codecs
import io
import math
import tarfile
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from bridge.data.attachments import Extent
from bridge.data.energon.rules import NO_RULES
from bridge.data.energon.stores import StoreError, missing_files
from bridge.data.formats import reader_for
from bridge.data.formats.columnar import table_rows
from bridge.data.formats.shards import Member, samples_of_archive
from bridge.data.formats.text import STRAY_BYTES
from bridge.data.json_values import parse_json
from bridge.data.rows import MAX_ROW_SIZE, MAX_ROW_SIZE_TEXT, BadRowError, ReadOptions, Row, origin_of
from bridge.data.sources import File, HubSplit, Part
from bridge.errors import DataError

SLICE_BYTES = 1 << 20
MAX_SAMPLE_BYTES = 4 << 30
MAX_FILES_LOOKED_INTO = 64
"""More files than this are slices enough, and opening them all would delay step 1."""
_HEAD_BYTES = 1 << 16
_TABLE_ROWS = 16
_OFFSET = np.dtype("<u8")


class ExcludedError(Exception):
    """The dataset's own description leaves this sample out."""


@dataclass(frozen=True)
class StreamRow:
    """Several workers may pass over a row, and only the one that encodes it pays for reading it."""

    part: Part
    origin: str
    number: int
    read: Callable[[], Any]
    """Gives the row's value, or a shard's list of `Member`s. May raise `BadRowError` or `ExcludedError`."""


def _given(value: Any) -> Any:
    if isinstance(value, BadRowError):
        raise value
    return value


def read_extent(extent: Extent) -> bytes:
    with extent.path.open("rb") as file:
        file.seek(extent.start)
        content: bytes = file.read(extent.size)
    if len(content) < extent.size:
        raise BadRowError("is cut short")
    return content


@dataclass(frozen=True)
class WholePart:
    """One slice: the part can only be read from its start."""

    part: Part
    size: int = 1
    """In bytes."""
    count: int = 1
    """Of slices."""
    rows: int | None = None
    """Where the file says how many it has."""
    damage: ClassVar[str] = "the rest of the file is skipped"

    def read(self, number: int, options: ReadOptions) -> Iterator[StreamRow]:
        return map(self._stream_row, self.part.rows(options))

    def _stream_row(self, row: Row) -> StreamRow:
        return StreamRow(self.part, origin_of(self.part.place, row.number), row.number, partial(_given, row.value))


class _HubShards(WholePart):
    part: HubSplit

    def read(self, number: int, options: ReadOptions) -> Iterator[StreamRow]:
        shard = self.part.dataset.shard(self.count, number).with_format("arrow")
        place = f"{self.part.place.rpartition(',')[0]}, shard {number + 1}, row"
        try:
            for row in table_rows(shard.iter(_TABLE_ROWS), place):
                yield StreamRow(self.part, origin_of(place, row.number), row.number, partial(_given, row.value))
        except Exception as error:  # datasets has no common base for its errors
            raise StoreError(f"{place.rpartition(',')[0]} cannot be read: {error}") from None


def _parsed_line(line: bytes) -> Any:
    try:
        return parse_json(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise BadRowError(STRAY_BYTES) from None


class _LineRanges(WholePart):
    """A slice has the lines that start within its bytes. It cannot know their numbers, and names them by offset."""

    part: File
    damage = "the rest of that MiB is skipped"

    def _lines(self, start: int, stop: int) -> tuple[int, bytes]:
        """The offset of the first, and all of them."""
        with self.part.path.open("rb") as file:
            file.seek(max(start - 1, 0))
            content = file.read(stop - file.tell())
            if start:
                _, has_line, content = content.partition(b"\n")
                if not has_line:
                    return stop, b""
            is_open = content and not content.endswith(b"\n")
            return stop - len(content), content + (file.readline(MAX_ROW_SIZE) if is_open else b"")

    def read(self, number: int, options: ReadOptions) -> Iterator[StreamRow]:
        if not _has_plain_lines(self.part.path):  # it was one of too many files to look into
            yield from super().read(number, options) if number == 0 else ()
            return
        offset, content = self._lines(number * self.size // self.count, (number + 1) * self.size // self.count)
        for line in io.BytesIO(content):
            origin = f"{self.part.path}, byte {offset}"
            if len(line) > MAX_ROW_SIZE:
                raise DataError(f"{origin}: longer than {MAX_ROW_SIZE_TEXT}")
            if line.strip():
                yield StreamRow(self.part, origin, offset, partial(_parsed_line, line))
            offset += len(line)


class _RowGroups(WholePart):
    part: File
    damage = "the rest of its row groups is skipped"

    def read(self, number: int, options: ReadOptions) -> Iterator[StreamRow]:
        with self.part.path.open("rb") as opened, pq.ParquetFile(opened, buffer_size=SLICE_BYTES) as file:
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            groups = range(number * len(sizes) // self.count, (number + 1) * len(sizes) // self.count)
            before = sum(sizes[: groups.start])
            batches = (
                batch for group in groups for batch in file.iter_batches(_TABLE_ROWS, [group], use_threads=False)
            )
            for row in table_rows(batches, self.part.path):
                yield self._stream_row(Row(before + row.number, row.value))


class _WholeShard(WholePart):
    """A tar file without Energon's index."""

    part: File

    def read(self, number: int, options: ReadOptions) -> Iterator[StreamRow]:
        path = self.part.path
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for place, members in samples_of_archive(archive, path, self.part.rules):
                lasting = [replace(member, read=partial(read_extent, member.extent)) for member in members]
                yield self._stream_row(Row(place, lasting))


def _index_of(shard: Path) -> Path:
    return shard.with_name(f"{shard.name}.idx")


class _SampleRanges(WholePart):
    """Energon's index has the offset of each sample of a shard, and then that of its end."""

    part: File
    rows: int

    def _members(self, start: int, stop: int) -> list[Member]:
        path = self.part.path
        stale = BadRowError(f"is damaged, or is not where {_index_of(path).name} says. Prepare the dataset again")
        if not start < stop <= self.size:
            raise stale
        if stop - start > MAX_SAMPLE_BYTES:
            raise BadRowError(f"is larger than the limit of {MAX_SAMPLE_BYTES >> 30} GiB for one sample")
        content = read_extent(Extent(path, start, stop - start)) + bytes(2 * tarfile.BLOCKSIZE)
        try:
            archive = tarfile.open(fileobj=io.BytesIO(content), mode="r:")  # noqa: SIM115  (it is only in memory)
            samples = list(samples_of_archive(archive, path, NO_RULES, start))
        except (tarfile.TarError, DataError):
            raise stale from None
        if len(samples) != 1:
            raise stale
        if samples[0].members[0].key in self.part.rules.excluded:
            raise ExcludedError
        return samples[0].members

    def _require_end(self, offset: int) -> None:
        path = self.part.path
        with path.open("rb") as file:
            file.seek(min(offset + -offset % tarfile.BLOCKSIZE, self.size))
            if any(file.read(tarfile.BLOCKSIZE)):
                raise DataError(f"{path} has more than {_index_of(path).name} lists. Prepare the dataset again")

    def read(self, number: int, options: ReadOptions) -> Iterator[StreamRow]:
        path = self.part.path
        first = number * self.rows // self.count
        last = (number + 1) * self.rows // self.count
        listed = Extent(_index_of(path), first * _OFFSET.itemsize, (last - first + 1) * _OFFSET.itemsize)
        offsets = np.frombuffer(read_extent(listed), _OFFSET).tolist()
        for place, start, stop in zip(range(first + 1, last + 1), offsets, offsets[1:], strict=False):
            yield StreamRow(self.part, f"{path}, row {place}", place, partial(self._members, start, stop))
        if last == self.rows:
            self._require_end(offsets[-1])


def _has_plain_lines(path: Path) -> bool:
    """Whatever its name, a file may hold an array, indented objects, or another encoding."""
    with path.open("rb") as file:
        head: bytes = file.read(_HEAD_BYTES)
    first_line, is_whole, _ = head.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    is_object = first_line.startswith(b'{"') and (not is_whole or first_line.rstrip().endswith(b"}"))
    return is_object and b"\r" not in first_line.rstrip()


def _is_system_error(error: BaseException | None) -> bool:
    """Whether the disk failed, and not the file's content. Another worker, or another try, may well read it."""
    if error is None:
        return False
    return (isinstance(error, OSError) and error.errno is not None) or _is_system_error(error.__context__)


def _require_unchanged(sliced: WholePart) -> None:
    if isinstance(sliced.part, File):
        path = sliced.part.path
        if not path.is_file() or path.stat().st_size != sliced.size:
            raise StoreError(f"{path} has changed or gone since the run began. Restore it, and run the same command.")


def _row_groups(file: File, size: int) -> WholePart:
    try:
        with file.path.open("rb") as opened:
            described = pq.read_metadata(opened)
    except (OSError, pa.ArrowException) as error:  # reading it will say what is wrong
        if _is_system_error(error):
            raise
        return _RowGroups(file, size)
    return _RowGroups(file, size, max(described.num_row_groups, 1), described.num_rows)


def _sliced(part: Part, looks_inside: bool, encoding: str | None) -> WholePart:
    if isinstance(part, HubSplit):
        return _HubShards(part, part.dataset.num_shards, part.dataset.num_shards)
    if not isinstance(part, File):
        return WholePart(part)
    size = part.path.stat().st_size
    count = max(math.ceil(size / SLICE_BYTES), 1)
    suffix = part.path.suffix.lower()
    if part.is_shard:
        index = _index_of(part.path)
        samples = index.stat().st_size // _OFFSET.itemsize - 1 if index.is_file() else 0
        return _SampleRanges(part, size, min(count, samples), samples) if samples > 0 else _WholeShard(part, size)
    if suffix == ".parquet":
        return _row_groups(part, size) if looks_inside else _RowGroups(part, size)
    is_utf8 = encoding is None or codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
    is_long_jsonl = suffix in (".jsonl", ".ndjson") and count > 1 and is_utf8
    if is_long_jsonl and (not looks_inside or _has_plain_lines(part.path)):
        return _LineRanges(part, size, count)
    return WholePart(part, size)


def slice_parts(parts: list[Part], encoding: str | None) -> list[WholePart]:
    files = [part for part in parts if isinstance(part, File)]
    missing_files(_index_of(file.path) for file in files if file.is_shard)  # asks a store about many at once
    looks_inside = sum(reader_for(file.path) is not None for file in files) <= MAX_FILES_LOOKED_INTO
    try:
        return [_sliced(part, looks_inside, encoding) for part in parts]
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}.") from None


class Slices:
    """The slices of several parts, numbered one after another."""

    def __init__(self, parts: list[WholePart]) -> None:
        self.parts = parts
        self._starts = [0, *accumulate(part.count for part in parts)]
        counts_rows = all(part.rows is not None for part in parts)
        self._sizes = [max((part.rows or 0) if counts_rows else part.size, 1) / part.count for part in parts]
        self.has_sizes = len(parts) == 1 or all(isinstance(sliced.part, File) for sliced in parts)
        """Only files have sizes that can be compared with another part's."""
        if not self.has_sizes:
            self._sizes = [1.0] * len(parts)

    def __len__(self) -> int:
        return self._starts[-1]

    def _part_of(self, number: int) -> int:
        return bisect_right(self._starts, number) - 1

    def size(self, number: int) -> float:
        """In rows if every part counts its own, and else in bytes."""
        return self._sizes[self._part_of(number)]

    def share_sizes(self, shares: int) -> NDArray[np.float64]:
        """The `size` of each share, when slices are dealt out in turn."""
        starts = np.array(self._starts)
        dealt_before = (starts[None, :] - np.arange(shares)[:, None] + shares - 1) // shares
        return np.array([math.fsum(counts * self._sizes) for counts in np.diff(dealt_before)])

    def rows(self, number: int, options: ReadOptions) -> Iterator[StreamRow]:
        """Damage ends the slice with one bad row, as it does a file in an index."""
        place = self._part_of(number)
        sliced = self.parts[place]
        name = sliced.part.place.rpartition(",")[0]
        try:
            _require_unchanged(sliced)
            rows = sliced.read(number - self._starts[place], options)
            first = next(rows, None)
            if first is not None:
                yield first
                yield from rows
            elif sliced.count == 1:
                options.notify(f"{name} has no rows")
        except StoreError:
            raise
        except (DataError, BadRowError, OSError, UnicodeError, tarfile.TarError, pa.ArrowException) as error:
            if _is_system_error(error):
                raise StoreError(f"{name} could not be read ({error}). The same command resumes.") from None
            reason = str(error).removeprefix(name).lstrip(":, ").removesuffix(".")
            yield StreamRow(sliced.part, name, 0, partial(_given, BadRowError(f"{reason}; {sliced.damage}")))
