"""Folders in the cache that hold an index. One process builds each, and none is used unless sound and current."""

import hashlib
import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock

from bridge.checksums import DamageError, Listing, listing_of
from bridge.data.scan import Findings
from bridge.errors import DataError
from bridge.settings import cache_folder

WATCHED = "watched"
"""A folder may hold a file of this name, with a `file_state` on each line. It is built anew once one has changed."""
_SUMMARY = "summary.json"
# Keeps indexes apart from those of Bridge 0.1.0, which have no checksums.
_LAYOUT = 2


def folder_for(group: str, described: Any) -> Path:
    """`described` are plain values that change whenever the index may."""
    return cache_folder() / group / hashlib.sha256(json.dumps([_LAYOUT, described]).encode()).hexdigest()[:32]


def file_state(path: str) -> list[Any]:
    """The path, and the size and times of its file if there is one."""
    try:
        stat = Path(path).stat()
    except OSError:
        return [path]
    return [path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _is_current(folder: Path) -> bool:
    with (folder / WATCHED).open("rb") as lines:
        return all(file_state(state[0]) == state for state in map(json.loads, lines))


def _stored_findings[F: Findings](folder: Path, kind: type[F]) -> F | None:
    if not (folder / _SUMMARY).exists():
        return None
    summary = Listing(folder / _SUMMARY, folder)
    summary.verify_all()
    is_current = WATCHED not in summary.files or _is_current(folder)
    return kind(**summary.content["findings"]) if is_current else None


def stored_findings[F: Findings](folder: Path, kind: type[F]) -> F | None:
    """None unless the folder holds a sound index, whose watched files have not changed."""
    try:
        return _stored_findings(folder, kind)
    except (DamageError, OSError, ValueError, TypeError):  # another process may be building it anew
        return None


def _build[F: Findings](folder: Path, write: Callable[[Path], F]) -> F:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        findings = write(folder)
        summary = listing_of(folder, folder.iterdir(), findings=asdict(findings))
        scratch = folder / f"{_SUMMARY}.partial"
        scratch.write_text(summary)
        scratch.rename(folder / _SUMMARY)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return findings


def cached_index[F: Findings](folder: Path, kind: type[F], write: Callable[[Path], F]) -> F:
    """The findings of the index in `folder`, which `write` fills first unless it is sound."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):  # ranks start together; one builds and the rest wait
            try:
                return _stored_findings(folder, kind) or _build(folder, write)
            except DamageError as damage:
                findings = _build(folder, write)
                findings.notices.append(rebuilt_notice(str(damage)))
                return findings
    except OSError as error:
        raise unwritable(folder, error) from None


def rebuilt_notice(damage: str) -> str:
    return f"its index in the cache was damaged ({damage}), and has been built again"


def unwritable(folder: Path, error: OSError) -> DataError:
    return DataError(f"Cannot write the data index {folder}: {error}. BRIDGE_CACHE moves the cache.")


def expire(folder: Path) -> None:
    """Has the next run build the index again. Whoever has it open reads on."""
    with suppress(OSError):
        (folder / _SUMMARY).unlink()


def damaged(folder: Path) -> DataError:
    """For a row that does not match its checksum. Expires the index."""
    expire(folder)
    return DataError(f"The data index {folder} is damaged. Run the same command again, which builds it anew.")
