"""Decodes images, sound and video. Headers are checked against the limits before anything is decoded.

A source is a file or its bytes. Whatever cannot be used raises `BadRowError`, whose text continues a
sentence about the row. Sound, video and HEIC need the `media` extra.
"""

import math
import threading
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from bridge.data import media_hdr
from bridge.data.media_files import SLACK_SECONDS, Excerpt, Source, describe, digest, ends_of, opened, picture_digest
from bridge.data.media_sound import AudioInfo, has_sound, probe_audio, read_audio
from bridge.data.rows import BadRowError

__all__ = [
    "SLACK_SECONDS",
    "AudioInfo",
    "Excerpt",
    "Source",
    "VideoInfo",
    "describe",
    "digest",
    "has_sound",
    "image_size",
    "picture_digest",
    "probe_audio",
    "probe_image",
    "probe_video",
    "read_audio",
    "read_frames",
    "read_image",
    "shrunk",
]

MAX_PIXELS = 1 << 27
"""The most pixels of one image or frame."""
MAX_VIDEO_FRAMES = 1 << 20
MAX_DECODED_BYTES = 4 << 30
"""The most bytes of the frames that one call returns."""

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".heif", ".avif")
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".oga", ".m4a", ".aac", ".weba", ".aiff", ".caf", ".amr")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".gif")

# Named, because other formats start programs (EPS) or open further files and addresses (playlists).
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
_VIDEO_FORMATS = "mov,matroska,avi,gif"
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations
# A camera's JPEG may carry previews as further frames, and a phone's HEIC the other shots of a burst.
_WITH_A_MAIN_FRAME = ("MPO", "HEIF")
_CHECKED_ON_OPENING = ("WEBP", "AVIF", "HEIF")  # their headers say how long the file is
_JPEG_END = b"\xff\xd9"
_PADDING_BYTES = 64
_PNG_END = b"IEND\xaeB`\x82"
_PNG_METADATA = (b"eXIf", b"iTXt", b"tEXt", b"zTXt")
_HUGE_PIXELS = 1 << 26
_ONE_HUGE_IMAGE = threading.Lock()
# Up to this frame, decoding from the beginning is quicker than finding a place to start from.
_SEEK_FROM_FRAME = 250


