"""The settings of the `omni` task."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from bridge.models.vlm.config import (
    VIDEO_SETTINGS,
    MediaConfig,
    MediaDataConfig,
    MediaModelConfig,
    VlmConfig,
    VlmModelConfig,
    split_commas,
)
from bridge.settings import Location, Section
from bridge.training.config import ConfigContainer, OptimizerConfig

__all__ = [
    "VIDEO_SETTINGS",
    "LrScales",
    "MediaConfig",
    "MediaDataConfig",
    "OmniConfig",
    "OmniModelConfig",
    "Part",
    "VlmConfig",
    "VlmModelConfig",
]

type Part = Literal["language", "vision", "audio", "vision_projector", "audio_projector"]


class OmniModelConfig(MediaModelConfig):
    """The encoders that are joined to a language model, and which parts are trained."""

    vision: Location | None = None
    """A SigLIP or CLIP model, whose vision encoder is joined to the language model by a new projector."""
    audio: Location | None = None
    """A Whisper or Parakeet model, whose audio encoder is joined to the language model by a new projector."""
    vision_merge: PositiveInt | None = None
    """Each square of this many image patches a side is merged into one token. Default: 2."""
    audio_merge: PositiveInt | None = None
    """This many frames of the audio encoder are merged into one token. Default: 4 for Whisper and 1 for Parakeet, which
    is 80 ms of sound."""
    projector_width: PositiveInt | None = None
    """The hidden size of new projectors. Default: twice the language model's hidden size."""
    freeze: Annotated[list[Part], BeforeValidator(split_commas)] = ["vision", "audio"]  # noqa: RUF012
    """The parts that are not trained, as a list or joined by commas."""


class LrScales(Section):
    """A learning rate for each part of the model, as a multiple of `optimizer.lr`."""

    language: PositiveFloat = 1.0
    """The language model's learning rate, as a multiple of `optimizer.lr`."""
    vision: PositiveFloat = 1.0
    """The vision encoder's learning rate, as a multiple of `optimizer.lr`."""
    audio: PositiveFloat = 1.0
    """The audio encoder's learning rate, as a multiple of `optimizer.lr`."""
    vision_projector: PositiveFloat = 1.0
    """The vision projector's learning rate, as a multiple of `optimizer.lr`."""
    audio_projector: PositiveFloat = 1.0
    """The audio projector's learning rate, as a multiple of `optimizer.lr`."""


class OmniOptimizerConfig(OptimizerConfig):
    lr_scales: LrScales = Field(default_factory=LrScales)


class OmniConfig(MediaConfig):
    """All the settings of a run that trains Nemotron Omni, or a language model joined to new encoders."""

    path_keys: ClassVar[tuple[str, ...]] = (*ConfigContainer.path_keys, "model.vision", "model.audio")

    task: str = "omni"
    model: OmniModelConfig = Field(default_factory=OmniModelConfig)
    optimizer: OmniOptimizerConfig = Field(default_factory=OmniOptimizerConfig)
