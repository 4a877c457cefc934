"""Latent shards, checked once and then read by position.

Every sample is decoded before the first step, so a bad one cannot stop a run midway. The index keeps
only places and sizes; the tensors stay in the shards.
"""

import hashlib
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bridge.checksums import checksum
from bridge.data.cache import cached_index, folder_for
from bridge.data.formats.shard_checksums import open_shard
from bridge.data.formats.shards import tar_samples
from bridge.data.index import IndexFindings
from bridge.data.rows import BadRowError
from bridge.data.scan import bad_rows_error
from bridge.data.sources import File, Part
from bridge.diffusion.config import DiffusionDataConfig
from bridge.diffusion.data.examples import Clip
from bridge.diffusion.data.pickles import UnsafePickleError
from bridge.diffusion.data.shards import FIELDS, MAX_MEMBER_BYTES, check_values, read_members
from bridge.diffusion.progress import with_progress
from bridge.diffusion.source import PipelineSource
from bridge.errors import DataError

# Part of the cache key: raise it with any change to what a sample becomes.
INDEX_VERSION = 2

_ENTRY = np.dtype(
    [
        ("part", "<i4"),
        ("number", "<i4"),
        ("extents", "<i8", (len(FIELDS), 2)),
        ("labels", "<i4"),
        ("length", "<i4"),
        ("shape", "<i4", (3,)),
        ("fps", "<f8"),
        ("checksum", "<u8"),
    ]
)

type _Extents = list[tuple[int, int]]
"""The offset and size of each of `FIELDS`, with a size of 0 for one that is absent."""


def _shard_path(part: Part) -> Path:
    if not isinstance(part, File) or part.path.suffix.lower() != ".tar":
        raise DataError(
            f"{part.place.rpartition(',')[0]} is not a shard. A diffusion model trains on latents: make them with "
            "`bridge prepare CLIPS SHARDS model.source=MODEL`, and set data.train=SHARDS."
        )
    return part.path


def _extents(path: Path) -> Iterator[_Extents]:
    try:
        with open_shard(path) as archive:
            for members in tar_samples(archive):
                found = {field: (member.offset_data, member.size) for field, member in members}
                yield [found.get(field, (0, 0)) for field in FIELDS]
    except (OSError, tarfile.TarError) as error:
        raise DataError(f"{path} cannot be read: {error}. Copy or prepare it again.") from None


def _read(path: Path, extents: _Extents) -> dict[str, bytes]:
    members = {}
    with path.open("rb") as file:
        for field, (offset, size) in zip(FIELDS, extents, strict=True):
            if size > MAX_MEMBER_BYTES:
                raise BadRowError(f"has a {field} member over the limit of {MAX_MEMBER_BYTES >> 30} GiB")
            if size:
                file.seek(offset)
                members[field] = file.read(size)
    return members


