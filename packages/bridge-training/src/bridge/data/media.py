"""Decodes images, sound and video. Headers are checked against the limits before anything is decoded.

A source is a file or its bytes. Whatever cannot be used raises `BadRowError`, whose text continues a
sentence about the row. Sound and video need the `media` extra.
"""

import hashlib
import io
import re
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from bridge.data.rows import BadRowError
from bridge.errors import ConfigError

type Source = Path | bytes

MAX_PIXELS = 1 << 27
"""Of one image or frame."""
MAX_AUDIO_SECONDS = 2 * 3600
MAX_AUDIO_SAMPLES = 1 << 30
"""Over all channels."""
MAX_VIDEO_FRAMES = 1 << 20
MAX_DECODED_BYTES = 4 << 30
"""Of the frames that one call returns."""

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".gif")

# Named, because other formats start programs (EPS) or open further files and addresses (playlists).
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")
_VIDEO_FORMATS = "mov,matroska,avi,gif"
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations
_DURATION_SLACK_SECONDS = 0.1
_AUDIO_BLOCK = 1 << 16
_STREAMED_WAV_SIZE = 0x7FFF0000  # programs that write to a pipe declare at least this


def describe(source: Source) -> str:
    return f"{len(source):,} embedded bytes" if isinstance(source, bytes) else str(source)


