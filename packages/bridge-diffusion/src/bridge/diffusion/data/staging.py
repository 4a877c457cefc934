"""Shards under construction, in a form that survives an interruption at any point.

A sample's key is a digest of all that determines it. Each is a small tar file of its own until enough
have gathered to fill a shard, so a rerun repeats no finished sample, whatever else has changed.
"""

import io
import shutil
import tarfile
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from bridge.training.checkpoint.folder import flush_to_disk

type Members = Iterable[tuple[str, bytes]]


def _write_tar(path: Path, members: Members) -> None:
    scratch = path.with_suffix(".partial")
    with tarfile.open(scratch, "w") as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    flush_to_disk(scratch)
    scratch.replace(path)


def _read_tar(path: Path) -> Members:
    with tarfile.open(path, "r:") as archive:
        for member in archive:
            content = archive.extractfile(member)
            if content:
                yield member.name, content.read()


def _keys(path: Path) -> list[str]:
    with tarfile.open(path, "r:") as archive:
        return list(dict.fromkeys(name.partition(".")[0] for name in archive.getnames()))


class Staging:
    """One split's shards. `wanted` are the keys of all its samples, in order."""

    def __init__(self, folder: Path, split: str, wanted: list[str], rows_per_shard: int) -> None:
        self._folder = folder
        self._split = split
        self._rows_per_shard = rows_per_shard
        self._singles = folder / f"{split}-samples"
        self._singles.mkdir(exist_ok=True)
        self._waiting: list[Path] = []
        self._sharded: set[str] = set()
        self.shards: list[Path] = []
        is_current = True
        for shard in sorted(folder.glob(f"{split}-*.tar")):
            # Shards stand while they hold just what comes first. Later ones are taken apart, and their samples reused.
            keys = _keys(shard)
            start = len(self._sharded)
            is_current = is_current and keys == wanted[start : start + len(keys)]
            if is_current:
                self._sharded.update(keys)
                self.shards.append(shard)
                continue
            for key, members in groupby(_read_tar(shard), key=lambda member: member[0].partition(".")[0]):
                _write_tar(self._single(key), members)
            shard.unlink()

    def _single(self, key: str) -> Path:
        return self._singles / f"{key}.tar"

    def has(self, key: str) -> bool:
        """Whether a sample has been saved, by this run or an earlier one."""
        return key in self._sharded or self._single(key).exists()

    def save(self, key: str, members: dict[str, bytes]) -> None:
        """Saves a sample in a file of its own."""
        _write_tar(self._single(key), ((f"{key}.{field}", content) for field, content in members.items()))

    def append(self, key: str) -> None:
        """Gives a saved sample the next place."""
        if key not in self._sharded:
            self._waiting.append(self._single(key))
        if len(self._waiting) == self._rows_per_shard:
            self._close_shard()

    def _close_shard(self) -> None:
        self.shards.append(self._folder / f"{self._split}-{len(self.shards):06d}.tar")
        _write_tar(self.shards[-1], (member for single in self._waiting for member in _read_tar(single)))
        while self._waiting:
            self._waiting.pop().unlink()

    def finish(self) -> list[str]:
        """Closes the last shard, and returns the names of all."""
        if self._waiting:
            self._close_shard()
        shutil.rmtree(self._singles)
        return [shard.name for shard in self.shards]
