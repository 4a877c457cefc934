"""Chooses and decodes the frames of a video that a model sees.

The model's own video processor chooses them, after being given the run's rate and limit. An export keeps those
settings, so transformers later samples the frames that training did.
"""

import copy
import math
from bisect import bisect_left, bisect_right
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers.video_utils import VideoMetadata

from bridge.data import media
from bridge.data.attachments import Media
from bridge.data.media_files import WHOLE, naming
from bridge.models.vlm.config import MediaDataConfig
from bridge.models.vlm.processors import check_shape, option_names, read_picture, requested_size

LONGEST_FRAME_SIDE = 2048
"""Larger frames shrink as they are decoded, since a processor would hold all of them in fp32."""
_AN_HOUR = VideoMetadata(108_000, 30.0, 640, 480, 3600.0)

type Frames = tuple[NDArray[np.uint8], VideoMetadata]
"""[frames, RGB, height, width], and what a processor needs to give their times."""


def _frames_at(video: media.VideoInfo, moments: NDArray[Any]) -> list[int]:
    """The frame on show at each moment, however the rate varies."""
    numbers: list[int] = (np.searchsorted(video.times, moments, side="right") - 1).tolist()
    return numbers


def _middles(length: float, count: int) -> NDArray[Any]:
    """The middle of each of `count` equal parts of `length`."""
    return (np.arange(count) + 0.5) * length / count


def frame_numbers(video: media.VideoInfo, data: MediaDataConfig) -> list[int]:
    """Bridge's own choice: the middle frame of each of some equal parts. A long video is thinned out, and not cut."""
    by_rate = min(max(round(video.seconds * data.video_fps), 1), data.video_max_frames)
    count = min(data.video_num_frames or by_rate, video.frames)
    return _frames_at(video, _middles(video.seconds, count))


def _excerpt_of(video: media.VideoInfo, excerpt: media.Excerpt) -> tuple[int, media.VideoInfo]:
    """The number of an excerpt's first frame, and the excerpt as a video of its own."""
    if excerpt == WHOLE:
        return 0, video
    excerpt.require_within(video.seconds)
    rounding = 1e-3  # of the times in a file
    first = bisect_right(video.times, excerpt.start + rounding) - 1
    stop = max(bisect_left(video.times, excerpt.end - rounding), first + 1)
    if not excerpt.start and excerpt.end + media.SLACK_SECONDS >= video.seconds:
        return 0, video
    origin = video.times[first]
    times = tuple(time - origin for time in video.times[first:stop])
    fps = (len(times) - 1) / times[-1] if times[-1] else video.fps
    return first, media.VideoInfo(video.width, video.height, fps, times)


def _sampled(processor: Any, settings: dict[str, Any], video: VideoMetadata) -> list[int]:
    """The frames that the processor picks with these settings. Empty if it refuses them, or so short a video."""
    changed = copy.copy(processor)
    vars(changed).update(settings)
    try:
        return [int(number) for number in changed.sample_frames(metadata=copy.copy(video), **settings)]
    except (ValueError, TypeError, ArithmeticError, RuntimeError):
        return []


def _sampling_settings(processor: Any, data: MediaDataConfig) -> dict[str, Any]:
    """The settings that give a processor the run's rate and limit of frames.

    Processors differ in what they call a limit, and some have none. So each spelling is tried on a long video.
    """
    limit = data.video_num_frames or data.video_max_frames
    by_rate = {"fps": data.video_fps, "num_frames": None}
    spellings: list[dict[str, Any]] = []
    if data.video_num_frames:
        spellings.append({"fps": None, "num_frames": limit})
    if "max_frames" in option_names(processor):
        spellings.append(by_rate | {"max_frames": limit})
    spellings.append({"fps": data.video_fps, "num_frames": limit})
    for settings in spellings:
        if 0 < len(_sampled(processor, settings, _AN_HOUR)) <= limit:
            return settings
    return by_rate


