"""The settings of tasks with media, and of the `vlm` task."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, PositiveFloat

from bridge.data.config import ColumnsConfig, DataConfig
from bridge.training.config import ConfigContainer, ModelConfig

VIDEO_SETTINGS = {"video_fps", "video_max_frames"}


def split_commas(names: Any) -> Any:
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
    freeze: Annotated[list[str], BeforeValidator(split_commas)] = ["vision"]  # noqa: RUF012
    """What is not trained: `vision`, `projector`, `language`, or paths of modules."""


class MediaConfig(ConfigContainer):
    can_add_tokens: ClassVar[bool] = False

    model: MediaModelConfig = Field(default_factory=MediaModelConfig)
    data: MediaDataConfig = Field(default_factory=MediaDataConfig)


class VlmConfig(MediaConfig):
    task: str = "vlm"
    model: VlmModelConfig = Field(default_factory=VlmModelConfig)
