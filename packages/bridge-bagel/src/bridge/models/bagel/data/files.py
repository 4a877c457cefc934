"""Finds a group's files and reads their rows. Each image is replaced by its place, from which it can be read again."""

import base64
import json
import re
import tarfile
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from bridge.data import media
from bridge.data.attachments import Extent, Media
from bridge.data.disk_errors import raise_if_passing
from bridge.data.energon.rules import ShardRules
from bridge.data.energon.stores import StoreError, StorePath, data_path, local_copies
from bridge.data.formats import read_file, reader_for
from bridge.data.formats.shard_checksums import DamagedShardError
from bridge.data.formats.shards import MAX_MEDIA_SIZE, Member, mapped_members, shard_samples
from bridge.data.formats.text import text_chunks
from bridge.data.json_values import parse_json, unpack_json
from bridge.data.rows import MAX_ROW_SIZE, MAX_ROW_SIZE_TEXT, BadRowError, ReadOptions, origin_of, plain_name
from bridge.data.sources import (
    HUB_PREFIX,
    File,
    held_out_notices,
    matching_files,
    ready_files,
    shards_of,
    visible_files,
)
from bridge.errors import DataError, some_of
from bridge.models.bagel.config import GroupConfig
from bridge.models.bagel.data import edits
from bridge.models.bagel.data.chats import read_chat
from bridge.settings import user_path

IMAGE_COLUMNS = ("image", "images", "image_list", "file_name")
VIDEO_COLUMNS = ("video", "videos")
MAX_ROW_GROUP_BYTES = 4 << 30
_IMAGE_MEMBER = re.compile(r"image(\d*)(\.\w+)?")

type Place = dict[str, Any]
"""A `file`, and within it nothing, a `start` and `size`, or a `row_group`, `row`, `column` and `item`.

A stream cannot go back to a row group, so there the place holds the image itself, as `base64`.
"""


class RowPicture(NamedTuple):
    """An image or a video of a row that is being read."""

    place: Place
    source: media.Source


class RawRow(NamedTuple):
    origin: str
    cells: dict[str, Any] | BadRowError
    """By plain name. Those that name images or videos are lists of `RowPicture`."""
    unit: tuple[str, int] | None = None
    """The Parquet row group that must be read whole to get at its images."""


def is_image(path: Path) -> bool:
    return path.suffix.lower() in media.IMAGE_SUFFIXES


def _preferred(files: list[Path]) -> list[Path]:
    """The files that hold rows, of the first kind present. Images may be rows, or only be named by rows."""
    tables = [file for file in files if reader_for(file) and ".txt" not in map(str.lower, file.suffixes)]
    kinds = (
        [file for file in tables if file.suffix.lower() == ".parquet"],
        [file for file in tables if file.suffix.lower() == ".tar"],
        [file for file in tables if file.suffix.lower() != ".json" or not _describes_an_image(file)],
        list(filter(is_image, files)),
    )
    return next(filter(None, kinds), [])


def _describes_an_image(file: Path) -> bool:
    return any(file.with_suffix(suffix).exists() for suffix in media.IMAGE_SUFFIXES)


def _listed(files: list[Path], listing: Path, notices: list[str]) -> list[Path]:
    """The official index names files by their paths on the machine that wrote it, so only the names count."""
    try:
        names = {Path(name).name for name in json.loads(listing.read_bytes()).keys()}  # noqa: SIM118
    except (OSError, ValueError, AttributeError) as error:
        raise DataError(f"{listing} is no JSON object with Parquet paths as its keys ({error}).") from None
    others = [file.name for file in files if file.name not in names]
    if others:
        notices.append(f"not read, since {listing} does not list them: {some_of(others)}")
    return [file for file in files if file.name in names]


def _found_files(path: Path, notices: list[str], streamed: bool) -> list[Path]:
    if not path.is_dir():
        return matching_files(path)
    if isinstance(path, StorePath):
        return visible_files(path) if streamed else local_copies(visible_files(path))
    found = [file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts)]
    linked = sorted(str(folder) for folder in found if folder.is_symlink() and folder.is_dir())
    if linked:
        notices.append(f"links to folders are not searched for rows; name them as groups: {some_of(linked)}")
    return found


def find_files(group: GroupConfig, validation: bool, notices: list[str], streamed: bool = False) -> list[File]:
    """In a fixed order. Each is a file of rows, or an image with its caption beside it."""
    if group.path.startswith(HUB_PREFIX) or group.subset:
        raise DataError(f"{group.path}: BAGEL reads no Hub data sets. Download the data and give its path.")
    shards = shards_of(group, validation, notices, streamed)
    if shards:
        return shards
    path = data_path(group.path)
    found = sorted(file for file in _found_files(path, notices, streamed) if file.is_file())
    files = _preferred(found)
    companions = () if any(map(is_image, files)) else (*media.IMAGE_SUFFIXES, *media.VIDEO_SUFFIXES, ".idx")
    accounted = {*files, *(file.with_suffix(".txt") for file in files if is_image(file))}
    others = [file.name for file in found if file not in accounted and file.suffix.lower() not in companions]
    if others:
        notices.append(f"{path}: not read as rows: {some_of(others)}")
    files = _listed(files, user_path(group.parquet_info), notices) if group.parquet_info else files
    if not files:
        raise DataError(f"{path} matches no Parquet, tar, JSON Lines or CSV file, and no images with captions.")
    notices += [] if validation else held_out_notices(path, [file for file in files if not is_image(file)])
    return ready_files(list(map(File, files)), streamed)


