"""The checksums that `bridge prepare` keeps beside its shards. Shards without any are read as they are."""

import functools
import tarfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from bridge.checksums import LISTING, DamageError, Listing, listing_of
from bridge.errors import DataError, some_of

ENERGON_FOLDER = ".nv-meta"


class DamagedShardError(DataError):
    """Never skipped as a bad row, since a checksum cannot tell which rows are wrong."""


def write_checksums(folder: Path, files: list[Path]) -> None:
    """Records the checksums of a dataset's files in its `.nv-meta` folder."""
    (folder / ENERGON_FOLDER / LISTING).write_text(listing_of(folder, files))


@functools.lru_cache(1)
def _read_listing(path: Path, changed_at: int) -> Listing:
    """Reads the listing once for all of a dataset's shards. `changed_at` only keys the cache."""
    return Listing(path, path.parent.parent)


def _listing(folder: Path) -> Listing | None:
    path = (folder / ENERGON_FOLDER / LISTING).absolute()
    return _read_listing(path, path.stat().st_ctime_ns) if path.is_file() else None


@contextmanager
def _checking(folder: Path) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        raise DamagedShardError(f"{folder} is damaged ({error}). Copy or prepare it again.") from None


def verify(folder: Path, name: str) -> None:
    """Compares one of a dataset's files with its checksum, if it has one."""
    with _checking(folder):
        listing = _listing(folder)
        if listing and name in listing.files:
            listing.verify(name)


def require_all_named(folder: Path, named: Collection[str]) -> None:
    """Refuses a `split.yaml` that leaves a shard out. It may be edited, so it has no checksum to show damage."""
    with _checking(folder):
        listing = _listing(folder)
    written = [name for name in listing.files if name.endswith(".tar")] if listing else []
    left_out = [name for name in written if name not in named]
    if left_out:
        raise DamagedShardError(
            f"{folder / ENERGON_FOLDER / 'split.yaml'} does not name {some_of(left_out)}. "
            "If that is meant, list them under `exclude`; if not, copy or prepare the shards again."
        )


def open_shard(path: Path) -> tarfile.TarFile:
    """Opens a shard, after comparing it with its checksum."""
    verify(path.parent, path.name)
    return tarfile.open(path, "r:")
