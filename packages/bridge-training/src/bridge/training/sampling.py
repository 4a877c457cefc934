"""What `bridge generate` and `bridge eval` ask of a model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bridge.scores import Score
from bridge.settings import Section


@dataclass(frozen=True)
class Request:
    """One prompt for `generate`, with its media and its own sampling settings."""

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
    """Measure the loss of the reply that each row holds, and generate nothing."""


@dataclass(frozen=True)
class RowResult:
    """The model's reply to one row, and its scores. `origin` names the row's file and line."""

    origin: str
    scores: dict[str, Score]
    prompt: str | None = None
    """The last message that the model saw."""
    reply: str | None = None
    expected: str | None = None
    is_cut_off: bool = False

    def as_json(self) -> dict[str, Any]:
        """The row's line in a file of results."""
        texts = {"origin": self.origin, "prompt": self.prompt, "reply": self.reply, "expected": self.expected}
        return texts | {"cut_off": self.is_cut_off, "scores": {name: score.mean for name, score in self.scores.items()}}


FILE_FLAGS = {"images": "--image", "audio": "--audio", "videos": "--video", "out": "--out"}
"""The fields of a `Request` that only some tasks accept, each with its flag."""


class NoOptions(Section):
    """The `sampling_options` of a task that has none."""
