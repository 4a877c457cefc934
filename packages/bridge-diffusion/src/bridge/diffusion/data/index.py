"""Latent shards in the index.

Every sample is decoded before the first step, so a bad one cannot stop a run midway. The index keeps
only places and sizes; the tensors stay in the shards.
"""

import hashlib
import json
import tarfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from bridge.checksums import checksum
from bridge.data.formats.shards import shard_samples
from bridge.data.indexing.blocks import BlockWriter, Fields
from bridge.data.indexing.table import RowTable
from bridge.data.progress import with_progress
from bridge.data.rows import BadRowError
from bridge.data.sources import File, Part
from bridge.diffusion.config import DiffusionDataConfig
from bridge.diffusion.data.checking import ClipChecker
from bridge.diffusion.data.examples import Clip
from bridge.diffusion.data.shards import FIELDS, MAX_MEMBER_BYTES
from bridge.diffusion.source import PipelineSource
from bridge.errors import DataError

# Part of the cache key: raise it with any change to what a sample becomes.
INDEX_VERSION = 3

_COLUMNS: Fields = [("labels", "<i4"), ("length", "<i4"), ("shape", "<i4", (3,)), ("fps", "<f8")]
_BYTES_OF_SHORT_ROW = 128 << 10
"""Checking so many takes about as long as tokenising a short row of text."""

type _Extents = dict[str, tuple[int, int]]
"""The offset and size of each of `FIELDS` that a sample has."""


class _Located(NamedTuple):
    number: int
    extents: _Extents


def _as_shard(part: Part) -> File:
    if not isinstance(part, File) or not part.is_shard:
        raise DataError(
            f"{part.place.rpartition(',')[0]} is not a shard. A diffusion model trains on latents: make them with "
            "`bridge prepare CLIPS SHARDS model.source=MODEL`, and set data.train=SHARDS."
        )
    return part


def shard_path(part: Part) -> Path:
    return _as_shard(part).path


def _read(path: Path, extents: _Extents) -> dict[str, bytes]:
    members = {}
    with path.open("rb") as file:
        for field, (offset, size) in extents.items():
            if size > MAX_MEMBER_BYTES:
                raise BadRowError(f"has a {field} member over the limit of {MAX_MEMBER_BYTES >> 30} GiB")
            file.seek(offset)
            members[field] = file.read(size)
    return members


def _tensor_members(members: dict[str, bytes]) -> list[bytes]:
    return [members[field] for field in sorted(members.keys() - {"json"})]


class LatentIndexer:
    """A sample's record has its extents, and a checksum of what was there."""

    columns = _COLUMNS

    def __init__(self, source: PipelineSource, config: DiffusionDataConfig) -> None:
        self.config = config
        self._checker = ClipChecker(source, config)
        family = source.family
        model = family.name, family.patch, family.pooled_width, family.image_width, source.text_length
        limits = config.max_length, config.overlong
        self.identity = ["latents", INDEX_VERSION, model, source.frozen_identity(), limits]

    def rows(self, part: File, notify: Callable[[str], None]) -> Iterator[_Located]:
        try:
            for number, members in shard_samples(part.path, part.rules):
                found = {member.field: member.extent for member in members if member.extent.size}
                extents = {field: (found[field].start, found[field].size) for field in FIELDS if field in found}
                yield _Located(number, extents)
        except (OSError, tarfile.TarError) as error:
            raise DataError(f"{part.path} cannot be read: {error}. Copy or prepare it again.") from None

    def weight(self, row: _Located) -> int:
        return 2 + sum(size for _, size in row.extents.values()) // _BYTES_OF_SHORT_ROW

    def add(self, part: File, rows: Sequence[_Located], block: BlockWriter) -> None:
        for number, extents in rows:
            try:
                members = _read(part.path, extents)
                checked = self._checker.checked(members, part.path, number)
            except BadRowError as error:
                block.refuse(number, error)
                continue
            block.accept(checked.remarks)
            columns = checked.labels, checked.length, checked.shape, checked.fps
            record = json.dumps([extents, checksum(*members.values())]).encode()
            block.add_sample(number, columns, record, checksum(*_tensor_members(members)))

    def origin(self, part: File, number: int) -> str:
        return f"{part.path}, sample {number}"


class LatentIndex:
    def __init__(
        self, source: PipelineSource, config: DiffusionDataConfig, parts: list[Part], budget: int | None
    ) -> None:
        self._checker = ClipChecker(source, config)
        shards = list(map(_as_shard, parts))
        self.table = RowTable(shards, LatentIndexer(source, config), budget)
        self.findings = self.table.findings

    def __len__(self) -> int:
        return len(self.table)

    def column(self, name: str) -> NDArray[Any]:
        """`labels` (latent tokens), `length` in a pack, `shape` (without channels), or `fps` (0 if unknown)."""
        return self.table.entries[name]

    def _members(self, row: int) -> dict[str, bytes]:
        path = self.table.part(row).path
        extents, expected = json.loads(self.table.record(row))
        try:
            members = _read(path, extents)
            if checksum(*members.values()) != expected:
                raise BadRowError(f"sample {self.column('number')[row]} does not match its checksum")
        except (OSError, BadRowError) as error:
            raise DataError(
                f"{path} has changed since the run began: {error}. Restore it, and start the run again."
            ) from None
        return members

    def __getitem__(self, row: int) -> Clip:
        return self._checker.clip(self._members(row), self.table.part(row).path, int(self.column("number")[row]))

    def earlier_fingerprint(self) -> str:
        """The fingerprint that releases before 0.2 gave these samples. It takes a pass over the shards."""
        digest = hashlib.sha256()
        for row in with_progress(range(len(self)), "Comparing the shards with the checkpoint's", len(self)):
            for member in _tensor_members(self._members(row)):
                digest.update(member)
        return digest.hexdigest()
