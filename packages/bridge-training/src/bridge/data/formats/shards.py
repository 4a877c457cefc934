"""WebDataset tar files. Only JSON, text and media members are read, so a shard cannot run code."""

import json
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

from bridge.data.attachments import MEMBERS, Extent, Kind, Media
from bridge.data.energon.rules import NO_RULES, MappedField, ShardRules
from bridge.data.formats.shard_checksums import open_shard
from bridge.data.json_values import parse_json
from bridge.data.media import AUDIO_SUFFIXES, IMAGE_SUFFIXES, VIDEO_SUFFIXES
from bridge.data.rows import MAX_ROW_SIZE, MAX_ROW_SIZE_TEXT, BadRowError, ReadOptions, Row
from bridge.errors import DataError

MANIFEST = "bridge.json"
SHARD_FORMAT = 1
MAX_MEDIA_SIZE = 2 << 30
MAX_MEDIA_SIZE_TEXT = "the limit of 2 GiB for one member of a shard"
SUFFIXES: dict[Kind, tuple[str, ...]] = {"image": IMAGE_SUFFIXES, "video": VIDEO_SUFFIXES, "audio": AUDIO_SUFFIXES}
_MAPPED_TEXT_TYPES = ("txt", "text", "transcript", "cls")
_ABSENT = object()


@dataclass(frozen=True)
class Member:
    """One file of a sample."""

    name: str
    key: str
    """Its sample's: the name up to the first dot."""
    field: str
    """What follows the first dot of its name, in lower case."""
    extent: Extent
    read: Callable[[], bytes]
    """Works for as long as the shard is open."""

    @property
    def file_type(self) -> str:
        return self.field.rpartition(".")[2]


class ShardSample(NamedTuple):
    number: int
    """Its position in the shard, from 1. Excluded samples count."""
    members: list[Member]


def _key_and_field(header: tarfile.TarInfo) -> tuple[str, str]:
    folder, slash, name = header.name.rpartition("/")
    stem, _, field = name.partition(".")
    return folder + slash + stem, field.lower()


def _headers(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    for header in iter(archive.next, None):
        archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
        if header.isfile() and not header.name.rpartition("/")[2].startswith("."):
            yield header


def _content(file: IO[bytes], header: tarfile.TarInfo) -> bytes:
    file.seek(header.offset_data)
    content = file.read(header.size)
    if len(content) < header.size:
        raise tarfile.ReadError("unexpected end of data")
    return content


def samples_of_archive(
    archive: tarfile.TarFile, path: Path, rules: ShardRules, start: int = 0
) -> Iterator[ShardSample]:
    """`archive` holds the bytes of the shard at `path` from `start` on."""
    file: Any = archive.fileobj
    by_key = groupby(_headers(archive), key=lambda header: _key_and_field(header)[0])
    for number, (key, headers) in enumerate(by_key, 1):
        if key in rules.excluded:
            continue
        members = []
        for header in headers:
            extent = Extent(path, start + header.offset_data, header.size)
            _, field = _key_and_field(header)
            members.append(Member(header.name, key, field, extent, partial(_content, file, header)))
        yield ShardSample(number, members)
    # tarfile takes a cut or damaged header for the end of the archive.
    file.seek(archive.offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise DataError(f"{path} is cut short or damaged at byte {start + archive.offset:,}.")


def shard_samples(path: Path, rules: ShardRules = NO_RULES) -> Iterator[ShardSample]:
    """All but the excluded ones, once the shard has matched any checksum. `mapped_members` applies the field map."""
    with open_shard(path) as archive:
        yield from samples_of_archive(archive, path, rules)


def _text_of(member: Member) -> str:
    if member.extent.size > MAX_ROW_SIZE:
        raise BadRowError(f"{member.name} is larger than {MAX_ROW_SIZE_TEXT}")
    try:
        return member.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadRowError(f"{member.name} is not UTF-8") from None


def _within(value: Any, keys: tuple[str, ...]) -> Any:
    for key in keys:
        try:
            value = value[int(key)] if isinstance(value, list) else value[key]
        except (LookupError, TypeError, ValueError):
            return _ABSENT
    return value


def _mapped_value(field: MappedField, members: dict[str, Member]) -> Any:
    """A plain value, or the `Member` itself if that is neither JSON nor text."""
    for name, keys in field.choices:
        member = members.get(name)
        if member is None:
            continue
        value: Any = member
        if member.file_type == "json":
            value = parse_json(_text_of(member))
        elif member.file_type in _MAPPED_TEXT_TYPES:
            value = _text_of(member)
        value = _within(value, keys)
        if value is not _ABSENT:
            return value
    raise BadRowError(f"lacks {field.spelling}, which the dataset's field_map names; it has {', '.join(members)}")


def mapped_members(members: list[Member], rules: ShardRules) -> list[Member]:
    """What the field map keeps of a sample: its media under their new names, and one JSON object of all else."""
    if not rules.field_map:
        return members
    by_field = {member.field: member for member in members}
    mapped = []
    columns = {}
    for field in rules.field_map:
        value = _mapped_value(field, by_field)
        if isinstance(value, Member):
            has_type = any(value.name.lower().endswith(suffixes) for suffixes in SUFFIXES.values())
            mapped.append(replace(value, field=f"{field.column}.{value.file_type}" if has_type else field.column))
        else:
            columns[field.column] = value
    content = json.dumps(columns).encode()
    nowhere = replace(members[0].extent, size=0)
    return [Member("its field_map", members[0].key, "json", nowhere, lambda: content), *mapped]


def _columns_of(member: Member) -> dict[str, Any]:
    column = member.field.rpartition(".")[0]
    if member.file_type not in ("json", "txt"):
        raise BadRowError(f"{member.name} is neither JSON nor text, and nothing else in a shard is decoded")
    if member.file_type == "txt":
        return {column or "text": _text_of(member)}
    value = parse_json(_text_of(member))
    return value if isinstance(value, dict) and not column else {column or "messages": value}


def _media_of(member: Member) -> Media | None:
    kind = next((kind for kind, suffixes in SUFFIXES.items() if member.name.lower().endswith(suffixes)), None)
    if kind and member.extent.size > MAX_MEDIA_SIZE:
        raise BadRowError(f"{member.name} is larger than {MAX_MEDIA_SIZE_TEXT}")
    return Media(kind, member.extent) if kind else None


def row_of_members(members: list[Member], rules: ShardRules, with_media: bool) -> dict[str, Any]:
    row: dict[str, Any] = {MEMBERS: {}} if with_media else {}
    for member in mapped_members(members, rules):
        media = _media_of(member) if with_media else None
        if media:
            name = member.name.rpartition("/")[2].lower()
            if name in row[MEMBERS]:
                raise BadRowError(f"{member.name} appears twice")
            row[MEMBERS][name] = media
            continue
        columns = _columns_of(member)
        repeated = row.keys() & columns.keys()
        if repeated:
            raise BadRowError(f"{member.name} repeats the column {min(repeated)!r}")
        row |= columns
    return row


def read_tar(path: Path, options: ReadOptions, rules: ShardRules = NO_RULES) -> Iterator[Row]:
    try:
        for number, members in shard_samples(path, rules):
            try:
                yield Row(number, row_of_members(members, rules, options.media))
            except BadRowError as error:
                yield Row(number, error)
    except (OSError, UnicodeError, tarfile.TarError) as error:
        raise DataError(f"{path} cannot be read: {error}") from None
