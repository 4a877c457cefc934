"""Writes each rank's tensors to one file in torch's layout, one at a time and each with a checksum."""

import os
from collections import defaultdict
from collections.abc import Buffer
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from bridge.checksums import new_hash

# Small enough that a block is still in the processor's cache when it is hashed.
_BLOCK_BYTES = 256 << 10


class _StoredPart(NamedTuple):
    place: _StorageInfo
    checksum: str


class _HashingFile:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.hash = new_hash()

    def write(self, data: Buffer) -> int:
        view = memoryview(data)
        for start in range(0, len(view), _BLOCK_BYTES):
            block = view[start : start + _BLOCK_BYTES]
            self._file.write(block)
            self.hash.update(block)
        return len(view)

    def flush(self) -> None:
        self._file.flush()


def _append(file: IO[bytes], name: str, tensor: Tensor) -> _StoredPart:
    on_host = tensor.detach().cpu()
    if on_host.untyped_storage().nbytes() != on_host.nbytes:
        on_host = on_host.clone()  # or torch would write all of the storage that it is a view of
    offset = file.tell()
    hashing: Any = _HashingFile(file)
    torch.save(on_host, hashing)
    return _StoredPart(_StorageInfo(name, offset, file.tell() - offset), hashing.hash.hexdigest())


class ChecksummedWriter(dcp.FileSystemWriter):
    """Writes a rank's tensors one at a time. torch's own writer keeps a host copy of each until the file closes."""

    def __init__(self, folder: Path, rank: int) -> None:
        super().__init__(folder)
        self._folder = folder
        self._name = f"__{rank}_0.distcp"
        self.checksums: dict[str, dict[str, str]] = defaultdict(dict)
        """Each part's checksum, by its file and its offset. Filled on rank 0, once all ranks have written."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results = []
        with (self._folder / self._name).open("wb") as file:
            for item in plan.items:
                tensor = planner.resolve_data(item)
                assert isinstance(tensor, Tensor)
                stored = _append(file, self._name, tensor)
                results.append(WriteResult(item.index, stored.place.length, stored))
            file.flush()
            os.fsync(file.fileno())
        written: Future[list[WriteResult]] = Future()
        written.set_result(results)
        return written

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """Runs on rank 0, with the results of every rank."""
        places = []
        for rank, rank_results in enumerate(results):
            self._require_whole(rank, rank_results)
            for result in rank_results:
                place, checksum = result.storage_data
                self.checksums[place.relative_path][str(place.offset)] = checksum
                places.append(replace(result, storage_data=place))
        super().finish(metadata, [places])

    def _require_whole(self, rank: int, results: list[WriteResult]) -> None:
        if not results:
            return
        name = results[0].storage_data.place.relative_path
        written = sum(result.size_in_bytes for result in results)
        try:
            with (self._folder / name).open("rb") as file:  # opening has NFS fetch the current size
                seen = file.seek(0, os.SEEK_END)
        except FileNotFoundError:
            seen = 0
        if seen != written:
            raise OSError(f"rank {rank} wrote {written:,} bytes to {name}, and rank 0 sees {seen:,} of them")