class FrameSampler:
    """Called with a video, decodes the frames that the model sees.

    `processor` is the model's video processor, if it has one. `multiple` is what that rounds a frame's sides to.
    """

    def __init__(self, data: MediaDataConfig, processor: Any = None, multiple: int = 1) -> None:
        self._data = data
        self._multiple = multiple
        self._processor = processor if data.video_sampler == "processor" else None
        self.export_has_limit = True
        """Whether the exported processor, too, takes no more than `data.video_max_frames`."""
        if self._processor is not None:
            settings = _sampling_settings(processor, data)
            vars(processor).update(settings, do_sample_frames=True)
            self.export_has_limit = "max_frames" in settings or settings["num_frames"] is not None

    def __call__(self, item: Media) -> Frames:
        options = dict(item.options)
        data = self._data
        if "fps" in options:
            data = data.model_copy(update={"video_fps": options["fps"], "video_num_frames": None})
        if "nframes" in options:
            data = data.model_copy(update={"video_num_frames": int(options["nframes"])})
        frames, metadata = self._of_list(item, data) if item.is_frame_list else self._of_file(item, data)
        return frames.transpose(0, 3, 1, 2), metadata

    def _size(self, item: Media, width: int, height: int) -> tuple[int, int]:
        width, height = requested_size(item, width, height, self._multiple)
        shrink = max(width, height, LONGEST_FRAME_SIDE) / LONGEST_FRAME_SIDE
        return max(round(width / shrink), 1), max(round(height / shrink), 1)

    def _by_processor(self, metadata: VideoMetadata, data: MediaDataConfig) -> list[int]:
        """The frames that the model's processor picks. Empty if there is none, or if it passes the limit."""
        if self._processor is None:
            return []
        limit = data.video_num_frames or data.video_max_frames
        chosen = _sampled(self._processor, _sampling_settings(self._processor, data), metadata)
        if len(chosen) > limit:
            chosen = _sampled(self._processor, {"fps": None, "num_frames": limit}, metadata)
        return chosen if len(chosen) <= limit else []

    def _of_file(self, item: Media, data: MediaDataConfig) -> Frames:
        source = item.source()
        whole = media.probe_video(source)
        check_shape(source, whole.width, whole.height)
        with naming(source, "a video"):
            first, video = _excerpt_of(whole, item.excerpt)
        metadata = VideoMetadata(video.frames, video.fps, video.width, video.height, video.seconds)
        # A processor counts frames as if they came at a steady rate, and divides by it to get their times.
        steady = self._by_processor(metadata, data)
        if steady:
            numbers = _frames_at(video, (np.array(steady) + 0.5) / video.fps)
        else:
            numbers = frame_numbers(video, data)
            steady = [round(video.times[number] * video.fps) for number in numbers]
        metadata.frames_indices = steady
        size = self._size(item, video.width, video.height)
        if item.is_blank:
            with naming(source, "a video"):
                media.require_decodable(size, len(numbers))
            width, height = size
            return np.zeros((len(numbers), height, width, 3), np.uint8), metadata
        return media.read_frames(source, [first + number for number in numbers], size), metadata

    def _of_list(self, item: Media, data: MediaDataConfig) -> Frames:
        """A video given as pictures, which are taken to be `data.video_fps` a second. All are kept, up to the limit."""
        fps = data.video_fps
        times = tuple(number / fps for number in range(len(item.files)))
        width, height = media.image_size(item.files[0].source())
        with naming(item.files[0].source(), "a list of frames"):
            first, video = _excerpt_of(media.VideoInfo(width, height, fps, times), item.excerpt)
        count = min(video.frames, data.video_num_frames or data.video_max_frames)
        numbers = [math.floor(middle) for middle in _middles(video.frames, count)]
        size = self._size(item, width, height)
        media.require_decodable(size, count)
        frames = [replace(item.files[first + number], is_blank=item.is_blank) for number in numbers]
        pictures = [np.asarray(read_picture(frame).resize(size)) for frame in frames]
        return np.stack(pictures), VideoMetadata(video.frames, fps, width, height, video.seconds, None, numbers)
