"""The settings of the `omni` and `vlm` tasks."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from bridge.data.config import ColumnsConfig, DataConfig
from bridge.settings import Location, Section
from bridge.training.config import ConfigContainer, ModelConfig, OptimizerConfig

type Part = Literal["language", "vision", "audio", "vision_projector", "audio_projector"]

VIDEO_SETTINGS = {"video_fps", "video_max_frames"}


def _split_commas(names: Any) -> Any:
    if names is None or isinstance(names, str):
        return [name.strip() for name in (names or "").split(",") if name.strip()]
    return names


class MediaColumnsConfig(ColumnsConfig):
    image: str | None = None
    """The column of images, if it is not `image`, `images` or `image_path`."""
    video: str | None = None
    """The same for videos."""
    audio: str | None = None
    """The same for recordings."""


class MediaDataConfig(DataConfig):
    columns: MediaColumnsConfig = Field(default_factory=MediaColumnsConfig)
    video_fps: PositiveFloat = 2.0
    """Frames taken from each second of a video."""
    video_max_frames: int = Field(default=16, ge=1, le=4096)
    """The most frames of one video. A longer one is sampled more thinly, over its whole length."""


class MediaModelConfig(ModelConfig):
    processor_options: dict[str, Any] = Field(default_factory=dict)
    """Settings of the image and video processors, such as `{do_image_splitting: false}`. Exports keep them."""
    freeze: Sequence[str] = ()


class VlmModelConfig(MediaModelConfig):
    freeze: Annotated[list[str], BeforeValidator(_split_commas)] = ["vision"]  # noqa: RUF012
    """What is not trained: `vision`, `projector`, `language`, or paths of modules."""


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
    freeze: Annotated[list[Part], BeforeValidator(_split_commas)] = ["vision", "audio"]  # noqa: RUF012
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


class MediaConfig(ConfigContainer):
    model: MediaModelConfig = Field(default_factory=MediaModelConfig)
    data: MediaDataConfig = Field(default_factory=MediaDataConfig)


class VlmConfig(MediaConfig):
    task: str = "vlm"
    model: VlmModelConfig = Field(default_factory=VlmModelConfig)


class OmniConfig(MediaConfig):
    path_keys: ClassVar[tuple[str, ...]] = (*ConfigContainer.path_keys, "model.vision", "model.audio")

    task: str = "omni"
    model: OmniModelConfig = Field(default_factory=OmniModelConfig)
    optimizer: OmniOptimizerConfig = Field(default_factory=OmniOptimizerConfig)
