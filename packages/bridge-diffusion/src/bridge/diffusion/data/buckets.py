"""Decides a clip's size and frames from its header, and then reads just those pixels."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bridge.data import media
from bridge.data.rows import BadRowError

DEFAULT_FRAMES = 81
_SAME_RATE = 1.01
MOST_DECODED_PIXELS = 1 << 25
"""A larger image is shrunk as it is read, which saves copies at its full size."""


@dataclass(frozen=True)
class Cut:
    """What to take from a file."""

    width: int
    height: int
    scaled: tuple[int, int]
    """The size that covers the bucket. What overhangs is cropped equally from both sides."""
    frames: tuple[int, ...] | None = None
    """The numbers of the frames to take; None for an image."""
    fps: float | None = None
    frames_left_out: int = 0

    @property
    def frame_count(self) -> int:
        return len(self.frames or [0])


def covering(own: tuple[int, int], size: tuple[int, int]) -> Cut:
    """Scales a picture of its `own` size until it covers `size`."""
    width, height = own
    wanted_width, wanted_height = size
    scale = max(wanted_width / width, wanted_height / height)
    scaled = (max(round(width * scale), wanted_width), max(round(height * scale), wanted_height))
    if math.prod(scaled) > media.MAX_PIXELS:
        raise BadRowError(f"is {width:,} x {height:,} pixels, too narrow for any bucket")
    return Cut(wanted_width, wanted_height, scaled)


def _frames_by_time(video: media.VideoInfo, most_fps: float | None) -> tuple[NDArray[np.intp], float]:
    """The numbers of evenly spaced frames, and their rate. Only a video of varying rate can have one repeated."""
    times = np.array(video.times)
    frame_seconds = 1 / video.fps
    is_steady = np.abs(times - frame_seconds * np.arange(len(times))).max() < frame_seconds / 2
    usual_seconds = frame_seconds if is_steady else float(np.median(np.diff(times))) or frame_seconds
    fps = 1 / usual_seconds
    if most_fps and fps > most_fps * _SAME_RATE:
        fps = most_fps
    elif is_steady:
        return np.arange(len(times)), video.fps
    seconds = min(times[-1] + usual_seconds / 2, media.MAX_VIDEO_FRAMES / fps)
    ticks = np.arange(0, seconds, 1 / fps)
    # The frame that is on screen half a frame after each tick, which at a steady rate is the nearest.
    return np.searchsorted(times, ticks + usual_seconds / 2) - 1, fps


@dataclass(frozen=True)
class Buckets:
    """Aspect-ratio bucketing: the sizes and lengths that clips are brought to."""

    resolution: int
    aspect_ratios: list[float]
    multiple: int
    """What the width and the height must be multiples of."""
    max_frames: int | None
    """None for a model of images."""
    frame_stride: int
    fps: float | None

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        """The bucket with the nearest ratio, of about `resolution` squared pixels. A smaller picture keeps its area."""
        own_ratio = max(width, height) / min(width, height)
        ratio = min(self.aspect_ratios, key=lambda ratio: abs(math.log(ratio / own_ratio)))
        area = min(width * height, self.resolution**2)
        step = self.multiple
        short = max(round(math.sqrt(area / ratio) / step), 1) * step
        steps_within_area = area // short // step
        steps_at_ratio = round(short * ratio / step)
        long = max(min(steps_within_area, steps_at_ratio) * step, short)
        return (long, short) if width >= height else (short, long)

    def tokens(self, cut: Cut) -> int:
        """How many tokens the transformer gets for a clip."""
        per_frame = cut.width * cut.height // self.multiple**2
        latent_frames = (cut.frame_count - 1) // self.frame_stride + 1
        return per_frame * latent_frames

    def _cut(self, width: int, height: int) -> Cut:
        return covering((width, height), self.size_for(width, height))

    def cut_for(self, path: Path) -> Cut:
        """What to take from an image or a video, decided without decoding it whole."""
        if path.suffix.lower() not in media.VIDEO_SUFFIXES:
            return self._cut(*media.image_size(path))
        video = media.probe_video(path)
        if self.max_frames is None and video.frames > 1:
            raise BadRowError("is a video, and this model trains on images")
        numbers, fps = _frames_by_time(video, self.fps)
        count = min(len(numbers), self.max_frames or 1)
        count -= (count - 1) % self.frame_stride
        kept = tuple(numbers[:count].tolist())
        return replace(self._cut(video.width, video.height), frames=kept, fps=fps, frames_left_out=len(numbers) - count)


def read_pixels(path: Path, cut: Cut) -> Tensor:
    """Decodes, scales and crops a file to [3, frames, height, width] in [-1, 1]."""
    if cut.frames is None:
        image = media.read_image(path, max(MOST_DECODED_PIXELS, math.prod(cut.scaled)))
        frames = np.array(image.resize(cut.scaled))[None]
    else:
        frames = media.read_frames(path, cut.frames, cut.scaled)
    scaled_width, scaled_height = cut.scaled
    left = (scaled_width - cut.width) // 2
    top = (scaled_height - cut.height) // 2
    cropped = frames[:, top : top + cut.height, left : left + cut.width]
    return torch.from_numpy(cropped).movedim(-1, 0) / 127.5 - 1