class LatentIndex:
    def __init__(
        self, source: PipelineSource, config: DiffusionDataConfig, parts: list[Part], budget: int | None
    ) -> None:
        self._source, self._config, self._paths = source, config, list(map(_shard_path, parts))
        family = source.family
        model = (
            family.name,
            family.patch,
            family.pooled_width,
            family.image_width,
            source.text_length,
            source.frozen_identity(),
        )
        described = [INDEX_VERSION, model, config.max_length, config.overlong, [[p.place, p.identity] for p in parts]]
        folder = folder_for("latents", described)
        self.findings = cached_index(folder, IndexFindings, lambda folder: self._write(folder, budget))
        self.entries = np.fromfile(folder / "entries", _ENTRY)

    def __len__(self) -> int:
        return len(self.entries)

    def column(self, name: str) -> NDArray[Any]:
        """`labels` (latent tokens), `length` in a pack, `shape` (without channels), or `fps` (0 if unknown)."""
        return self.entries[name]

    def __getitem__(self, row: int) -> Clip:
        entry = self.entries[row]
        path = self._paths[entry["part"]]
        try:
            members = _read(path, entry["extents"].tolist())
            if checksum(*members.values()) != entry["checksum"]:
                raise BadRowError(f"sample {entry['number']} does not match its checksum")
            return self._fitted(self._decode(members, path, entry["number"]))[0]
        except (OSError, BadRowError) as error:
            raise DataError(
                f"{path} has changed since the run began: {error}. Restore it, and start the run again."
            ) from None

    def _check_channels(self, latents: Tensor) -> Tensor:
        if len(latents) != (channels := self._source.family.channels):
            raise BadRowError(f"has latents of {len(latents)} channels, and the model takes {channels}")
        return latents

    def _decode(self, members: dict[str, bytes], path: Path, number: int) -> Clip:
        def standardise(raw: Tensor) -> Tensor:
            return self._source.autoencoder.standardise(self._check_channels(raw))

        try:
            return read_members(members, standardise, f"{path}, sample {number}")
        except UnsafePickleError as error:
            raise DataError(f"{path} is refused, and nothing in it was run: in sample {number}, {error}.") from None
        except DataError as error:
            raise DataError(f"{path}: {error}.") from None

    def _check_conditions(self, clip: Clip) -> None:
        family = self._source.family
        references = clip.conditions.references
        features = clip.conditions.image_features
        problem = family.picture_problem(len(references))
        if family.keeps_first_frame and references:
            problem = f"{family.name} takes its first frame from the clip"
        if problem:
            raise BadRowError(f"has {len(references)} reference pictures, and {problem} (prepare it for this model)")
        if (None if features is None else features.shape[1]) != family.image_width:
            raise BadRowError("does not have the image features that this model takes (prepare it for this model)")
        for reference in references:
            self._check_latents(reference)
            if family.makes_video and reference.shape != clip.latents.shape:
                raise BadRowError(
                    f"has a first frame encoded as {list(reference.shape)}, which is not the clip's shape"
                )

    def _check_latents(self, latents: Tensor) -> None:
        family = self._source.family
        shape = self._check_channels(latents).shape[1:]
        if any(size % patch for size, patch in zip(shape, family.patch, strict=True)):
            raise BadRowError(f"has latents of {list(shape)}, which do not divide into patches of {list(family.patch)}")
        if shape[0] > 1 and not family.makes_video:
            raise BadRowError("is a video, and this model trains on images")

    def _length(self, clip: Clip) -> int:
        """The tokens that go through every block. An image model's include its references and its caption."""
        family = self._source.family
        if family.makes_video:
            return family.tokens(clip.latents.shape)
        images = (clip.latents, *clip.conditions.references)
        return sum(family.tokens(image.shape) for image in images) + len(clip.caption.text)

    def _fitted(self, clip: Clip) -> tuple[Clip, list[str]]:
        """The clip as this model takes it, and what had to be done to it."""
        family, length, caption, remarks = self._source.family, self._source.text_length, clip.caption, []
        self._check_latents(clip.latents)
        self._check_conditions(clip)
        text = caption.text
        if text.shape[1] != family.text_width:
            raise BadRowError(f"has text of {text.shape[1]} channels, and the model takes {family.text_width}")
        if caption.pooled is not None and len(caption.pooled) != family.pooled_width:
            raise BadRowError(f"has a pooled text of {len(caption.pooled)} channels, which the model does not take")
        if family.pooled_width and caption.pooled is None and len(self._source.text_encoders) > 1:
            remarks.append("the pooled text is missing and was taken as zero")
        if family.masks_text:
            text = text[: max(text.any(dim=1).nonzero()[-1:, 0].tolist(), default=-1) + 1]
            if len(text) > length and self._config.overlong == "truncate":
                text = text[:length]
                remarks.append(f"the caption was cut to model.text_length={length}")
        if len(text) > length or (len(text) < length and not family.masks_text):
            raise BadRowError(f"has {len(text)} rows of text, and model.text_length is {length} (set it to that)")
        return replace(clip, caption=family.completed(replace(caption, text=text))), remarks

    def _entry(self, members: dict[str, bytes], part: int, number: int, findings: IndexFindings) -> tuple[Any, ...]:
        check_values(clip := self._decode(members, self._paths[part], number))
        clip, remarks = self._fitted(clip)
        tokens, limit = self._source.family.tokens(clip.latents.shape), self._config.max_length
        if tokens > limit:
            findings.overlong_rows += 1
            findings.overlong_tokens += tokens - limit
            raise BadRowError(
                f"has {tokens:,} tokens, more than data.max_length={limit} (raise it; clips are never cut)"
            )
        if isinstance(encoders := clip.metadata.get("encoders"), dict):
            changed = (key for key, own in self._source.frozen_identity().items() if encoders.get(key) != own)
            remarks += [
                f"the encoding was by other weights than this run's {key}; prepare them again" for key in changed
            ]
        for remark in remarks:
            findings.remarks[remark] = findings.remarks.get(remark, 0) + 1
        fps = clip.metadata.get("fps")
        return (
            tokens,
            self._length(clip),
            clip.latents.shape[1:],
            fps if isinstance(fps, int | float) and 0.1 <= fps <= 1000 else 0,
        )

    def _write(self, folder: Path, budget: int | None) -> IndexFindings:
        findings, digest = IndexFindings(), hashlib.sha256()
        with (folder / "entries").open("wb") as entries:
            for part, path in enumerate(with_progress(self._paths, "Checking shards", len(self._paths))):
                for number, extents in enumerate(_extents(path), 1):
                    findings.rows += 1
                    try:
                        members = _read(path, extents)
                        sizes = self._entry(members, part, number, findings)
                    except BadRowError as error:
                        findings.refuse(f"{path}, sample {number}: {error}")
                        if budget is not None and findings.bad_rows > budget:
                            raise bad_rows_error(findings.bad_examples, self._config.max_bad_rows) from None
                        continue
                    entry = part, number, extents, *sizes, checksum(*members.values())
                    entries.write(np.array(entry, _ENTRY).tobytes())
                    for field in sorted(members.keys() - {"json"}):
                        digest.update(members[field])
        findings.fingerprint = digest.hexdigest()
        return findings
