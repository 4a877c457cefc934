"""Checks a shard's sample against a model, and gives it in the form that the model takes."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from bridge.data.fitting import OverlongRowError
from bridge.data.rows import BadRowError
from bridge.diffusion.config import DiffusionDataConfig
from bridge.diffusion.data.examples import Clip
from bridge.diffusion.data.pickles import UnsafePickleError
from bridge.diffusion.data.shards import check_values, read_members
from bridge.diffusion.source import PipelineSource
from bridge.errors import DataError


@dataclass(frozen=True)
class CheckedClip:
    clip: Clip
    labels: int
    """Its latent tokens."""
    length: int
    """The tokens that go through every block. An image model's include its references and its caption."""
    shape: tuple[int, ...]
    """Of its latents, without channels."""
    fps: float
    """0 if unknown."""
    remarks: list[str]


class ClipChecker:
    """Each method takes the members of sample `number` of the shard at `path`, by their fields."""

    def __init__(self, source: PipelineSource, config: DiffusionDataConfig) -> None:
        self._source = source
        self._config = config

    def clip(self, members: dict[str, bytes], path: Path, number: int) -> Clip:
        """For a sample that has passed `checked` before."""
        clip, _ = self._fitted(self._decode(members, path, number))
        return clip

    def checked(self, members: dict[str, bytes], path: Path, number: int) -> CheckedClip:
        """Raises `BadRowError` unless the model can train on the sample."""
        stored = self._decode(members, path, number)
        check_values(stored)
        clip, remarks = self._fitted(stored)
        tokens = self._source.family.tokens(clip.latents.shape)
        limit = self._config.max_length
        if tokens > limit:
            message = f"has {tokens:,} tokens, more than data.max_length={limit} (raise it; clips are never cut)"
            raise OverlongRowError(message, tokens - limit)
        fps = clip.metadata.get("fps")
        known_fps = fps if isinstance(fps, int | float) and 0.1 <= fps <= 1000 else 0
        shape = tuple(clip.latents.shape[1:])
        return CheckedClip(clip, tokens, self._length(clip), shape, known_fps, remarks + self._encoder_remarks(clip))

    def _encoder_remarks(self, clip: Clip) -> list[str]:
        encoders = clip.metadata.get("encoders")
        if not isinstance(encoders, dict):
            return []
        changed = [key for key, own in self._source.frozen_identity().items() if encoders.get(key) != own]
        return [f"the encoding was by other weights than this run's {key}; prepare them again" for key in changed]

    def _check_channels(self, latents: Tensor) -> Tensor:
        channels = self._source.family.channels
        if len(latents) != channels:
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
        family = self._source.family
        if family.makes_video:
            return family.tokens(clip.latents.shape)
        images = (clip.latents, *clip.conditions.references)
        return sum(family.tokens(image.shape) for image in images) + len(clip.caption.text)

    def _fitted(self, clip: Clip) -> tuple[Clip, list[str]]:
        """The clip as this model takes it, and what had to be done to it."""
        family = self._source.family
        length = self._source.text_length
        caption = clip.caption
        remarks = []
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
