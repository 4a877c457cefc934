"""Checksums of what Bridge writes, so that a damaged file is never taken for a sound one.

They are 64-bit XXH3, which is several times faster than a disk. They reveal accidents, not tampering.
"""

import hashlib
import json
from collections.abc import Buffer, Iterable
from pathlib import Path
from typing import Any

import xxhash

LISTING = "checksums.json"
LISTING_FORMAT = 1

new_hash = xxhash.xxh3_64


class DamageError(Exception):
    """Says which file differs from what was written. Whoever catches it knows the remedy."""


def checksum(*parts: Buffer) -> int:
    """The checksum of some bytes, joined in order."""
    running = new_hash()
    for part in parts:
        running.update(part)
    return running.intdigest()


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, new_hash).hexdigest()


def _content_checksum(content: dict[str, Any]) -> str:
    return new_hash(json.dumps(content).encode()).hexdigest()


def listing_of(folder: Path, files: Iterable[Path], **further: Any) -> str:
    """The JSON text of a listing: each file's size and checksum, any `further` values, and its own checksum."""
    described = {
        path.relative_to(folder).as_posix(): {"size": path.stat().st_size, "checksum": _file_checksum(path)}
        for path in sorted(files)
    }
    content = {"format": LISTING_FORMAT, "files": described, **further}
    return json.dumps({"checksum": _content_checksum(content), **content})


class Listing:
    """A listing that `listing_of` wrote, read from `path`. It checks the files in `folder` against itself."""

    def __init__(self, path: Path, folder: Path) -> None:
        self._folder = folder
        try:
            self.content: dict[str, Any] = {**json.loads(path.read_bytes())}
        except OSError as error:
            raise DamageError(f"{path.name} cannot be read: {error.strerror}") from None
        except (ValueError, TypeError):
            raise DamageError(f"{path.name} is not a JSON object") from None
        stated = self.content.pop("checksum", None)
        if stated != _content_checksum(self.content):
            raise DamageError(f"{path.name} does not match its checksum")
        if self.content["format"] != LISTING_FORMAT:
            raise DamageError(f"{path.name} has format {self.content['format']}, which needs a newer Bridge")
        self.files: dict[str, dict[str, Any]] = self.content["files"]

    def verify_size(self, name: str) -> None:
        """Raises `DamageError` if a file is missing or has another size. Does not read the file."""
        path = self._folder / name
        if not path.is_file():
            raise DamageError(f"{name} is missing")
        size = path.stat().st_size
        written = self.files[name]["size"]
        if size != written:
            raise DamageError(f"{name} has {size:,} bytes, and {written:,} were written")

    def verify(self, name: str) -> None:
        """Raises `DamageError` unless a file has the size and the checksum that it was written with."""
        self.verify_size(name)
        try:
            found = _file_checksum(self._folder / name)
        except OSError as error:
            raise DamageError(f"{name} cannot be read: {error.strerror}") from None
        if found != self.files[name]["checksum"]:
            raise DamageError(f"{name} does not match its checksum")

    def verify_all(self) -> None:
        for name in self.files:
            self.verify(name)
