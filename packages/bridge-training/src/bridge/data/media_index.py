"""What an index keeps of each row's media. Files stay where they are; embedded bytes are copied once."""

import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from bridge.checksums import checksum
from bridge.data.attachments import KINDS, Extent, Media
from bridge.data.cache import WATCHED, damaged, watch
from bridge.data.encoder import MediaSpan, Sequence
from bridge.data.held_file import HeldFile, read_entries
from bridge.data.media import digest
from bridge.data.media_settings import as_fields, excerpt_of, options_of
from bridge.data.rows import BadRowError
from bridge.errors import DataError, some_of

CHECKED_BY_ROW = ("media", "embedded")
_FILES = ("media_entries", "media", "embedded", WATCHED)
_ENTRY = np.dtype([("start", "<i8"), ("size", "<i8"), ("checksum", "<u8"), *((kind, "<i4") for kind in KINDS)])


def _content_digest(item: Media) -> bytes:
    if not item.is_frame_list:
        return digest(item.source())
    return digest(b"".join(map(_content_digest, item.files)))


def content_digests(media: Iterable[Media]) -> dict[Media, bytes]:
    """The same for a file, a shard's member and embedded bytes."""
    return {item: _content_digest(item) for item in media}


def fingerprint(media: Iterable[Media], digests: Mapping[Media, bytes]) -> bytes:
    """What a row's tokens do not tell of its media: their content, and where an excerpt starts."""
    return b"".join(
        digests[item] + (repr(item.excerpt.start).encode() if item.excerpt.start else b"") for item in media
    )


class MediaWriter:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}

    def watch(self, media: Iterable[Media]) -> None:
        """Safe to call from several threads."""
        locations = (file.location for item in media for file in item.files)
        watch(self._files[WATCHED], (location for location in locations if isinstance(location, Path)))

    def _place(self, file: Media) -> list[Any]:
        location = file.location
        if isinstance(location, Path):
            return [str(location.absolute())]
        if isinstance(location, Extent):
            return [str(location.path.absolute()), location.start, location.size]
        assert isinstance(location, bytes)
        return ["embedded", self._files["embedded"].tell(), self._files["embedded"].write(location)]

    def _described(self, item: Media, content: bytes) -> dict[str, Any]:
        return {
            "kind": item.kind,
            "digest": content.hex(),
            "places": [self._place(file) for file in item.files],
            "is_frame_list": item.is_frame_list,
            "settings": as_fields(item.excerpt, item.options),
        }

    def add(self, sequences: list[Sequence], digests: Mapping[Media, bytes]) -> None:
        """The two sequences of a pair have the same items, perhaps in other places."""
        spans = [span for sequence in sequences for span in sequence.media]
        numbers = {item: number for number, item in enumerate(dict.fromkeys(span.media for span in spans))}
        items = [self._described(item, digests[item]) for item in numbers]
        places = [[(numbers[item], start, stop) for item, start, stop in sequence.media] for sequence in sequences]
        tokens = [sum(stop - start for item, start, stop in spans if item.kind == kind) for kind in KINDS]
        record = json.dumps([items, places]).encode()
        entry = self._files["media"].tell(), len(record), checksum(record), *tokens
        self._files["media"].write(record)
        self._files["media_entries"].write(np.array(entry, _ENTRY).data)


class MediaReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.entries = read_entries(folder / "media_entries", _ENTRY)
        # Held open, since another run builds the index anew when a file changes.
        self._held = {name: HeldFile(folder / name) for name in CHECKED_BY_ROW}

    def _location(self, path: str, *extent: int) -> Path | Extent:
        return Extent(self._folder / path, extent[0], extent[1], self._held.get(path)) if extent else Path(path)

    def _item(self, described: dict[str, Any]) -> Media:
        """Reads the item to see that it is what was indexed. Its decoder then finds it in the page cache."""
        kind = described["kind"]
        locations = [self._location(*place) for place in described["places"]]
        frames = tuple(Media("image", location) for location in locations)
        settings = described["settings"]
        location = frames if described["is_frame_list"] else locations[0]
        item = Media(kind, location, excerpt_of(settings), options_of(kind, settings))
        with suppress(OSError, BadRowError):
            if _content_digest(item).hex() == described["digest"]:
                return item
        paths = dict.fromkeys(place[0] for place in described["places"] if place[0] not in self._held)
        if not paths:
            raise damaged(self._folder)
        changed = f"One of {some_of(paths)}" if len(paths) > 1 else next(iter(paths))
        raise DataError(f"{changed} has changed or gone since the run began. Restore it, and start the run again.")

    def __getitem__(self, row: int) -> list[tuple[MediaSpan, ...]]:
        """The spans of each of the row's sequences."""
        offset, size, expected, *_ = self.entries[row].tolist()
        record = self._held["media"].read(offset, size)
        if checksum(record) != expected:
            raise damaged(self._folder)
        described, places = json.loads(record)
        items = list(map(self._item, described))
        return [tuple(MediaSpan(items[number], start, stop) for number, start, stop in own) for own in places]
