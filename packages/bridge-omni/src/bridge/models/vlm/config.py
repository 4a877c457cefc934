"""The settings of tasks with media, and of the `vlm` task."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from bridge.data.config import ColumnsConfig, DataConfig
from bridge.settings import Section
from bridge.training.config import ConfigContainer, FixedVocabularyModelConfig, OptimizerConfig

VIDEO_SETTINGS = {"video_fps", "video_max_frames", "video_num_frames", "video_sampler", "video_sound"}


def split_commas(names: Any) -> Any:
    if names is None or isinstance(names, str):
        return [name.strip() for name in (names or "").split(",") if name.strip()]
    return names


class MediaColumnsConfig(ColumnsConfig):
    """The column names, with those that hold media."""

    image: str | None = None
    """The column with each row's images, if it is not `image`, `images` or `image_path`."""
    video: str | None = None
    """The column with each row's videos, if Bridge does not recognise its name."""
    audio: str | None = None
    """The column with each row's recordings, if Bridge does not recognise its name."""


class MediaDataConfig(DataConfig):
    """The `data` section of a model that takes images, videos or sound."""

    reads_caption_files: ClassVar[bool] = True

    columns: MediaColumnsConfig = Field(default_factory=MediaColumnsConfig)
    video_fps: PositiveFloat = 2.0
    """How many frames to sample from each second of a video."""
    video_max_frames: int = Field(default=16, ge=1, le=4096)
    """The most frames to take from one video. A longer video is sampled more sparsely, over its whole length."""
    video_num_frames: int | None = Field(default=None, ge=1, le=4096)
    """Take exactly this many frames from every video, in place of `data.video_fps`."""
    video_sampler: Literal["processor", "bridge"] = "processor"
    """What picks the frames. `processor` is the model's own, as at inference. `bridge` divides the video into equal
    parts and takes the middle frame of each."""
    video_sound: bool = False
    """Also give each video's soundtrack to a model that takes audio."""
    item_settings: bool = True
    """Apply the start and end times, sizes and frame rates that a row gives for its media. `false` uses each file
    whole, at its own size."""

    @property
    def reads_item_settings(self) -> bool:
        return self.item_settings


class MediaModelConfig(FixedVocabularyModelConfig):
    """The `model` section of a model that takes images, videos or sound."""

    processor_options: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the model's image and video processors, such as `{do_image_splitting: false}`. The exported model
    keeps them."""
    freeze: Sequence[str] = ()


class VlmModelConfig(MediaModelConfig):
    """The `model` section of the `vlm` task."""

    freeze: Annotated[list[str], BeforeValidator(split_commas)] = ["vision"]  # noqa: RUF012
    """The parts that are not trained: `vision`, `audio`, `projector`, `language`, or the paths of modules."""
    freeze_audio: bool | None = None
    """Whether the audio encoder is frozen. Default: true if `model.freeze` has `vision` or `audio`."""
    feature_cache_gib: NonNegativeFloat = 2.0
    """GiB of CPU memory, on each rank, in which a frozen encoder's outputs are kept for media that come up again. 0
    turns the cache off."""

    @property
    def frozen_parts(self) -> list[str]:
        """`freeze`, with `freeze_audio` applied."""
        others = [name for name in self.freeze if name != "audio"]
        by_default = "vision" in self.freeze or "audio" in self.freeze
        is_frozen = by_default if self.freeze_audio is None else self.freeze_audio
        return [*others, "audio"] if is_frozen else others


class VlmLrScales(Section):
    """A learning rate for each part of the model, as a multiple of `optimizer.lr`."""

    language: PositiveFloat = 1.0
    """The language model's learning rate, as a multiple of `optimizer.lr`."""
    vision: PositiveFloat = 1.0
    """The vision encoder's learning rate, as a multiple of `optimizer.lr`."""
    audio: PositiveFloat = 1.0
    """The audio encoder's learning rate, as a multiple of `optimizer.lr`."""
    projector: PositiveFloat = 1.0
    """The projectors' learning rate, as a multiple of `optimizer.lr`."""


class VlmOptimizerConfig(OptimizerConfig):
    lr_scales: VlmLrScales = Field(default_factory=VlmLrScales)


class MediaConfig(ConfigContainer):
    """What the configs of the `vlm` and `omni` tasks share."""

    model: MediaModelConfig = Field(default_factory=MediaModelConfig)
    data: MediaDataConfig = Field(default_factory=MediaDataConfig)


class VlmConfig(MediaConfig):
    """All the settings of a run that trains one of transformers' vision, audio or omni language models."""

    task: str = "vlm"
    model: VlmModelConfig = Field(default_factory=VlmModelConfig)
    optimizer: VlmOptimizerConfig = Field(default_factory=VlmOptimizerConfig)


def lr_scales_of(config: ConfigContainer) -> dict[str, float]:
    """The learning rate multipliers that are not 1, by part of the model."""
    scales = getattr(config.optimizer, "lr_scales", None)
    return {} if scales is None else scales.model_dump(exclude_defaults=True)
