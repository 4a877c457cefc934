"""Streams of latent shards. A worker checks each clip, and the rank that trains on it reads it again."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from bridge.checksums import checksum
from bridge.data.attachments import Extent
from bridge.data.formats.shards import Member
from bridge.data.rows import BadRowError
from bridge.data.stream.encoding import EncodedRow, StreamedSample, StreamEncoder
from bridge.data.stream.sampling import CHECKED_ROWS, SAMPLED_ROWS, SampledSplits, StreamedData
from bridge.data.stream.slices import StreamRow, read_extent
from bridge.diffusion.config import DiffusionDataConfig
from bridge.diffusion.data.checking import ClipChecker
from bridge.diffusion.data.examples import Clip
from bridge.diffusion.data.index import LatentIndex, shard_path
from bridge.diffusion.data.shards import FIELDS, MAX_MEMBER_BYTES
from bridge.diffusion.source import PipelineSource
from bridge.errors import DataError


class ClipPlace(NamedTuple):
    path: Path
    number: int
    extents: dict[str, Extent]
    checksum: int


class ClipEncoder(StreamEncoder[ClipPlace]):
    def __init__(self, checker: ClipChecker) -> None:
        self._checker = checker

    def encode(self, row: StreamRow) -> EncodedRow[ClipPlace]:
        path = shard_path(row.part)
        found: list[Member] = row.read()
        members = {member.field: member for member in found if member.field in FIELDS and member.extent.size}
        for field, member in members.items():
            if member.extent.size > MAX_MEMBER_BYTES:
                raise BadRowError(f"has a {field} member over the limit of {MAX_MEMBER_BYTES >> 30} GiB")
        contents = {field: member.read() for field, member in members.items()}
        checked = self._checker.checked(contents, path, row.number)
        extents = {field: member.extent for field, member in members.items()}
        place = ClipPlace(path, row.number, extents, checksum(*contents.values()))
        columns = {"labels": checked.labels, "length": checked.length, "shape": checked.shape, "fps": checked.fps}
        return EncodedRow([StreamedSample(place, columns)], list(checked.remarks))

    def digest(self, content: ClipPlace) -> bytes:
        return content.checksum.to_bytes(8)


class StreamedClips(SampledSplits[ClipPlace, Clip]):
    """Without `enforce_budget` it is for `bridge check`, and samples more clips."""

    def __init__(self, source: PipelineSource, config: DiffusionDataConfig, seed: int, enforce_budget: bool) -> None:
        self._checker = ClipChecker(source, config)
        sampled_rows = SAMPLED_ROWS if enforce_budget else CHECKED_ROWS
        self.streamed = StreamedData(config, ClipEncoder(self._checker), sampled_rows)
        super().__init__(config, seed, partial(LatentIndex, source, config), enforce_budget)

    def load(self, content: ClipPlace) -> Clip:
        try:
            members = {field: read_extent(extent) for field, extent in content.extents.items()}
            if checksum(*members.values()) != content.checksum:
                raise BadRowError(f"sample {content.number} does not match its checksum")
            return self._checker.clip(members, content.path, content.number)
        except (OSError, BadRowError) as error:
            raise DataError(
                f"{content.path} has changed since the run began: {error}. Restore it, and start the run again."
            ) from None