def files_read(files: list[File]) -> list[Path]:
    paths = [file.path for file in files]
    return [part for path in paths for part in ([path, path.with_suffix(".txt")] if is_image(path) else [path])]


def _file_picture(path: Path) -> RowPicture:
    return RowPicture({"file": str(path.absolute())}, path)


def _pictures(cell: Any, folder: Path, embedded: Place | None) -> list[RowPicture]:
    cell = unpack_json(cell) if isinstance(cell, str) and re.match(r"""\[\s*["'\]]""", cell) else cell
    pictures = []
    for number, item in enumerate(cell if isinstance(cell, list) else [cell] * (cell not in (None, ""))):
        value = item.get("bytes") or item.get("path") if isinstance(item, dict) else item
        if isinstance(value, bytes) and embedded:
            pictures.append(RowPicture(embedded | {"item": number}, value))
        elif isinstance(value, str) and value.isprintable() and len(value) < 4096 and "://" not in value:
            pictures.append(_file_picture(folder / value.strip().replace("\\", "/")))
        else:
            raise BadRowError(f"has {value!r:.60} for an image, where a local path belongs, or in Parquet its bytes")
    return pictures


def _add_media_of_messages(cells: dict[str, Any], folder: Path) -> None:
    for kind, named in read_chat(cells["messages"]).named.items():
        if any(map(cells.get, IMAGE_COLUMNS if kind == "image" else VIDEO_COLUMNS)):
            raise BadRowError(f"names {kind}s both in its messages and in a column; keep one of the two")
        if any(not isinstance(item, str) and not (isinstance(item, dict) and item.get("path")) for item in named):
            raise BadRowError(f"has {kind}s inside its messages that are no paths; put them in a column `{kind}s`")
        cells[kind] = _pictures(named, folder, None)


def cells_of(value: Any, folder: Path, embedded: Place | None) -> dict[str, Any] | BadRowError:
    if not isinstance(value, dict):
        return value if isinstance(value, BadRowError) else BadRowError("is no object with named columns")
    columns: dict[str, str] = {}
    try:
        for column in value:
            name = plain_name(column)
            if name in columns:
                raise BadRowError(f"has two columns named {name!r}")
            columns[name] = column
        cells = {name: value[column] for name, column in columns.items()}
        for name in columns.keys() & {*IMAGE_COLUMNS, *VIDEO_COLUMNS, *edits.picture_columns(cells)}:
            cells[name] = _pictures(cells[name], folder, embedded and embedded | {"column": columns[name]})
        if cells.get("messages") is not None and cells.get("conversations") is None:
            _add_media_of_messages(cells, folder)
    except BadRowError as error:
        return error
    return cells


def _parquet_rows(path: Path, folder: Path, options: ReadOptions) -> Iterator[RawRow]:
    described = pq.read_metadata(path)
    file = str(path.absolute())
    groups = [described.row_group(number) for number in range(described.num_row_groups)]
    if any(group.total_byte_size > MAX_ROW_GROUP_BYTES for group in groups):
        raise DataError(f"{path} has a row group over the limit of 4 GiB. Write it with smaller row groups.")
    starts = [0, *accumulate(group.num_rows for group in groups)]
    for number, value in read_file(path, options):
        group = bisect_right(starts, number - 1) - 1
        place = {"file": file, "row_group": group, "row": number - 1 - starts[group]}
        yield RawRow(f"{path}, row {number}", cells_of(value, folder, place), (file, group))


def _described_cells(name: str, content: bytes) -> dict[str, Any]:
    """Of a sample's JSON member. The other members are its media, whatever files this one names."""
    value = parse_json(content.decode("utf-8-sig"))
    if not isinstance(value, dict):
        raise BadRowError(f"{name} is no JSON object")
    named = {plain_name(key): cell for key, cell in value.items()}
    return {column: cell for column, cell in named.items() if column not in (*IMAGE_COLUMNS, *VIDEO_COLUMNS)}


