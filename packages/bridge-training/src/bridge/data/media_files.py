"""What the decoders of images, sound and video share: a source, an excerpt of it, and how a failure is told."""

import hashlib
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

from PIL import Image

from bridge.data.disk_errors import raise_if_passing
from bridge.data.energon.stores import StoreError
from bridge.data.rows import BadRowError
from bridge.errors import ConfigError

type Source = Path | bytes

SLACK_SECONDS = 0.1
"""How far a stated time may be from the true end of a file. Lists round them, and codecs pad."""
_LARGE_FILE_BYTES = 8 << 20
_END_BYTES = 32 << 10
_UNCOMPRESSED_PICTURES = (b"BM", b"II", b"MM")  # how BMP and TIFF files begin


@dataclass(frozen=True)
class Excerpt:
    """Of a recording or a video, in seconds from its beginning."""

    start: float = 0.0
    end: float = math.inf

    def require_within(self, seconds: float) -> None:
        """One that begins with the file only limits its length, so it may end anywhere."""
        overshoots = self.start > 0 and seconds + SLACK_SECONDS < self.end < math.inf
        if self.start >= seconds or overshoots:
            until = f" to {self.end:g} s" if self.end < math.inf else ""
            raise BadRowError(
                f"ends at {seconds:.2f} s, and so lacks the excerpt from {self.start:g} s{until}. "
                "If the files are already cut, set data.item_settings=false"
            )


WHOLE = Excerpt()


def describe(source: Source) -> str:
    return f"{len(source):,} embedded bytes" if isinstance(source, bytes) else str(source)


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@lru_cache(maxsize=1 << 14)
def _remembered_digest(path: Path, *state: int) -> bytes:
    return _file_digest(path)


def digest(source: Source) -> bytes:
    """The same for a file and for its bytes. A large file is read once, though many rows may be excerpts of it."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).digest()
    stat = source.stat()
    if stat.st_size < _LARGE_FILE_BYTES:
        return _file_digest(source)
    return _remembered_digest(source, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


class FileEnds(NamedTuple):
    size: int
    head: bytes
    tail: bytes
    """Each has 32 KiB, or all of a shorter file."""


def ends_of(file: IO[bytes]) -> FileEnds:
    size = file.seek(0, io.SEEK_END)
    file.seek(max(size - _END_BYTES, 0))
    tail = file.read()
    file.seek(0)
    return FileEnds(size, file.read(_END_BYTES), tail)


def picture_digest(source: Source) -> bytes:
    """As `digest`, but of a compressed picture only its size and its two ends are read. Editing it changes those."""
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        ends = ends_of(file)
    if ends.head.startswith(_UNCOMPRESSED_PICTURES):
        return digest(source)
    return digest(ends.size.to_bytes(8) + ends.head + ends.tail)


@contextmanager
def naming(source: Source, kind: str) -> Iterator[None]:
    """Completes a refusal such as "is empty" with what it is about."""
    try:
        yield
    except BadRowError as error:
        raise BadRowError(f"has {kind} ({describe(source)}) that {error}") from None


@contextmanager
def opened(source: Source, kind: str) -> Iterator[IO[bytes]]:
    """Turns any failure of the decoder inside into a refusal that names the source."""
    with naming(source, kind):
        try:
            if not isinstance(source, bytes) and not source.is_file():
                raise BadRowError("does not exist" if not source.exists() else "is not a file")
            with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
                yield file
        except (BadRowError, StoreError):
            raise
        except ImportError as error:
            needed = f"{error.name}, from the `media` extra of bridge-training"
            raise ConfigError(f"Reading {kind} needs {needed}.") from None
        except Image.UnidentifiedImageError:
            raise BadRowError("cannot be decoded: not a known format") from None
        except Exception as error:  # each decoder has kinds of its own
            raise_if_passing(error, describe(source))
            reason = getattr(error, "strerror", None) or str(error)
            raise BadRowError(f"cannot be decoded: {reason.strip().rstrip('.')}") from None
