"""The settings of the `omni` and `vlm` tasks. `docs/omni.md` describes every key."""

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
    video: str | None = None
    audio: str | None = None


class MediaDataConfig(DataConfig):
    columns: MediaColumnsConfig = Field(default_factory=MediaColumnsConfig)
    video_fps: PositiveFloat = 2.0
    video_max_frames: int = Field(default=16, ge=1, le=4096)


class MediaModelConfig(ModelConfig):
    processor_options: dict[str, Any] = Field(default_factory=dict)


class VlmModelConfig(MediaModelConfig):
    freeze: Annotated[list[str], BeforeValidator(_split_commas)] = ["vision"]  # noqa: RUF012


class OmniModelConfig(MediaModelConfig):
    vision: Location | None = None
    audio: Location | None = None
    vision_merge: PositiveInt | None = None
    audio_merge: PositiveInt | None = None
    projector_width: PositiveInt | None = None
    freeze: Annotated[list[Part], BeforeValidator(_split_commas)] = ["vision", "audio"]  # noqa: RUF012


class LrScales(Section):
    language: PositiveFloat = 1.0
    vision: PositiveFloat = 1.0
    audio: PositiveFloat = 1.0
    vision_projector: PositiveFloat = 1.0
    audio_projector: PositiveFloat = 1.0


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
