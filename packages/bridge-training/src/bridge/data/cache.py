"""Folders in the cache that hold an index. One process builds each, and none is used unless whole and current."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from bridge.data.scan import Findings
from bridge.errors import DataError
from bridge.settings import cache_folder

WATCHED = "watched"
"""An index may hold a file of this name, filled by `watch`."""
_SUMMARY = "summary.json"


def folder_for(group: str, described: Any) -> Path:
    """`described` are plain values that change whenever the index may."""
    return cache_folder() / group / hashlib.sha256(json.dumps(described).encode()).hexdigest()[:32]


def file_state(path: str) -> list[Any]:
    """The path, and the size and times of its file if there is one."""
    try:
        stat = Path(path).stat()
    except OSError:
        return [path]
    return [path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def watch(watched: IO[bytes], paths: Iterable[Path]) -> None:
    """Has the index built anew once one of these changes, appears or goes. Safe to call from several threads."""
    watched.write("".join(json.dumps(file_state(str(path.absolute()))) + "\n" for path in paths).encode())


def _is_current(folder: Path) -> bool:
    with (folder / WATCHED).open("rb") as lines:
        return all(file_state(state[0]) == state for state in map(json.loads, lines))


def stored_findings[F: Findings](folder: Path, kind: type[F]) -> F | None:
    """None unless the folder holds a whole index, whose watched files have not changed."""
    try:
        summary = json.loads((folder / _SUMMARY).read_bytes())
        is_whole = all((folder / name).stat().st_size == size for name, size in summary["sizes"].items())
        is_current = is_whole and (WATCHED not in summary["sizes"] or _is_current(folder))
        return kind(**summary["findings"]) if is_current else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def cached_index[F: Findings](folder: Path, kind: type[F], write: Callable[[Path], F]) -> F:
    """The findings of the index in `folder`, which `write` fills first unless it is whole."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):  # ranks start together; one builds and the rest wait
            if findings := stored_findings(folder, kind):
                return findings
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                findings = write(folder)
                sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
                (folder / _SUMMARY).write_text(json.dumps({"sizes": sizes, "findings": asdict(findings)}))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
    except OSError as error:
        raise DataError(f"Cannot write the data index {folder}: {error}. BRIDGE_CACHE moves the cache.") from None
    return findings


def expire(folder: Path) -> None:
    """Has the next run build the index again. Whoever has it open reads on."""
    (folder / _SUMMARY).unlink(missing_ok=True)
