"""What an index keeps of each row's media. Files stay where they are; embedded bytes are copied once."""

import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from bridge.checksums import checksum
from bridge.data.attachments import KINDS, Extent, Kind, Media
from bridge.data.cache import WATCHED, damaged, watch
from bridge.data.encoder import MediaSpan
from bridge.data.held_file import HeldFile, read_entries
from bridge.data.media import digest
from bridge.data.rows import BadRowError
from bridge.errors import DataError

CHECKED_BY_ROW = ("media", "embedded")
_FILES = ("media_entries", "media", "embedded", WATCHED)
_ENTRY = np.dtype([("start", "<i8"), ("size", "<i8"), ("checksum", "<u8"), *((kind, "<i4") for kind in KINDS)])


def content_digests(media: Iterable[Media]) -> dict[Media, bytes]:
    """The same for a file, a shard's member and embedded bytes."""
    return {item: digest(item.source()) for item in media}


class MediaWriter:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}

    def watch(self, media: Iterable[Media]) -> None:
        """Safe to call from several threads."""
        watch(self._files[WATCHED], (item.location for item in media if isinstance(item.location, Path)))

    def _place(self, location: Path | bytes | Extent) -> list[Any]:
        if isinstance(location, Path):
            return [str(location.absolute())]
        if isinstance(location, Extent):
            return [str(location.path.absolute()), location.start, location.size]
        return ["embedded", self._files["embedded"].tell(), self._files["embedded"].write(location)]

    def add(self, spans: Iterable[MediaSpan], digests: Mapping[Media, bytes]) -> None:
        described: list[Any] = [
            [span.media.kind, span.start, span.stop, digests[span.media].hex(), *self._place(span.media.location)]
            for span in spans
        ]
        tokens = [sum(stop - start for of, start, stop, *_ in described if of == kind) for kind in KINDS]
        record = json.dumps(described).encode()
        entry = self._files["media"].tell(), len(record), checksum(record), *tokens
        self._files["media"].write(record)
        self._files["media_entries"].write(np.array(entry, _ENTRY).data)


class MediaReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.entries = read_entries(folder / "media_entries", _ENTRY)
        # Held open, since another run builds the index anew when a file changes.
        self._held = {name: HeldFile(folder / name) for name in CHECKED_BY_ROW}

    def _item(self, kind: Kind, expected: str, path: str, *extent: int) -> Media:
        """Reads the item to see that it is what was indexed. Its decoder then finds it in the page cache."""
        location = Extent(self._folder / path, extent[0], extent[1], self._held.get(path)) if extent else Path(path)
        item = Media(kind, location)
        with suppress(OSError, BadRowError):
            if digest(item.source()).hex() == expected:
                return item
        if path in self._held:
            raise damaged(self._folder)
        raise DataError(f"{path} has changed or gone since the run began. Restore it, and start the run again.")

    def __getitem__(self, row: int) -> tuple[MediaSpan, ...]:
        offset, size, expected, *_ = self.entries[row].tolist()
        record = self._held["media"].read(offset, size)
        if checksum(record) != expected:
            raise damaged(self._folder)
        return tuple(MediaSpan(self._item(kind, *at), start, stop) for kind, start, stop, *at in json.loads(record))