def _check_pixels(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise BadRowError(f"is {width:,} x {height:,} pixels; the limit is {MAX_PIXELS:,} in all")


def _open_image(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=_IMAGE_FORMATS)
    except Image.UnidentifiedImageError:
        file.seek(4)
        if file.read(4) != b"ftyp":
            raise
    import pillow_heif

    pillow_heif.register_heif_opener()
    return Image.open(file, formats=["HEIF"])


@contextmanager
def _image(source: Source) -> Iterator[Image.Image]:
    with opened(source, "an image") as file:
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = _open_image(file)
        except Image.DecompressionBombError:
            raise BadRowError(f"is over the limit of {MAX_PIXELS:,} pixels") from None
        _check_pixels(*image.size)
        if getattr(image, "n_frames", 1) > 1 and image.format not in _WITH_A_MAIN_FRAME:
            raise BadRowError("has several frames; use it as a video, or save one frame")
        with _ONE_HUGE_IMAGE if math.prod(image.size) > _HUGE_PIXELS else nullcontext():
            yield image


def _upright_size(image: Image.Image, exif: Image.Exif) -> tuple[int, int]:
    width, height = image.size
    # Pillow has already turned a TIFF's size.
    is_sideways = exif.get(ExifTags.Base.Orientation) in _SIDEWAYS and image.format != "TIFF"
    return (height, width) if is_sideways else (width, height)


def image_size(source: Source) -> tuple[int, int]:
    """The width and height that `read_image` would give."""
    with _image(source) as image:
        return _upright_size(image, image.getexif())


def _ends_properly(image: Image.Image) -> bool:
    """Whether the file shows, without being decoded, that it was not cut short."""
    assert isinstance(image, ImageFile.ImageFile)
    assert image.fp is not None
    position = image.fp.tell()
    ends = ends_of(image.fp)
    image.fp.seek(position)
    if image.format in ("JPEG", "MPO"):
        return _JPEG_END in ends.tail[-_PADDING_BYTES:]
    # A PNG may give its orientation after its pixels.
    return ends.tail.endswith(_PNG_END) and not any(chunk in ends.tail for chunk in _PNG_METADATA)


def probe_image(source: Source) -> tuple[int, int]:
    """Like `image_size`, but also refuses what `read_image` would, except for damage in the midst of the pixels.

    Only the header is read, unless the file may have been cut short.
    """
    with _image(source) as image:
        _require_known_range(image)
        if image.format not in _CHECKED_ON_OPENING and not _ends_properly(image):
            size = _upright_size(image, image.getexif())
            image.load()
            return size
        # The PNG reader's own method would decode the pixels, to see what follows them.
        return _upright_size(image, Image.Image.getexif(image))


def shrunk(size: tuple[int, int], most_pixels: int) -> tuple[int, int]:
    """The size with the same aspect ratio and at most `most_pixels`."""
    scale = math.sqrt(most_pixels / math.prod(size))
    width, height = size
    return size if scale >= 1 else (max(int(width * scale), 1), max(int(height * scale), 1))


def _require_known_range(image: Image.Image) -> None:
    if image.mode in ("I", "F"):
        raise BadRowError("has 32-bit values of unknown range; save it with 8 or 16 bits")


def _in_8_bits(image: Image.Image) -> Image.Image:
    _require_known_range(image)
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255
        levels = np.rint(np.arange(1 << 16) / 257).astype(np.uint8)
        return Image.fromarray(levels[np.asarray(image)])
    return image


def read_image(source: Source, most_pixels: int = MAX_PIXELS) -> Image.Image:
    """Decodes an image: upright, in 8-bit RGB, with anything transparent on white, and within `most_pixels`."""
    with _image(source) as image:
        ImageOps.exif_transpose(image, in_place=True)
        image = _in_8_bits(image)
        mode = "RGBA" if image.has_transparency_data else "RGB"
        if image.mode != mode:
            image = image.convert(mode)
        size = shrunk(image.size, most_pixels)
        if size != image.size:
            image = image.resize(size, Image.Resampling.BICUBIC)
        if mode == "RGBA":
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        return image.convert("RGB")


@dataclass(frozen=True)
class VideoInfo:
    """A video's size and timing."""

    width: int
    height: int
    """As shown, after any rotation that the file asks for."""
    fps: float
    times: tuple[float, ...]
    """When each frame is shown, in seconds from the first."""

    @property
    def frames(self) -> int:
        return len(self.times)

    @property
    def seconds(self) -> float:
        return self.times[-1] + 1 / self.fps


@contextmanager
def _video(source: Source) -> Iterator[tuple[Any, Any]]:
    with opened(source, "a video") as file:
        import av

        options = {"format_whitelist": _VIDEO_FORMATS, "max_pixels": str(MAX_PIXELS)}
        with av.open(file, "r", options=options) as video:
            if not video.streams.video:
                raise BadRowError("has no pictures")
            stream = video.streams.best("video") or video.streams.video[0]
            _check_pixels(stream.codec_context.width, stream.codec_context.height)  # type: ignore[union-attr]
            yield video, stream


def _colours(frame: Any, longest_side: float, reformatter: Any) -> NDArray[np.uint8]:
    """[height, width, RGB]. Tone mapping is costly, so an HDR frame first shrinks to the `longest_side` needed."""
    if frame.color_trc not in (media_hdr.PQ, media_hdr.HLG):
        return reformatter.reformat(frame, format="rgb24").to_ndarray().astype(np.uint8, copy=False)
    scale = min(longest_side / max(frame.width, frame.height), 1)
    width = math.ceil(frame.width * scale)
    height = math.ceil(frame.height * scale)
    wide: Any = reformatter.reformat(frame, width, height, "rgb48le", interpolation="BICUBIC")
    return media_hdr.tone_mapped(wide.to_ndarray(), frame.color_trc)


def _as_shown(frame: Any, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A frame's pixels, turned and mirrored as its display matrix says."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    if stored is None:
        return pixels
    # A pixel at (x, y) is shown at (x, y) @ matrix.
    matrix = np.frombuffer(stored, np.int32).reshape(3, 3)[:2, :2]
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels = pixels.swapaxes(0, 1)
        matrix = matrix[::-1]
    if matrix[0, 0] < 0:
        pixels = pixels[:, ::-1]
    if matrix[1, 1] < 0:
        pixels = pixels[::-1]
    return pixels


def probe_video(source: Source) -> VideoInfo:
    """A video's size and timing. Frames are counted by packets, as headers may lack the count; one is decoded."""
    with _video(source) as (video, stream):
        first = None
        stamps = []
        packets = 0
        end = 0.0
        for packet in video.demux():
            if packet.is_corrupt:
                raise BadRowError("is cut short or damaged")
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is not None:
                end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not stream:
                continue
            first = first or next(iter(packet.decode()), None)
            if not packet.size:
                continue
            packets += 1
            if not packet.is_discard:
                stamps.append(stamp)
            if packets > MAX_VIDEO_FRAMES:
                raise BadRowError(f"is over the limit of {MAX_VIDEO_FRAMES:,} frames")
        if first is None:
            raise BadRowError("has no frames")
        stamps.sort()
        times = tuple(float((stamp - stamps[0]) * stream.time_base) for stamp in stamps)
        fps = (len(times) - 1) / times[-1] if times[-1] else float(stream.guessed_rate or 1)
        declared = (video.duration or 0) / 1e6
        if declared > end + 1.5 / fps + SLACK_SECONDS:
            raise BadRowError(f"ends after {end:.2f} s of the {declared:.2f} s that its header gives")
        height, width = _as_shown(first, np.empty((first.height, first.width), np.uint8)).shape
        return VideoInfo(width, height, fps, times)


def require_decodable(size: tuple[int, int], frames: int) -> None:
    """Refuses so many frames of this size if they would pass `MAX_DECODED_BYTES`."""
    needed = 3 * math.prod(size) * frames
    if needed > MAX_DECODED_BYTES:
        raise BadRowError(f"would decode to {needed / 2**30:.1f} GiB; the limit is {MAX_DECODED_BYTES >> 30} GiB")


def _frames_from(video: Any, stream: Any, first: int) -> Iterator[tuple[int, Any]]:
    """Frames with their numbers, from the `first` or earlier."""
    if first < _SEEK_FROM_FRAME or video.format.name in ("avi", "gif"):  # those two keep no time with a frame
        yield from enumerate(video.decode(stream))
        return
    packets = (packet for packet in video.demux(stream) if packet.size)
    listed = sorted((packet.pts, packet.is_keyframe, packet.is_discard) for packet in packets)
    stamps = [stamp for stamp, _, is_hidden in listed if not is_hidden]
    wanted = stamps[min(first, len(stamps) - 1)]
    keyframes = [stamp for stamp, is_keyframe, _ in listed if is_keyframe and stamp <= wanted]
    video.seek(max(keyframes, default=listed[0][0]), stream=stream)
    for frame in video.decode(stream):
        yield bisect_left(stamps, frame.pts), frame


def read_frames(source: Source, numbers: Sequence[int], size: tuple[int, int] | None = None) -> NDArray[np.uint8]:
    """Decodes upright frames as [frames, height, width, RGB]. `numbers` may repeat. `size` is a width and height."""
    with _video(source) as (video, stream):
        from av.video.reformatter import VideoReformatter

        # PyAV's shared one keeps its threads, and a worker that is forked afterwards would hang or crash on them.
        reformatter = VideoReformatter()
        width, height = size or (stream.codec_context.width, stream.codec_context.height)
        require_decodable((width, height), len(numbers))
        wanted = set(numbers)
        pictures = {}
        for number, frame in _frames_from(video, stream, min(wanted)):
            if frame.is_corrupt:
                raise BadRowError(f"is damaged at frame {number}")
            if number in wanted:
                longest_side = max(size) if size else math.inf
                picture = Image.fromarray(_as_shown(frame, _colours(frame, longest_side, reformatter)))
                size = size or picture.size  # a stream may change size midway
                pictures[number] = np.asarray(picture.resize(size, Image.Resampling.BICUBIC))
            if len(pictures) == len(wanted):
                return np.stack([pictures[number] for number in numbers])
        raise BadRowError(f"ends before frame {min(wanted - pictures.keys())}")
