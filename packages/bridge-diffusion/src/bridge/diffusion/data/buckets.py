"""Decides a clip's size and frames from its header, and then reads just those pixels."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bridge.data import media
from bridge.data.rows import BadRowError

DEFAULT_FRAMES = 81
_SAME_RATE = 1.01


@dataclass(frozen=True)
class Cut:
    """What to take from a file."""

    width: int
    height: int
    scaled: tuple[int, int]
    """The size that covers the bucket. What overhangs is cropped equally from both sides."""
    frames: tuple[int, ...] | None = None
    """Their numbers; None for an image."""
    fps: float | None = None
    frames_left_out: int = 0

    @property
    def frame_count(self) -> int:
        return len(self.frames or [0])


@dataclass(frozen=True)
class Buckets:
    resolution: int
    aspect_ratios: list[float]
    multiple: int
    """Of the width and the height."""
    max_frames: int | None
    """None for a model of images."""
    frame_stride: int
    fps: float | None

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        """The nearest ratio, at about `resolution` squared pixels. A smaller picture keeps its own area."""
        own, area = max(width, height) / min(width, height), min(width * height, self.resolution**2)
        ratio, step = min(self.aspect_ratios, key=lambda ratio: abs(math.log(ratio / own))), self.multiple
        short = max(round(math.sqrt(area / ratio) / step), 1) * step
        long = max(min(area // short // step, round(short * ratio / step)) * step, short)
        return (long, short) if width >= height else (short, long)

    def tokens(self, cut: Cut) -> int:
        return cut.width * cut.height // self.multiple**2 * ((cut.frame_count - 1) // self.frame_stride + 1)

    def _cut(self, width: int, height: int) -> Cut:
        size = self.size_for(width, height)
        scale = max(size[0] / width, size[1] / height)
        scaled = max(round(width * scale), size[0]), max(round(height * scale), size[1])
        if math.prod(scaled) > media.MAX_PIXELS:
            raise BadRowError(f"is {width:,} x {height:,} pixels, too narrow for any bucket")
        return Cut(*size, scaled)

    def cut_for(self, path: Path) -> Cut:
        if path.suffix.lower() not in media.VIDEO_SUFFIXES:
            return self._cut(*media.image_size(path))
        video = media.probe_video(path)
        if self.max_frames is None and video.frames > 1:
            raise BadRowError("is a video, and this model trains on images")
        numbers, fps = np.arange(video.frames), video.fps
        if self.fps and fps > self.fps * _SAME_RATE:  # the nearest frame to each tick; none is ever repeated
            ticks = np.arange(0, video.times[-1] + 0.5 / fps, 1 / self.fps)
            numbers, fps = np.unique(np.searchsorted(video.times, ticks + 0.5 / fps) - 1), self.fps
        count = min(len(numbers), self.max_frames or 1)
        count -= (count - 1) % self.frame_stride
        kept = tuple(numbers[:count].tolist())
        return replace(self._cut(video.width, video.height), frames=kept, fps=fps, frames_left_out=len(numbers) - count)


def read_pixels(path: Path, cut: Cut) -> Tensor:
    """[3, frames, height, width] in [-1, 1]."""
    if cut.frames is None:
        frames = np.array(media.read_image(path).resize(cut.scaled))[None]
    else:
        frames = media.read_frames(path, cut.frames, cut.scaled)
    left, top = (cut.scaled[0] - cut.width) // 2, (cut.scaled[1] - cut.height) // 2
    return torch.from_numpy(frames[:, top : top + cut.height, left : left + cut.width]).movedim(-1, 0) / 127.5 - 1
