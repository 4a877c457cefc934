"""Writes samples as an Energon dataset. The folder appears only once it is complete, and a rerun continues."""

import contextlib
import io
import json
import os
import shutil
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from numpy.typing import NDArray

from bridge.checksums import checksum
from bridge.data.attachments import Media
from bridge.data.formats.shard_checksums import ENERGON_FOLDER, write_checksums
from bridge.data.formats.shards import MANIFEST, SHARD_FORMAT
from bridge.data.progress import with_progress
from bridge.data.workers import WorkerPool, can_fork
from bridge.errors import DataError
from bridge.settings import user_path

type Members = Mapping[str, bytes | Media]
"""One sample's files, by the end of their names."""


@dataclass(frozen=True)
class NumberedSamples:
    """Samples that can be read in any order. So their shards are written side by side, and a rerun keeps them."""

    read: Callable[[int], Members]
    digests: NDArray[Any]
    """A number for each sample, which changes whenever its members may."""

    def __iter__(self) -> Iterator[Members]:
        return map(self.read, range(len(self.digests)))


def require_new(output: Path) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise DataError(f"{output} already exists. Choose a new folder.")


@contextlib.contextmanager
def unfinished_dataset(output: Path) -> Iterator[Path]:
    """A hidden folder that becomes `output` if the block ends well. Otherwise it stays, for a rerun to find."""
    final = output.resolve()
    scratch = final.with_name(f".{final.name}.partial")
    folder = scratch / "dataset"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(scratch / "lock", timeout=0):
            yield folder
            folder.rename(final)
        shutil.rmtree(scratch)
    except Timeout:
        raise DataError(f"Another process is preparing {output}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise DataError(f"Cannot write {output}: {error}. The same command continues from here.") from None


def remove_leftovers(folder: Path, shards: list[str]) -> None:
    """Deletes all else that an interrupted run has left in the folder."""
    for leftover in set(folder.iterdir()) - {folder / name for name in shards}:
        if leftover.is_dir():
            shutil.rmtree(leftover)
        else:
            leftover.unlink()


def write_metadata(folder: Path, shards: list[str], workers: int) -> None:
    from megatron.energon.flavors import BaseWebdatasetFactory

    splits = [("train", r"train-.*"), ("val", r"val-.*")]
    splits = [(name, pattern) for name, pattern in splits if any(shard.startswith(name) for shard in shards)]
    with contextlib.redirect_stdout(io.StringIO()):
        BaseWebdatasetFactory.prepare_dataset(folder, shards, split_parts_patterns=splits, workers=workers)
    (folder / ENERGON_FOLDER / "dataset.yaml").write_text("__module__: megatron.energon\n__class__: CrudeWebdataset\n")
    (folder / ENERGON_FOLDER / MANIFEST).write_text(json.dumps({"format": SHARD_FORMAT}))
    write_checksums(folder, [folder / ENERGON_FOLDER / MANIFEST, *(folder / name for name in shards)])


def _add(archive: tarfile.TarFile, name: str, content: bytes | Media) -> None:
    source = content.source() if isinstance(content, Media) else content
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        member = tarfile.TarInfo(name)
        member.size = file.seek(0, io.SEEK_END)
        file.seek(0)
        archive.addfile(member, file)


class _SplitWriter:
    def __init__(self, folder: Path, split: str, rows_per_shard: int) -> None:
        self._folder = folder
        self._split = split
        self._rows_per_shard = rows_per_shard

    def _name(self, shard: int) -> str:
        return f"{self._split}-{shard:06d}.tar"

    def _receipt(self, shard: int) -> Path:
        """Says, once the shard is whole and on the disk, which samples it holds."""
        return self._folder.parent / f"{self._name(shard)}.receipt"

    def _write(self, shard: int, samples: Iterable[Members]) -> None:
        self._receipt(shard).unlink(missing_ok=True)
        with (self._folder / self._name(shard)).open("wb") as file:
            with tarfile.open(fileobj=file, mode="w") as archive:
                for number, sample in enumerate(samples, shard * self._rows_per_shard):
                    for ending, content in sample.items():
                        _add(archive, f"{self._split}-{number:012d}.{ending}", content)
            file.flush()
            os.fsync(file.fileno())

    def in_turn(self, samples: Iterator[Members]) -> list[str]:
        names = []
        for shard, first in enumerate(samples):
            self._write(shard, chain([first], islice(samples, self._rows_per_shard - 1)))
            names.append(self._name(shard))
        return names

    def side_by_side(self, samples: NumberedSamples, workers: int) -> list[str]:
        starts = range(0, len(samples.digests), self._rows_per_shard)
        rows = [range(start, min(start + self._rows_per_shard, starts.stop)) for start in starts]
        receipts = [f"{own} {checksum(samples.digests[own.start : own.stop].tobytes())}".encode() for own in rows]

        def is_written(shard: int) -> bool:
            files = self._receipt(shard), self._folder / self._name(shard)
            return all(map(Path.is_file, files)) and self._receipt(shard).read_bytes() == receipts[shard]

        def write(shard: int) -> None:
            self._write(shard, map(samples.read, rows[shard]))
            self._receipt(shard).write_bytes(receipts[shard])

        missing = [shard for shard in range(len(rows)) if not is_written(shard)]
        _do_all(write, missing, workers)
        return list(map(self._name, range(len(rows))))


def _do_all(write: Callable[[int], None], shards: list[int], workers: int) -> None:
    workers = min(workers, len(shards))
    if workers < 2 or not can_fork():
        for shard in with_progress(shards, "Writing shards", len(shards)):
            write(shard)
        return
    with WorkerPool(write, workers) as pool:
        writes = [pool.submit(shard) for shard in shards]
        for pending in with_progress(writes, "Writing shards", len(writes)):
            pending.result()


def write_dataset(output: Path, splits: Mapping[str, Iterable[Members]], rows_per_shard: int, workers: int) -> None:
    """Shards the samples of `train` and `val`. Only `NumberedSamples` are written in parallel and resumed."""
    output = user_path(output)
    require_new(output)
    for split, samples in splits.items():
        if isinstance(samples, NumberedSamples) and not len(samples.digests):
            raise _no_rows_error(split)
    with unfinished_dataset(output) as folder:
        shards: list[str] = []
        for split, samples in splits.items():
            writer = _SplitWriter(folder, split, rows_per_shard)
            if isinstance(samples, NumberedSamples):
                written = writer.side_by_side(samples, workers)
            else:
                written = writer.in_turn(iter(samples))
            if not written:
                raise _no_rows_error(split)
            shards += written
        remove_leftovers(folder, shards)
        write_metadata(folder, shards, min(workers, len(shards)))


def _no_rows_error(split: str) -> DataError:
    return DataError(f"data.{'validation' if split == 'val' else split} has no usable row.")
