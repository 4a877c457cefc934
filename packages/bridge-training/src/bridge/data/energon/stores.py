"""Files in object stores, through Energon's multi-storage client."""

import errno
import hashlib
import io
import os
import stat
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

from bridge.errors import DataError
from bridge.settings import cache_folder, user_path

SCHEMES = ("msc://", "s3://", "gs://", "ais://")
_BLOCK_BYTES = 256 << 10
_MAX_READ_AHEAD_BYTES = 8 << 20
_RECENT_BYTES = 64 << 20
_REQUESTS_AT_ONCE = 16


class StoreError(DataError):
    """A store did not answer, or refused. That says nothing about a row, so it is never skipped as a bad one."""


class _Fetched(NamedTuple):
    url: str
    start: int
    content: bytes


_recent: deque[_Fetched] = deque()
"""A sample is read several times in quick succession, and its neighbours soon after."""
_known_states: dict[str, os.stat_result] = {}


@contextmanager
def _client_for(url: str) -> Iterator[tuple[Any, str]]:
    """The client, and the file's key in it."""
    import multistorageclient

    try:
        yield multistorageclient.resolve_storage_client(url)
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such object", url) from None
    except ImportError as error:
        raise StoreError(f"{url}: {' '.join(str(error).split())}") from None
    except Exception as error:  # each provider has kinds of its own
        raise StoreError(f"{url} cannot be reached: {str(error).strip().partition('\n')[0]}") from None


def _as_state(described: Any) -> os.stat_result:
    mode = stat.S_IFDIR if described.type == "directory" else stat.S_IFREG
    changed_at = int(described.last_modified.timestamp())
    return os.stat_result((mode, 0, 0, 1, 0, 0, described.content_length, changed_at, changed_at, changed_at))


class StorePath(Path):
    """A URL that can be joined, opened for reading, listed and asked for its size, like a local path."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)

    def __fspath__(self) -> NoReturn:
        raise TypeError(f"{self} is in an object store, and has no local path")

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        """Keys are matched letter by letter, so a store knows no `..`."""
        resolved = self.with_segments(os.path.normpath(super().__str__()))
        if resolved.parts[:2] != self.parts[:2] or not str(resolved).startswith(SCHEMES):
            raise StoreError(f"{self} leads out of the object store that names it.")
        return resolved

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        """Asks the store once."""
        url = str(self.resolve())
        if url not in _known_states:
            with _client_for(url) as (client, key):
                _known_states[url] = _as_state(client.info(key))
        return _known_states[url]

    def open(self, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        assert mode == "rb", "a store's files are only read, and as bytes"
        return _StoreFile(str(self.resolve()), self.stat().st_size)

    def files_below(self) -> list[Path]:
        """All files in this folder and in those within it."""
        found: list[Path] = []
        with _client_for(str(self.resolve())) as (client, key):
            for described in client.list_recursive(f"{key}/" if key else ""):
                path = self / described.key.lstrip("/").removeprefix(key.strip("/")).lstrip("/")
                if described.type == "file":
                    _known_states[str(path.resolve())] = _as_state(described)
                    found.append(path)
        return found

    def matches(self) -> list[Path]:
        """The files that this path names, as a pattern."""
        pattern = str(self.resolve())
        with _client_for(pattern) as (client, key):
            root = pattern.removesuffix(key)
            return [self.with_segments(root, name.lstrip("/")) for name in client.glob(key)]


class _StoreFile(io.BufferedIOBase):
    """Fetches ranges. The longer it is read, the further it reads ahead."""

    def __init__(self, url: str, size: int) -> None:
        self.name = url
        self._size = size
        self._position = 0
        self._bytes_read = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def _fetch(self, start: int, stop: int) -> _Fetched:
        from multistorageclient.types import Range

        for fetched in reversed(_recent.copy()):
            if fetched.url == self.name and fetched.start <= start and stop <= fetched.start + len(fetched.content):
                return fetched
        if stop - start < _BLOCK_BYTES // 4:
            start -= start % _BLOCK_BYTES
            stop += -stop % _BLOCK_BYTES
        stop = min(stop + min(self._bytes_read, _MAX_READ_AHEAD_BYTES), self._size)
        with _client_for(self.name) as (client, key):
            fetched = _Fetched(self.name, start, bytes(client.read(key, Range(start, stop - start))))
        _recent.append(fetched)
        while sum(len(kept.content) for kept in _recent.copy()) > _RECENT_BYTES:
            _recent.popleft()
        return fetched

    def peek(self, size: int = 1) -> bytes:
        stop = min(self._position + max(size, io.DEFAULT_BUFFER_SIZE), self._size)
        return self._between(self._position, stop)

    def _between(self, start: int, stop: int) -> bytes:
        if stop <= start:
            return b""
        fetched = self._fetch(start, stop)
        return fetched.content[start - fetched.start : stop - fetched.start]

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._position + size, self._size)
        content = self._between(self._position, stop)
        self._position += len(content)
        self._bytes_read += len(content)
        return content

    read1 = read


def data_path(location: str) -> Path:
    """A local path, or one in an object store."""
    if location.startswith(SCHEMES):
        return StorePath(location)
    if "://" in location:
        raise DataError(
            f"{location}: Bridge does not fetch URLs but those of object stores ({', '.join(SCHEMES)}). "
            "Download it and give the path."
        )
    return user_path(location)


def forget_stores() -> None:
    """For a process that opens a second run, since files may have changed after the first."""
    _known_states.clear()
    _recent.clear()


def missing_files(paths: Iterable[Path]) -> list[Path]:
    """A store takes long to answer, so it is asked about several at once."""
    paths = list(paths)
    if not any(isinstance(path, StorePath) for path in paths):
        return [path for path in paths if not path.is_file()]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return [path for path, exists in zip(paths, pool.map(Path.is_file, paths), strict=True) if not exists]


def place_in_cache(path: Path) -> Path:
    """Where `local_copies` puts a file or a folder. A local one stays where it is."""
    if not isinstance(path, StorePath):
        return path
    scheme, bucket, *names = path.resolve().parts
    return Path(cache_folder(), "stores", hashlib.sha256(f"{scheme}{bucket}".encode()).hexdigest()[:16], *names)


def _copy(path: Path) -> Path:
    if not isinstance(path, StorePath):
        return path
    from filelock import FileLock

    copy = place_in_cache(path)
    remote = path.stat()
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_name(f".{copy.name}.lock")):  # the ranks of a run all ask at once
            if copy.is_file() and (copy.stat().st_size, copy.stat().st_mtime) == (remote.st_size, remote.st_mtime):
                return copy
            with tempfile.TemporaryDirectory(prefix=".", dir=copy.parent) as scratch:
                written = Path(scratch, "file")
                with _client_for(str(path.resolve())) as (client, key):
                    client.download_file(key, str(written))
                os.utime(written, (remote.st_mtime, remote.st_mtime))
                written.replace(copy)
    except OSError as error:
        raise DataError(
            f"Cannot copy {path} to {copy}: {error}. BRIDGE_CACHE moves the cache, and data.stream=true needs no copy."
        ) from None
    return copy


def local_copies(paths: list[Path]) -> list[Path]:
    """Each file of a store is copied to the cache, once, and keeps its place among its neighbours there."""
    if not any(isinstance(path, StorePath) for path in paths):
        return paths
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(_copy, paths))
