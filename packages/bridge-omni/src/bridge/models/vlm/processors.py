"""What `omni` and `vlm` both need around transformers' processors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from transformers.video_utils import VideoMetadata

from bridge.data import media
from bridge.data.rows import BadRowError
from bridge.errors import ConfigError, did_you_mean
from bridge.models.vlm.config import MediaDataConfig

MAX_ASPECT_RATIO = 200
LONGEST_FRAME_SIDE = 2048
"""Larger frames shrink as they are decoded, since a processor would hold all of them in fp32."""


def frame_numbers(video: media.VideoInfo, data: MediaDataConfig) -> list[int]:
    """The frame on show in the middle of each of some equal parts. A long video gets fewer a second, and is not cut."""
    count = min(max(round(video.seconds * data.video_fps), 1), data.video_max_frames, video.frames)
    moments = (np.arange(count) + 0.5) * video.seconds / count
    numbers: list[int] = (np.searchsorted(video.times, moments, side="right") - 1).tolist()
    return numbers


def _check_shape(source: media.Source, width: int, height: int) -> None:
    """Processors scale the shorter side up, so a thin strip of a few bytes could fill the memory."""
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise BadRowError(
            f"has {media.describe(source)} of {width:,} x {height:,} pixels; "
            f"one side may be at most {MAX_ASPECT_RATIO} times the other"
        )


def read_picture(source: media.Source) -> Image:
    _check_shape(source, *(picture := media.read_image(source)).size)
    return picture


def sample_video(source: media.Source, data: MediaDataConfig) -> tuple[NDArray[np.uint8], VideoMetadata]:
    """[frames, RGB, height, width], and what a processor needs to give their times."""
    video = media.probe_video(source)
    _check_shape(source, video.width, video.height)
    numbers = frame_numbers(video, data)
    # Processors divide these by the rate, which gives the right time for a varying rate only after this.
    nominal = [round(video.times[number] * video.fps) for number in numbers]
    metadata = VideoMetadata(video.frames, video.fps, video.width, video.height, video.seconds, frames_indices=nominal)
    shrink = max(video.width, video.height, LONGEST_FRAME_SIDE) / LONGEST_FRAME_SIDE
    size = max(round(video.width / shrink), 1), max(round(video.height / shrink), 1)
    return media.read_frames(source, numbers, size).transpose(0, 3, 1, 2), metadata


def settings_of(*processors: Any) -> list[dict[str, Any]]:
    return [processor.to_dict() for processor in processors if processor is not None]


def option_names(processor: Any) -> set[str]:
    return {*getattr(getattr(processor, "valid_kwargs", None), "__annotations__", ())}


def require_known_options(options: Mapping[str, Any], known: set[str]) -> None:
    """transformers would ignore any other."""
    if unknown := sorted(options.keys() - known):
        advice = did_you_mean(unknown[0], known) if known else "This model has no processor for images."
        raise ConfigError(f"model.processor_options: {unknown[0]} is no option of the processor. {advice}")


@contextmanager
def refusing_failures() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, ArithmeticError, RuntimeError, IndexError) as error:
        raise BadRowError(
            f"has media that the model's processor refuses: {' '.join(str(error).split())[:200]}"
        ) from None
