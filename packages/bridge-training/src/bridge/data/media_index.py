"""What an index keeps of each row's media. Files stay where they are; embedded bytes are copied once."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from bridge.data.attachments import KINDS, Extent, Media
from bridge.data.encoder import MediaSpan
from bridge.data.held_file import HeldFile
from bridge.errors import DataError

_FILES = ("media_entries", "media", "embedded", "watched")
_ENTRY = np.dtype([("start", "<i8"), ("size", "<i8"), *((kind, "<i4") for kind in KINDS)])


def content_digest(media: Iterable[Media]) -> bytes:
    """The same for a file, a shard's member and embedded bytes."""
    digests = []
    for source in (item.source() for item in media):
        if isinstance(source, bytes):
            digests.append(hashlib.sha256(source).digest())
        else:
            with source.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").digest())
    return b"".join(digests)


def _state(path: str) -> list[Any]:
    try:
        stat = Path(path).stat()
    except OSError:
        return [path]
    return [path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def is_current(folder: Path) -> bool:
    """Whether every file that the rows named, found or not, is as it was."""
    with (folder / "watched").open("rb") as lines:
        return all(_state(state[0]) == state for state in map(json.loads, lines))


class MediaWriter:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}

    def watch(self, media: Iterable[Media]) -> None:
        """Safe to call from several threads."""
        paths = (str(item.location.absolute()) for item in media if isinstance(item.location, Path))
        self._files["watched"].write("".join(json.dumps(_state(path)) + "\n" for path in paths).encode())

    def _place(self, location: Path | bytes | Extent) -> list[Any]:
        if isinstance(location, Path):
            return [str(location.absolute()), *_state(str(location))[1:2]]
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
        if _state(path)[1:2] != list(numbers):
            raise DataError(f"{path} has changed or gone since the run began. Restore it, and start the run again.")
        return Path(path)

    def __getitem__(self, row: int) -> tuple[MediaSpan, ...]:
        offset, size, *_ = self.entries[row].tolist()
        described = json.loads(self._held["media"].read(offset, size))
        return tuple(MediaSpan(Media(kind, self._location(*at)), start, stop) for kind, start, stop, *at in described)
