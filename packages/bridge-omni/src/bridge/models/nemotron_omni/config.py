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
    vision: Location | None = None
    """A SigLIP or CLIP model whose vision tower is joined to the decoder."""
    audio: Location | None = None
    """A Whisper or Parakeet model whose encoder is joined to the decoder."""
    vision_merge: PositiveInt | None = None
    """Each square of this many patches a side becomes one token. Unset: 2."""
    audio_merge: PositiveInt | None = None
    """This many of the encoder's frames become one token. Unset: 4 for Whisper and 1 for Parakeet, or 80 ms."""
    projector_width: PositiveInt | None = None
    """The inner width of new projectors. Unset: twice the decoder's width."""
    freeze: Annotated[list[Part], BeforeValidator(split_commas)] = ["vision", "audio"]  # noqa: RUF012
    """What is not trained: `language`, `vision`, `audio`, `vision_projector`, `audio_projector`."""


class LrScales(Section):
    language: PositiveFloat = 1.0
    """The multiple of `optimizer.lr` at which the decoder learns."""
    vision: PositiveFloat = 1.0
    """The same for the vision tower."""
    audio: PositiveFloat = 1.0
    """The same for the audio tower."""
    vision_projector: PositiveFloat = 1.0
    """The same for the vision projector."""
    audio_projector: PositiveFloat = 1.0
    """The same for the audio projector."""


class OmniOptimizerConfig(OptimizerConfig):
    lr_scales: LrScales = Field(default_factory=LrScales)


class OmniConfig(MediaConfig):
    path_keys: ClassVar[tuple[str, ...]] = (*ConfigContainer.path_keys, "model.vision", "model.audio")

    task: str = "omni"
    model: OmniModelConfig = Field(default_factory=OmniModelConfig)
    optimizer: OmniOptimizerConfig = Field(default_factory=OmniOptimizerConfig)
