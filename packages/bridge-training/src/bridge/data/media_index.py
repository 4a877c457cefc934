"""What an index keeps of each row's media. Files stay where they are; embedded bytes are copied once."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from bridge.data.attachments import KINDS, Extent, Media
from bridge.data.cache import WATCHED, file_state, watch
from bridge.data.encoder import MediaSpan
from bridge.data.held_file import HeldFile
from bridge.data.media import digest
from bridge.errors import DataError

_FILES = ("media_entries", "media", "embedded", WATCHED)
_ENTRY = np.dtype([("start", "<i8"), ("size", "<i8"), *((kind, "<i4") for kind in KINDS)])


def content_digest(media: Iterable[Media]) -> bytes:
    """The same for a file, a shard's member and embedded bytes."""
    return b"".join(digest(item.source()) for item in media)


class MediaWriter:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}

    def watch(self, media: Iterable[Media]) -> None:
        """Safe to call from several threads."""
        watch(self._files[WATCHED], (item.location for item in media if isinstance(item.location, Path)))

    def _place(self, location: Path | bytes | Extent) -> list[Any]:
        if isinstance(location, Path):
            return [str(location.absolute()), *file_state(str(location))[1:2]]
        if isinstance(location, Extent):
            return [str(location.path.absolute()), location.start, location.size]
        return ["embedded", self._files["embedded"].tell(), self._files["embedded"].write(location)]

    def add(self, spans: Iterable[MediaSpan]) -> None:
        described: list[Any] = [
            [span.media.kind, span.start, span.stop, *self._place(span.media.location)] for span in spans
        ]
        tokens = [sum(stop - start for of, start, stop, *_ in described if of == kind) for kind in KINDS]
        start, size = self._files["media"].tell(), self._files["media"].write(json.dumps(described).encode())
        self._files["media_entries"].write(np.array((start, size, *tokens), _ENTRY).data)


class MediaReader:
    def __init__(self, folder: Path) -> None:
        self._folder, entries = folder, folder / "media_entries"
        self.entries = np.memmap(entries, _ENTRY, "r") if entries.stat().st_size else np.empty(0, _ENTRY)
        # Held open, since another run builds the index anew when a file changes.
        self._held = {name: HeldFile(folder / name) for name in ("media", "embedded")}

    def _location(self, path: str, *numbers: int) -> Path | Extent:
        if len(numbers) == 2:
            return Extent(self._folder / path, numbers[0], numbers[1], self._held.get(path))
        if file_state(path)[1:2] != list(numbers):
            raise DataError(f"{path} has changed or gone since the run began. Restore it, and start the run again.")
        return Path(path)

    def __getitem__(self, row: int) -> tuple[MediaSpan, ...]:
        offset, size, *_ = self.entries[row].tolist()
        described = json.loads(self._held["media"].read(offset, size))
        return tuple(MediaSpan(Media(kind, self._location(*at)), start, stop) for kind, start, stop, *at in described)