def digest(source: Source) -> bytes:
    """The same for a file and for its bytes."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).digest()
    with source.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@contextmanager
def _opened(source: Source, kind: str) -> Iterator[IO[bytes]]:
    """Turns any failure of the decoder inside into a refusal that names the source."""
    try:
        if not isinstance(source, bytes) and not source.is_file():
            raise BadRowError("does not exist" if not source.exists() else "is not a file")
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            yield file
    except BadRowError as error:
        raise BadRowError(f"has {kind} ({describe(source)}) that {error}") from None
    except ImportError as error:
        raise ConfigError(f"Reading {kind} needs {error.name}, from the `media` extra of bridge-training.") from None
    except Exception as error:  # each decoder has kinds of its own
        reason = getattr(error, "strerror", None) or getattr(error, "error_string", None) or str(error)
        reason = "not a known format" if isinstance(error, Image.UnidentifiedImageError) else reason.rstrip(".")
        raise BadRowError(f"has {kind} ({describe(source)}) that cannot be decoded: {reason}") from None


def _check_pixels(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise BadRowError(f"is {width:,} x {height:,} pixels; the limit is {MAX_PIXELS:,} in all")


@contextmanager
def _image(source: Source) -> Iterator[Image.Image]:
    with _opened(source, "an image") as file:
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(file, formats=_IMAGE_FORMATS)
        except Image.DecompressionBombError:
            raise BadRowError(f"is over the limit of {MAX_PIXELS:,} pixels") from None
        _check_pixels(*image.size)
        # A camera's JPEG may carry previews as further frames.
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
            raise BadRowError("has several frames; use it as a video, or save one frame")
        yield image


def image_size(source: Source) -> tuple[int, int]:
    """The width and height that `read_image` would give."""
    with _image(source) as image:
        width, height = image.size
        # Pillow has already turned a TIFF's size.
        is_sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS and image.format != "TIFF"
        return (height, width) if is_sideways else (width, height)


def read_image(source: Source) -> Image.Image:
    """Upright, in 8-bit RGB, with anything transparent on white."""
    with _image(source) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # Pillow would clip these at 255
            image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise BadRowError("has 32-bit values of unknown range; save it with 8 or 16 bits")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@dataclass(frozen=True)
class AudioInfo:
    samples: int
    """Of one channel."""
    rate: int
    channels: int

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    def samples_at(self, rate: int) -> int:
        """The length that `read_audio` gives."""
        return max((2 * self.samples * rate + self.rate) // (2 * self.rate), 1)


def _states_its_length(mp3: IO[bytes]) -> bool:
    """Whether the first frame, after any ID3 tag, is a Xing header. Without one libsndfile guesses, and stops there."""
    mp3.seek(0)
    tag = mp3.read(10)
    mp3.seek(10 + sum(byte << 7 * n for n, byte in enumerate(tag[:5:-1])) if tag.startswith(b"ID3") else 0)
    return re.search(b"Xing|Info", mp3.read(64)) is not None


def _mp3_blocks(file: IO[bytes]) -> Generator[NDArray[Any]]:
    import av

    file.seek(0)
    with av.open(file, "r", format="mp3") as sound:
        yield from (frame.to_ndarray().T for frame in sound.decode(audio=0))


def _blocks(file: IO[bytes]) -> Generator[NDArray[Any]]:
    import soundfile

    file.seek(0)
    with soundfile.SoundFile(file) as sound:
        while len(block := sound.read(_AUDIO_BLOCK, dtype="float32", always_2d=True)):
            yield block


@contextmanager
def _sound(source: Source) -> Iterator[tuple[Iterator[NDArray[Any]], AudioInfo]]:
    """Blocks of [samples, channels], decoded as they are asked for."""
    with _opened(source, "a recording") as file:
        import soundfile

        header, blocks = soundfile.info(file), _blocks
        samples, most = header.frames, min(MAX_AUDIO_SECONDS * header.samplerate, MAX_AUDIO_SAMPLES // header.channels)
        if header.format == "MP3" and not _states_its_length(file):
            blocks = _mp3_blocks
            for samples in accumulate(map(len, blocks(file)), initial=0):
                if samples > most:
                    break
        # libsndfile reads a cut WAV file without complaint, and only logs it.
        declared = re.search(r"(?m)^data : (\d+) \(should be", header.extra_info)
        if declared and 0 < int(declared[1]) < _STREAMED_WAV_SIZE:
            raise BadRowError("is shorter than its header says")
        if not samples:
            raise BadRowError("is empty")
        if samples > most:
            raise BadRowError(f"is too long: the limits are {MAX_AUDIO_SECONDS:,} s and {MAX_AUDIO_SAMPLES:,} samples")
        with closing(blocks(file)) as decoded:
            yield decoded, AudioInfo(samples, header.samplerate, header.channels)


def probe_audio(source: Source) -> AudioInfo:
    with _sound(source) as (_, info):
        return info


def read_audio(source: Source, rate: int) -> NDArray[np.float32]:
    """The mean of the channels, at `rate` samples a second."""
    with _sound(source) as (decoded, info):
        import soxr

        blocks = [block.mean(1) for block in decoded]
        if (found := sum(map(len, blocks))) < info.samples:
            raise BadRowError(f"ends after {found / info.rate:.2f} s of the {info.seconds:.2f} s that its header gives")
        if not np.isfinite(wave := np.concatenate(blocks)).all():
            raise BadRowError("holds values that are not finite")
        wave = wave if rate == info.rate else soxr.resample(wave, info.rate, rate)
        length = info.samples_at(rate)  # the resampler may round the other way
        return np.pad(wave[:length], (0, max(length - len(wave), 0)))


@dataclass(frozen=True)
class VideoInfo:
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
    with _opened(source, "a video") as file:
        import av

        with av.open(file, "r", options={"format_whitelist": _VIDEO_FORMATS, "max_pixels": str(MAX_PIXELS)}) as video:
            if not video.streams.video:
                raise BadRowError("has no pictures")
            stream = video.streams.best("video") or video.streams.video[0]
            _check_pixels(stream.codec_context.width, stream.codec_context.height)  # type: ignore[union-attr]
            yield video, stream


def _as_shown(frame: Any) -> NDArray[np.uint8]:
    """[height, width, RGB], turned and mirrored as the frame's display matrix says."""
    pixels = frame.to_ndarray(format="rgb24")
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
    """Counts the frames by their packets, since headers may lack the count, and decodes only the first."""
    with _video(source) as (video, stream):
        first, stamps, packets, end = None, [], 0, 0.0
        for packet in video.demux():
            if packet.is_corrupt:
                raise BadRowError("is cut short or damaged")
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not stream:
                continue
            first = first or next(iter(packet.decode()), None)
            packets += bool(packet.size)
            if packet.size and not packet.is_discard:
                stamps.append(stamp)
            if packets > MAX_VIDEO_FRAMES:
                raise BadRowError(f"is over the limit of {MAX_VIDEO_FRAMES:,} frames")
        if first is None:
            raise BadRowError("has no frames")
        stamps.sort()
        times = tuple(float((stamp - stamps[0]) * stream.time_base) for stamp in stamps)
        fps = (len(times) - 1) / times[-1] if times[-1] else float(stream.guessed_rate or 1)
        if (declared := (video.duration or 0) / 1e6) > end + 1.5 / fps + _DURATION_SLACK_SECONDS:
            raise BadRowError(f"ends after {end:.2f} s of the {declared:.2f} s that its header gives")
        height, width, _ = _as_shown(first).shape
        return VideoInfo(width, height, fps, times)


def read_frames(source: Source, numbers: Sequence[int], size: tuple[int, int] | None = None) -> NDArray[np.uint8]:
    """[frames, height, width, RGB], upright. `numbers` may repeat. `size` resizes each to (width, height)."""
    with _video(source) as (video, stream):
        width, height = size or (stream.codec_context.width, stream.codec_context.height)
        if (needed := 3 * width * height * len(numbers)) > MAX_DECODED_BYTES:
            raise BadRowError(f"would decode to {needed / 2**30:.1f} GiB; the limit is {MAX_DECODED_BYTES >> 30} GiB")
        wanted, pictures = set(numbers), {}
        for number, frame in enumerate(video.decode(stream)):
            if frame.is_corrupt:
                raise BadRowError(f"is damaged at frame {number}")
            if number in wanted:
                picture = Image.fromarray(_as_shown(frame))
                size = size or picture.size  # a stream may change size midway
                pictures[number] = np.asarray(picture.resize(size, Image.Resampling.BICUBIC))
            if len(pictures) == len(wanted):
                return np.stack([pictures[number] for number in numbers])
        raise BadRowError(f"ends before frame {min(wanted - pictures.keys())}")
