"""Recordings in the containers that phones and browsers write."""

from pathlib import Path
from typing import Any

import av
import numpy as np

_CODECS = {".m4a": "aac", ".mp4": "aac", ".webm": "libopus", ".opus": "libopus", ".mp3": "libmp3lame", ".flac": "flac"}


def write_sound(path: Path, wave: Any, frames: int = 0, rate: int = 16_000) -> Path:
    """With `frames`, it is the soundtrack of a video with four a second, each lighter than the last."""
    with av.open(path, "w") as file:
        sound: Any = file.add_stream(_CODECS[path.suffix], rate=rate, layout="mono")
        if frames:
            video: Any = file.add_stream("libvpx" if path.suffix == ".webm" else "mpeg4", rate=4, width=64, height=48)
            for number in range(frames):
                file.mux(video.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), 5 * number, np.uint8))))
            file.mux(video.encode())
        frame = av.AudioFrame.from_ndarray(np.asarray(wave, np.float32)[None], "fltp", "mono")
        frame.sample_rate = rate
        frame.pts = 0
        file.mux([*sound.encode(frame), *sound.encode()])
    return path
