"""What `bridge generate` and `bridge eval` ask of a model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bridge.scores import Score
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


@dataclass(frozen=True)
class Sampling:
    """How the rows of a file are answered."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    seed: int = 0
    measures_loss: bool = False
    """Give the loss of each row's own reply, and write none."""


@dataclass(frozen=True)
class RowResult:
    origin: str
    scores: dict[str, Score]
    prompt: str | None = None
    """The last message that the model saw."""
    reply: str | None = None
    expected: str | None = None
    is_cut_off: bool = False

    def as_json(self) -> dict[str, Any]:
        texts = {"origin": self.origin, "prompt": self.prompt, "reply": self.reply, "expected": self.expected}
        return texts | {"cut_off": self.is_cut_off, "scores": {name: score.mean for name, score in self.scores.items()}}


FILE_FLAGS = {"images": "--image", "audio": "--audio", "videos": "--video", "out": "--out"}
"""The fields that only some tasks accept."""


class NoOptions(Section):
    pass
