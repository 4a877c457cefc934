"""Writes a source as an Energon dataset: tar files of one JSON record per sample, and its media as they are."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.checksums import checksum
from bridge.data import cache, media, media_index
from bridge.data.attachments import Media, as_parts
from bridge.data.config import DataConfig, SourceConfig, as_list
from bridge.data.fitting import media_of
from bridge.data.formats.shards import MAX_MEDIA_SIZE, MAX_MEDIA_SIZE_TEXT, SUFFIXES
from bridge.data.indexing.blocks import BlockWriter, Fields
from bridge.data.indexing.table import RowTable
from bridge.data.media_settings import as_fields
from bridge.data.messages import Message
from bridge.data.record_indexer import RecordIndexer, ScannedRow, in_runs
from bridge.data.records import Chat, Document, Preference, Record, as_row
from bridge.data.rows import BadRowError
from bridge.data.scan import LISTED_BAD_ROWS, Findings, bad_rows_error
from bridge.data.shard_writing import Members, NumberedSamples, require_new, write_dataset, write_metadata
from bridge.data.sources import Part, expand_sources, find_parts
from bridge.data.workers import worker_count
from bridge.errors import ConfigError
from bridge.settings import user_path

__all__ = ["ROWS_PER_SHARD", "prepare", "write_dataset", "write_metadata"]

ROWS_PER_SHARD = 10_000
_USED_SETTINGS = {"train", "validation", "columns", "encoding", "max_bad_rows", "workers", "media_root", "decode_media"}
# Part of the cache key: raise it with any change to what a row becomes.
_INDEX_VERSION = 1

type _Files = dict[str, Media]
"""A sample's media, by the end of their names in the shard."""


def _as_json(row: dict[str, Any]) -> bytes:
    try:
        return json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise BadRowError("holds invalid Unicode: stray bytes or half a surrogate pair") from None


def _member_name(number: int, item: Media, decode: bool) -> str:
    """Also checks the item. Decoders go by content, so a suffix need only tell the kind."""
    source = item.source()
    if item.kind == "audio":
        media.probe_audio(source, item.excerpt)
    elif item.kind == "video":
        video = media.probe_video(source)
        if decode:
            media.read_frames(source, [video.frames - 1])
    elif decode:
        media.read_image(source)
    else:
        media.probe_image(source)
    if (len(source) if isinstance(source, bytes) else source.stat().st_size) > MAX_MEDIA_SIZE:
        raise BadRowError(f"has {media.describe(source)}, larger than {MAX_MEDIA_SIZE_TEXT}")
    own = "" if isinstance(source, bytes) else source.suffix.lower()
    return f"{number}{own if own in SUFFIXES[item.kind] else SUFFIXES[item.kind][0]}"


def _with_media(record: Record, decode: bool) -> tuple[Record, _Files]:
    """The record with the names of members in place of its media, and those members."""
    if isinstance(record, Document):
        return record, {}
    chat = record if isinstance(record, Chat) else record.prompt
    items = iter(chat.media)
    files: _Files = {}

    def stored(kind: str) -> dict[str, Any]:
        item = next(items)
        names = [_member_name(len(files) + number, file, decode) for number, file in enumerate(item.files)]
        files.update(zip(names, item.files, strict=True))
        return {
            "type": kind,
            "path": names if item.is_frame_list else names[0],
            **as_fields(item.excerpt, item.options),
        }

    def typed(message: Message) -> Message:
        """In typed parts, no text is a marker."""
        if not isinstance(message["content"], str):
            return message
        parts = as_parts(message["content"])
        return message | {"content": [part if "text" in part else stored(part["type"]) for part in parts]}

    chat = Chat(list(map(typed, chat.messages)), chat.tools)
    if isinstance(record, Preference):
        sides = (list(map(typed, side)) for side in (record.chosen, record.rejected))
        return Preference(chat, *sides), files
    return chat, files


class MemberIndexer(RecordIndexer):
    """A sample's record has a line with the places of its media, a line with its JSON, and any embedded media."""

    columns: Fields = []  # noqa: RUF012

    @property
    def identity(self) -> Any:
        return ["members", _INDEX_VERSION, self.reading_identity, self.config.decode_media]

    def add(self, part: Part, rows: Sequence[ScannedRow], block: BlockWriter) -> None:
        for row in rows:
            reading = self.read(part, row)
            if isinstance(reading, BadRowError):
                block.refuse(row.number, reading)
                continue
            paths = list(media_index.files_of(media_of(reading.record)))
            block.watch(paths)
            try:
                stored = self._stored(reading.record)
            except BadRowError as error:
                block.refuse(row.number, error)
                continue
            block.accept()
            block.unused.add(**vars(reading.leftovers))
            states = [cache.file_state(str(path)) for path in paths]
            block.add_sample(row.number, (), stored, checksum(stored, repr(states).encode()))

    def _stored(self, record: Record) -> bytes:
        record, files = _with_media(record, self.config.decode_media) if self.has_media else (record, {})
        embedded = bytearray()
        places = {name: [file.kind, media_index.place_of(file, embedded)] for name, file in files.items()}
        return b"\n".join([json.dumps(places).encode(), _as_json(as_row(record)), embedded])


def _members(table: RowTable[Part], row: int) -> Members:
    places, described, embedded = table.record(row).split(b"\n", 2)
    members: dict[str, bytes | Media] = {"json": described}
    for name, (kind, place) in json.loads(places).items():
        members[name] = Media(kind, media_index.location_at(place, embedded))
    return members


def _parts(sources: list[SourceConfig], validation: bool, with_media: bool, notices: list[str]) -> list[Part]:
    sources = expand_sources(sources, validation=validation)
    if any(source.weight for source in sources):
        raise ConfigError("Weights apply when training. Prepare each source on its own, then mix them.")
    parts = []
    for source in sources:
        parts += find_parts(source, validation=validation, notices=notices, captions=with_media)
    return in_runs(parts)


def prepare(
    config: DataConfig, output: Path, rows_per_shard: int = ROWS_PER_SHARD, with_media: bool = False
) -> Findings:
    """Shards `config.train` and `config.validation`. The rows are checked first, into an index that is then deleted."""
    unused = config.model_dump(exclude_defaults=True).keys() - _USED_SETTINGS
    if unused:
        raise ConfigError(f"data.{min(unused)} applies when training: shards hold rows as they are, not tokens.")
    require_new(user_path(output))
    indexer = MemberIndexer(config, with_media)
    findings = Findings()
    tables = {}
    for split, sources in (("train", config.train), ("val", config.validation)):
        if not sources:
            continue
        parts = _parts(as_list(sources), split == "val", with_media, findings.notices)
        tables[split] = RowTable(parts, indexer, config.max_bad_rows)
        found = tables[split].findings
        findings.rows += found.rows
        findings.bad_rows += found.bad_rows
        findings.bad_examples = (findings.bad_examples + found.bad_examples)[:LISTED_BAD_ROWS]
        findings.notices += found.notices
        if findings.bad_rows > config.max_bad_rows:
            raise bad_rows_error(findings.bad_examples, config.max_bad_rows)

    splits = {split: NumberedSamples(partial(_members, table), _digests(table)) for split, table in tables.items()}
    write_dataset(output, splits, rows_per_shard, worker_count(config))
    for table in tables.values():
        table.remove()
    return findings


def _digests(table: RowTable[Part]) -> NDArray[np.uint64]:
    """Media are known by their places alone, so the state of each part counts too."""
    of_parts = np.array([checksum(json.dumps(part.identity).encode()) for part in table.parts], np.uint64)
    return table.entries["digest"] ^ of_parts[table.entries["part"]]
