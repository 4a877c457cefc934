"""Decodes a recording, or a video's soundtrack, with PyAV."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from bridge.data.media_files import SLACK_SECONDS, WHOLE, Excerpt, Source, opened
from bridge.data.rows import BadRowError

MAX_AUDIO_SECONDS = 2 * 3600
MAX_AUDIO_SAMPLES = 1 << 30
"""Over all channels."""

# Named, because other formats open further files and addresses (playlists).
_FORMATS = "wav,w64,aiff,au,caf,flac,mp3,aac,amr,ogg,nistsphere,mov,matroska,avi,gif"
_STREAMED_WAV_SIZE = 0x7FFF0000  # programs that write to a pipe declare at least this
# Decoding up to here is quick, and exact to the sample in every format.
_SEEK_FROM_SECONDS = 30
# A lossy codec needs the sound before an excerpt to decode its beginning.
_RUN_UP_SECONDS = 1


@dataclass(frozen=True)
class AudioInfo:
    """A recording's length and format."""

    samples: int
    """The samples of one channel."""
    rate: int
    channels: int

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    def samples_at(self, rate: int) -> int:
        """The length that `read_audio` gives."""
        return max((2 * self.samples * rate + self.rate) // (2 * self.rate), 1)


def _require_whole_wav(file: IO[bytes]) -> None:
    """FFmpeg takes a WAV file's length from its size, so it would not notice a cut."""
    header = file.read(8)
    declared = int.from_bytes(header[4:], "little")
    if header.startswith(b"RIFF") and file.seek(0, 2) < declared < _STREAMED_WAV_SIZE:
        raise BadRowError("is shorter than its header says")
    file.seek(0)


@contextmanager
def _container(source: Source) -> Iterator[Any]:
    with opened(source, "a recording") as file:
        import av

        _require_whole_wav(file)
        with av.open(file, "r", options={"format_whitelist": _FORMATS}) as container:
            yield container


def _stated_seconds(container: Any, stream: Any) -> float:
    """The length in the file's header. 0 where FFmpeg would guess it from the bit rate."""
    kind = container.format.name
    if kind in ("aac", "amr", "avi") or (kind == "mp3" and not stream.start_time):  # an MP3's header gives both
        return 0.0
    if stream.duration is not None:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0.0


def _mono(frame: Any) -> NDArray[np.float32]:
    values = frame.to_ndarray()
    by_sample = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    wave = by_sample.astype(np.float32).mean(1)
    if values.dtype == np.uint8:
        return wave / 128 - 1
    return wave / -float(np.iinfo(values.dtype).min) if values.dtype.kind == "i" else wave


class _Reader:
    """Gives an excerpt block by block. Its length is known only afterwards, since headers may lack it."""

    def __init__(self, container: Any, excerpt: Excerpt) -> None:
        if not container.streams.audio:
            raise BadRowError("has no sound")
        self._container = container
        self._stream = container.streams.best("audio") or container.streams.audio[0]
        self._excerpt = excerpt
        self._stated_seconds = _stated_seconds(container, self._stream)
        self.info = AudioInfo(0, 0, 0)
        # FFmpeg trims the padding of a short Vorbis file wrongly, so that is done here.
        self._is_padded = container.format.name == "ogg" and self._stream.codec_context.name == "vorbis"
        if self._is_padded:
            self._stream.codec_context.options = {"flags2": "+skip_manual"}

    def _frames(self) -> Iterator[tuple[int, Any]]:
        """The codec's frames, each with the number of its first sample, from somewhere before the excerpt."""
        stream = self._stream
        frames = self._container.decode(stream)
        first = next(frames, None)
        if first is None:
            raise BadRowError("is empty")
        origin = (stream.start_time if self._is_padded else first.pts) or 0
        if _SEEK_FROM_SECONDS < self._excerpt.start < self._stated_seconds:
            run_up = int((self._excerpt.start - _RUN_UP_SECONDS) / stream.time_base)
            self._container.seek(origin + run_up, stream=stream)
            frames = self._container.decode(stream)
            first = next(frames, first)

        rate = first.sample_rate
        position = round(((first.pts or 0) - origin) * stream.time_base * rate)
        for frame in chain([first], frames):
            if frame.sample_rate != rate:
                raise BadRowError(f"changes its sampling rate from {rate:,} to {frame.sample_rate:,}")
            yield position, frame
            position += frame.samples

        seconds = position / rate
        is_too_long = self._is_padded and seconds > self._stated_seconds + 1
        if is_too_long or seconds + SLACK_SECONDS < self._stated_seconds:
            raise BadRowError(f"ends after {seconds:.2f} s, though its header gives {self._stated_seconds:.2f} s")
        self._excerpt.require_within(seconds)

    def blocks(self) -> Iterator[NDArray[np.float32]]:
        """The mean of the channels. An excerpt from the beginning to about the end is the whole recording."""
        beyond = []
        for position, frame in self._frames():
            rate = frame.sample_rate
            first = round(self._excerpt.start * rate) - position
            if first >= frame.samples:
                continue
            wave = _mono(frame)
            if self._is_padded:
                wave = wave[: max(round(self._stated_seconds * rate) - position, 0)]
            stop = max(round(min(self._excerpt.end * rate - position, len(wave))), 0)
            yield self._counted(wave[max(first, 0) : stop], frame)
            if stop < len(wave):
                beyond.append(wave[stop:])
            if sum(map(len, beyond)) > SLACK_SECONDS * rate:
                return
        if beyond and not self._excerpt.start:
            yield self._counted(np.concatenate(beyond), frame)

    def _counted(self, block: NDArray[np.float32], frame: Any) -> NDArray[np.float32]:
        self.info = AudioInfo(self.info.samples + len(block), frame.sample_rate, frame.layout.nb_channels)
        if self.info.seconds > MAX_AUDIO_SECONDS or self.info.samples * self.info.channels > MAX_AUDIO_SAMPLES:
            raise BadRowError(f"is too long: the limits are {MAX_AUDIO_SECONDS:,} s and {MAX_AUDIO_SAMPLES:,} samples")
        if not np.isfinite(block).all():
            raise BadRowError("holds values that are not finite")
        return block


def has_sound(source: Source) -> bool:
    """Whether a file has an audio stream."""
    with _container(source) as container:
        return bool(container.streams.audio)


def probe_audio(source: Source, excerpt: Excerpt = WHOLE) -> AudioInfo:
    """The length and format of a recording's excerpt. It is decoded to find them, and none of it is kept."""
    with _container(source) as container:
        reader = _Reader(container, excerpt)
        for _ in reader.blocks():
            pass
        return reader.info


def read_audio(source: Source, rate: int, excerpt: Excerpt = WHOLE) -> NDArray[np.float32]:
    """Decodes a recording's excerpt as the mean of its channels, at `rate` samples a second."""
    with _container(source) as container:
        import soxr

        reader = _Reader(container, excerpt)
        wave = np.concatenate(list(reader.blocks()))
        if rate != reader.info.rate:
            wave = soxr.resample(wave, reader.info.rate, rate)
        length = reader.info.samples_at(rate)  # the resampler may round the other way
        return np.pad(wave[:length], (0, max(length - len(wave), 0)))


def as_wav(samples: Any, rate: Any) -> bytes:
    """Encodes `datasets`' `array` and `sampling_rate` as a WAV file. Of two axes, the shorter is the channels."""
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not 1 <= rate <= 1e6 or rate % 1:
        raise BadRowError(f"has an audio array with the sampling_rate {rate!r:.40}; give its samples a second")
    try:
        wave = np.asarray(samples)
    except ValueError:
        wave = np.asarray(None)
    if wave.dtype.kind not in "if" or wave.ndim not in (1, 2) or not wave.size:
        raise BadRowError("has an audio array that is no list of numbers, nor one such list for each channel")
    peak = np.abs(wave).max()
    if wave.dtype.kind == "i" and 1 < peak <= 1 << 15:
        wave = wave / (1 << 15)
    elif peak > 8:  # far beyond the overshoot of any codec or filter
        raise BadRowError(f"has an audio array that reaches {peak:g}; give values within 1, or 16-bit integers")
    if wave.ndim == 2:
        wave = wave.mean(int(np.argmin(wave.shape)))
    data = wave.astype("<f4").tobytes()
    one_float_channel = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, int(rate), 4 * int(rate), 4, 32)
    body = b"WAVE" + one_float_channel + struct.pack("<4sI", b"data", len(data)) + data
    return struct.pack("<4sI", b"RIFF", len(body)) + body
