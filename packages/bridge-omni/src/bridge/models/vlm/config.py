"""The settings of tasks with media, and of the `vlm` task."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from bridge.data.config import ColumnsConfig, DataConfig
from bridge.settings import Section
from bridge.training.config import ConfigContainer, ModelConfig, OptimizerConfig

VIDEO_SETTINGS = {"video_fps", "video_max_frames", "video_num_frames", "video_sampler", "video_sound"}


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
    reads_caption_files: ClassVar[bool] = True

    columns: MediaColumnsConfig = Field(default_factory=MediaColumnsConfig)
    video_fps: PositiveFloat = 2.0
    """Frames taken from each second of a video."""
    video_max_frames: int = Field(default=16, ge=1, le=4096)
    """The most frames of one video. A longer one is sampled more thinly, over its whole length."""
    video_num_frames: int | None = Field(default=None, ge=1, le=4096)
    """Take this many frames of every video, in place of a rate."""
    video_sampler: Literal["processor", "bridge"] = "processor"
    """Who chooses frames: the model's `processor`, as in its export, or `bridge`, from the middles of equal parts."""
    video_sound: bool = False
    """Let a model that takes sound hear each video's soundtrack."""
    item_settings: bool = True
    """`false` uses every file whole and at its own size, whatever times and sizes its row gives."""

    @property
    def reads_item_settings(self) -> bool:
        return self.item_settings


class MediaModelConfig(ModelConfig):
    processor_options: dict[str, Any] = Field(default_factory=dict)
    """Settings of the image and video processors, such as `{do_image_splitting: false}`. Exports keep them."""
    freeze: Sequence[str] = ()


class VlmModelConfig(MediaModelConfig):
    freeze: Annotated[list[str], BeforeValidator(split_commas)] = ["vision"]  # noqa: RUF012
    """What is not trained: `vision`, `audio`, `projector`, `language`, or paths of modules."""
    freeze_audio: bool | None = None
    """Whether an audio tower is frozen; unset, it is when `model.freeze` has `vision` or `audio`."""
    feature_cache_gib: NonNegativeFloat = 2.0
    """Host memory, on each rank, for a frozen tower's outputs when media come more than once; 0 turns that off."""

    @property
    def frozen_parts(self) -> list[str]:
        others = [name for name in self.freeze if name != "audio"]
        by_default = "vision" in self.freeze or "audio" in self.freeze
        is_frozen = by_default if self.freeze_audio is None else self.freeze_audio
        return [*others, "audio"] if is_frozen else others


class VlmLrScales(Section):
    language: PositiveFloat = 1.0
    """The multiple of `optimizer.lr` at which the decoder learns."""
    vision: PositiveFloat = 1.0
    """The same for the vision tower."""
    audio: PositiveFloat = 1.0
    """The same for the audio tower."""
    projector: PositiveFloat = 1.0
    """The same for the projectors."""


class VlmOptimizerConfig(OptimizerConfig):
    lr_scales: VlmLrScales = Field(default_factory=VlmLrScales)


class MediaConfig(ConfigContainer):
    can_add_tokens: ClassVar[bool] = False

    model: MediaModelConfig = Field(default_factory=MediaModelConfig)
    data: MediaDataConfig = Field(default_factory=MediaDataConfig)


class VlmConfig(MediaConfig):
    task: str = "vlm"
    model: VlmModelConfig = Field(default_factory=VlmModelConfig)
    optimizer: VlmOptimizerConfig = Field(default_factory=VlmOptimizerConfig)


def lr_scales_of(config: ConfigContainer) -> dict[str, float]:
    """Those other than 1, by part."""
    scales = getattr(config.optimizer, "lr_scales", None)
    return {} if scales is None else scales.model_dump(exclude_defaults=True)
