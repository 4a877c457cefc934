"""Writes a sample as an image or a video."""

import os
from fractions import Fraction
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from bridge.errors import ConfigError
from bridge.settings import user_path

STILL_FORMATS = (".png", ".jpg", ".jpeg", ".webp")
MOVING_FORMATS = (".mp4", ".gif")
_WIDEST = {".jpg": 65_500, ".jpeg": 65_500, ".webp": 16_383}


def to_bytes(pixels: Tensor) -> Tensor:
    """[3, ..., height, width] in [-1, 1] to uint8 [..., height, width, 3] on the CPU."""
    brightness = (pixels.float() / 2 + 0.5).clamp(0, 1)
    return (brightness * 255).round().to("cpu", torch.uint8).movedim(0, -1)


def to_image(pixels: Tensor) -> Image.Image:
    """Converts [3, height, width] in [-1, 1] to a Pillow image."""
    return Image.fromarray(to_bytes(pixels).numpy())


def check_destination(path: Path | None, formats: tuple[str, ...] = STILL_FORMATS + MOVING_FORMATS) -> Path:
    """Returns the path of `--out`, or says why it cannot be written. Call it before sampling, which takes minutes."""
    if path is None:
        raise ConfigError(f"Say where to write the sample, as in --out sample{formats[0]}.")
    path = user_path(path)
    if path.suffix.lower() not in formats:
        raise ConfigError(f"--out {path}: the name should end in one of {', '.join(formats)}.")
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if path.is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ConfigError(f"--out {path} cannot be written. Choose another place.")
    return path


def check_strip(path: Path, width: int) -> None:
    """Refuses a still format that cannot hold all frames side by side, which are `width` pixels wide together."""
    limit = _WIDEST.get(path.suffix.lower())
    if limit is not None and width > limit:
        raise ConfigError(f"--out {path}: the frames are {width:,} pixels wide, over its {limit:,}. Use .mp4 or .png.")


def _write_mp4(frames: Tensor, path: Path, fps: float) -> None:
    import av

    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, {"crf": "17"})
        codec = stream.codec_context
        codec.height, codec.width = frames.shape[1:3]
        codec.pix_fmt = "yuv420p"  # what browsers and phones play
        for frame in frames:
            picture = av.VideoFrame.from_ndarray(frame.contiguous().numpy(), format="rgb24")
            container.mux(stream.encode(picture))
        container.mux(stream.encode())  # flushes the encoder


def write_sample(frames: Tensor, path: Path, fps: float = 16) -> None:
    """Writes uint8 [height, width, 3] or [frames, height, width, 3]. A still format gets the frames side by side."""
    frames = frames.reshape(-1, *frames.shape[-3:]).cpu()
    suffix = path.suffix.lower()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if suffix == ".mp4":
            _write_mp4(frames, path, fps)
        elif suffix == ".gif":
            first, *rest = (Image.fromarray(frame.numpy()) for frame in frames)
            first.save(path, save_all=True, append_images=rest, duration=1000 / fps, loop=0)
        else:
            strip = torch.cat(list(frames), dim=1)
            Image.fromarray(strip.numpy()).save(path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write {path}: {error}.") from None
