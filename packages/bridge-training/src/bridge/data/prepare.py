"""Writes a source as an Energon dataset: tar files of one JSON record per sample, and its media as they are."""

import contextlib
import io
import json
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from bridge.data import media
from bridge.data.attachments import Media, as_parts
from bridge.data.config import DataConfig, SourceConfig, as_list
from bridge.data.formats.shard_checksums import write_checksums
from bridge.data.formats.shards import (
    ENERGON_FOLDER,
    MANIFEST,
    MAX_MEDIA_SIZE,
    MAX_MEDIA_SIZE_TEXT,
    SHARD_FORMAT,
    SUFFIXES,
)
from bridge.data.media_settings import as_fields
from bridge.data.messages import Message
from bridge.data.records import Chat, Document, Preference, Record, as_row
from bridge.data.rows import BadRowError
from bridge.data.scan import Findings, scan, worker_count
from bridge.data.sources import find_parts
from bridge.errors import ConfigError, DataError
from bridge.settings import user_path

ROWS_PER_SHARD = 10_000
_USED_SETTINGS = {"train", "validation", "columns", "encoding", "max_bad_rows", "workers", "media_root"}

type Members = Mapping[str, bytes | Media]
"""One sample's files, by the end of their names."""


def _as_json(row: dict[str, Any]) -> bytes:
    try:
        return json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise BadRowError("holds invalid Unicode: stray bytes or half a surrogate pair") from None


def _text_members(record: Record) -> Members:
    return {"json": _as_json(as_row(record))}


def _member_name(number: int, item: Media) -> str:
    """Also checks the item. Decoders go by content, so a suffix need only tell the kind."""
    source = item.source()
    if item.kind == "audio":
        media.probe_audio(source, item.excerpt)
    else:
        (media.read_image if item.kind == "image" else media.probe_video)(source)
    if (len(source) if isinstance(source, bytes) else source.stat().st_size) > MAX_MEDIA_SIZE:
        raise BadRowError(f"has {media.describe(source)}, larger than {MAX_MEDIA_SIZE_TEXT}")
    own = "" if isinstance(source, bytes) else source.suffix.lower()
    return f"{number}{own if own in SUFFIXES[item.kind] else SUFFIXES[item.kind][0]}"


def _media_members(record: Record) -> Members:
    if isinstance(record, Document):
        return _text_members(record)
    chat = record if isinstance(record, Chat) else record.prompt
    items = iter(chat.media)
    files: dict[str, Media] = {}

    def stored(kind: str) -> dict[str, Any]:
        item = next(items)
        names = [_member_name(len(files) + number, file) for number, file in enumerate(item.files)]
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
        return {"json": _as_json(as_row(Preference(chat, *sides))), **files}
    return {"json": _as_json(as_row(chat)), **files}


def _add(archive: tarfile.TarFile, name: str, content: bytes | Media) -> None:
    source = content.source() if isinstance(content, Media) else content
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        member = tarfile.TarInfo(name)
        member.size = file.seek(0, io.SEEK_END)
        file.seek(0)
        archive.addfile(member, file)


def _write_shards(folder: Path, split: str, samples: Iterator[Members], rows_per_shard: int) -> list[str]:
    names: list[str] = []
    keys = count()
    for first in samples:
        names.append(f"{split}-{len(names):06d}.tar")
        with tarfile.open(folder / names[-1], "w") as archive:
            for sample in chain([first], islice(samples, rows_per_shard - 1)):
                key = f"{split}-{next(keys):012d}"
                for ending, content in sample.items():
                    _add(archive, f"{key}.{ending}", content)
    return names


def write_metadata(folder: Path, shards: list[str], workers: int) -> None:
    from megatron.energon.flavors import BaseWebdatasetFactory

    splits = [("train", r"train-.*"), ("val", r"val-.*")]
    splits = [(name, pattern) for name, pattern in splits if any(shard.startswith(name) for shard in shards)]
    with contextlib.redirect_stdout(io.StringIO()):
        BaseWebdatasetFactory.prepare_dataset(folder, shards, split_parts_patterns=splits, workers=workers)
    (folder / ENERGON_FOLDER / "dataset.yaml").write_text("__module__: megatron.energon\n__class__: CrudeWebdataset\n")
    (folder / ENERGON_FOLDER / MANIFEST).write_text(json.dumps({"format": SHARD_FORMAT}))
    write_checksums(folder, [folder / ENERGON_FOLDER / MANIFEST, *(folder / name for name in shards)])


def write_dataset(output: Path, splits: Mapping[str, Iterable[Members]], rows_per_shard: int, workers: int) -> None:
    """Shards the samples of `train` and `val`. `output` appears only once it is complete."""
    output = user_path(output)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise DataError(f"{output} already exists. Choose a new folder.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}.partial-", dir=output.parent) as scratch:
            (folder := Path(scratch).resolve() / "dataset").mkdir()
            shards: list[str] = []
            for split, samples in splits.items():
                if not (written := _write_shards(folder, split, iter(samples), rows_per_shard)):
                    raise DataError(f"data.{'validation' if split == 'val' else split} has no usable row.")
                shards += written
            write_metadata(folder, shards, min(workers, len(shards)))
            folder.rename(output)
    except OSError as error:
        raise DataError(f"Cannot write {output}: {error}.") from None


def prepare(
    config: DataConfig, output: Path, rows_per_shard: int = ROWS_PER_SHARD, with_media: bool = False
) -> Findings:
    """Shards `config.train` and `config.validation`."""
    if unused := config.model_dump(exclude_defaults=True).keys() - _USED_SETTINGS:
        raise ConfigError(f"data.{min(unused)} applies when training: shards hold rows as they are, not tokens.")
    findings, convert = Findings(), _media_members if with_media else _text_members

    def samples(split: str, sources: list[SourceConfig]) -> Iterator[Members]:
        if any(source.weight for source in sources):
            raise ConfigError("Weights apply when training. Prepare each source on its own, then mix them.")
        parts = [
            p
            for s in sources
            for p in find_parts(s, validation=split == "val", notices=findings.notices, captions=with_media)
        ]
        yield from (sample for *_, sample in scan(parts, config, convert, findings, config.max_bad_rows, with_media))

    given = {"train": as_list(config.train), "val": as_list(config.validation)}
    splits = {split: samples(split, sources) for split, sources in given.items() if sources}
    write_dataset(output, splits, rows_per_shard, worker_count(config))
    return findings
