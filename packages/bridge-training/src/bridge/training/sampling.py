"""What `bridge generate` asks of a model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bridge.settings import Section


@dataclass(frozen=True)
class Request:
    prompt: str
    images: tuple[Path, ...] = ()
    audio: tuple[Path, ...] = ()
    videos: tuple[Path, ...] = ()
    out: Path | None = None
    """Where to write an image or a video."""
    max_new_tokens: int = 256
    temperature: float = 0.0
    seed: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """Values for the task's `sampling_options`, such as the number of denoising steps."""


FILE_FLAGS = {"images": "--image", "audio": "--audio", "videos": "--video", "out": "--out"}
"""The fields that only some tasks accept."""


class NoOptions(Section):
    pass