def shard_cells(members: list[Member], rules: ShardRules) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    images = []
    for member in mapped_members(members, rules):
        ending = member.field
        extent = member.extent
        numbered = _IMAGE_MEMBER.fullmatch(ending)
        suffix = f".{ending}"
        is_video = ending == "video" or suffix.endswith(media.VIDEO_SUFFIXES)
        is_text = ending in ("json", "txt")
        column = ending.partition(".")[0]
        is_of_edit = column in edits.TARGET_COLUMNS or bool(edits.reference_columns([column]))
        if not (
            is_text
            or is_video
            or numbered
            or (is_of_edit and column == ending)
            or suffix.endswith(media.IMAGE_SUFFIXES)
        ):
            raise BadRowError(f"{member.name} is no JSON, text, image or video, and nothing else is decoded")
        limit = MAX_ROW_SIZE if is_text else MAX_MEDIA_SIZE
        if extent.size > limit:
            raise BadRowError(f"{member.name} is over the limit of {limit >> 20:,} MiB")
        place = {"file": str(extent.path.absolute()), "start": extent.start, "size": extent.size}
        content = member.read()
        if is_video:
            cells.setdefault("video", []).append(RowPicture(place, content))
        elif is_of_edit:
            cells[column] = [RowPicture(place, content)]
        elif not is_text:
            images.append((int(numbered[1] or 0) if numbered else 0, RowPicture(place, content)))
        elif ending == "txt":
            cells["caption"] = content.decode("utf-8-sig").strip()
        else:
            cells = _described_cells(member.name, content) | cells
    count = cells.pop("image_count", len(images))
    if count != len(images):
        raise BadRowError(f"has image_count={count}, but {len(images)} images")
    return cells | {"image": [picture for _, picture in sorted(images, key=lambda pair: pair[0])]}


def _shard_rows(file: File) -> Iterator[RawRow]:
    for number, members in shard_samples(file.path, file.rules):
        origin = f"{file.path}, row {number}"
        try:
            yield RawRow(origin, shard_cells(members, file.rules))
        except BadRowError as error:
            yield RawRow(origin, error)
        except UnicodeDecodeError:
            yield RawRow(origin, BadRowError("has text that is not UTF-8"))


def captioned_image(path: Path, options: ReadOptions) -> dict[str, Any] | BadRowError:
    caption = path.with_suffix(".txt")
    if not caption.is_file():
        return BadRowError(f"has no caption; write it in {caption.name}")
    if caption.stat().st_size > MAX_ROW_SIZE:
        return BadRowError(f"has a caption larger than {MAX_ROW_SIZE_TEXT}")
    text = "".join(text_chunks(caption, options)).replace("\r\n", "\n").replace("\r", "\n")
    return {"image": [_file_picture(path)], "caption": text.strip()}


def read_rows(file: File, images: Path | None, options: ReadOptions) -> Iterator[RawRow]:
    """Damage to the file as a whole ends it with one bad row. Paths are relative to `images`, or to the file."""
    path = file.path
    folder = images or path.parent
    try:
        if is_image(path):
            yield RawRow(str(path), captioned_image(path, options))
        elif path.suffix.lower() == ".tar":
            yield from _shard_rows(file)
        elif path.suffix.lower() == ".parquet":
            yield from _parquet_rows(path, folder, options)
        else:
            for number, value in read_file(path, options):
                yield RawRow(origin_of(file.place, number), cells_of(value, folder, None))
    except (DamagedShardError, StoreError):
        raise
    except (DataError, OSError, UnicodeError, tarfile.TarError, pa.ArrowException) as error:
        raise_if_passing(error, path)
        reason = str(error).removesuffix(".")
        options.notify(f"the rest of {path.name} is skipped, and counts as one bad row: {reason}")
        yield RawRow(str(path), BadRowError(f"the rest of the file cannot be read ({reason})"))


def _extent(place: Place) -> bytes:
    content = Media("image", Extent(data_path(place["file"]), place["start"], place["size"])).source()
    assert isinstance(content, bytes)
    return content


class Fetcher:
    """Reads a place again. Keeps two row groups: the current one, and the last for samples that were buffered."""

    def __init__(self) -> None:
        self._column = lru_cache(2)(self._read_column)

    @staticmethod
    def _read_column(path: str, group: int, column: str) -> Any:
        with pq.ParquetFile(path) as file:
            return file.read_row_group(group, columns=[column]).column(0)

    def __call__(self, place: Place) -> media.Source:
        """Of a record, which also has the `digest` of what was there."""
        source = self._source(place)
        try:
            digest = (media.digest if "frames" in place else media.picture_digest)(source).hex()
        except OSError as error:
            raise BadRowError(f"has {place['file']}, which cannot be read: {error.strerror}") from None
        if digest != place["digest"]:
            raise BadRowError(f"has other content in {place['file']}")
        return source

    def _source(self, place: Place) -> media.Source:
        if "base64" in place:
            return base64.b64decode(place["base64"])
        if "start" in place:
            return _extent(place)
        if "row_group" not in place:
            return data_path(place["file"])
        try:
            cell = self._column(place["file"], place["row_group"], place["column"])[place["row"]].as_py()
            item = cell[place["item"]] if isinstance(cell, list) else cell
            return bytes(item["bytes"] if isinstance(item, dict) else item)
        except (OSError, LookupError, TypeError, pa.ArrowException) as error:
            raise BadRowError(f"is no longer in its file ({error})") from None
