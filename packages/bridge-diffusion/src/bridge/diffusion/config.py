"""The settings of diffusion runs. Each field's docstring goes into `docs/configuration.md`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, StringConstraints, field_validator, model_validator

from bridge.data.config import ColumnsConfig, DataConfig
from bridge.settings import Location, Section, refuse_changes
from bridge.training.config import ConfigContainer, DpoConfig, ModelConfig, TrainConfig

MAX_SIDE, MAX_FRAMES, MAX_TEXT_LENGTH = 8192, 1024, 4096
PREPARING_KEYS = (
    "resolution",
    "aspect_ratios",
    "frames",
    "fps",
    "columns",
    "encoding",
    "workers",
    "trigger",
    "caption",
    "references",
    "media_root",
)
"""The keys of `data` that only `bridge prepare` reads."""

_IDLE = "has no effect on a diffusion model"

type Sampler = Literal["uniform", "logit_normal", "lognorm", "mix", "mode"]
type Share = Annotated[float, Field(ge=0, le=1)]
type Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
type Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
type Frames = Annotated[int, Field(ge=1, le=MAX_FRAMES)]
type Rate = Annotated[float, Field(ge=0.1, le=1000)]


class DiffusionModelConfig(ModelConfig):
    pipeline: Location | None = None
    """When `model.source` is a single safetensors file: the diffusers pipeline that has its config and encoders."""
    expert: Literal["high_noise", "low_noise"] | None = None
    """Wan 2.2: train only this expert, on its own noise levels. Default: both, each clip going to one of them."""
    vae: Location | None = None
    """Any diffusers `AutoencoderKL`, applied to each frame, in place of the source's autoencoder."""
    text_encoder: Location | None = None
    """Any T5, mT5 or UMT5 with its tokenizer, in place of the source's."""
    text_length: int | None = Field(default=None, ge=2, le=MAX_TEXT_LENGTH)
    """The rows that a caption is padded to, in training and sampling. Default: an export's own, or 512."""
    architecture: dict[str, Any] = Field(default_factory=dict)
    """For `model.init=random`: settings of diffusers' transformer class, over those of any source."""
    keep_attention: bool = False
    """Wan 2.1 with `model.recompute`: keeps self-attention, the costliest part, for five times the memory per block."""

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.backend not in (None, "megatron"):
            raise ValueError("a diffusion model has one set of layers; leave model.backend unset")
        if self.keep_attention and not self.recompute:
            raise ValueError("model.keep_attention is an exception to model.recompute, which is off")
        if self.architecture and self.init != "random":
            raise ValueError("model.architecture describes a new model, so it needs model.init=random")
        return self


class CaptionColumns(ColumnsConfig):
    file: str | None = None
    """The column with the path of each clip, relative to the table or to `data.media_root`."""
    caption: str | None = None
    """The column with its caption."""
    references: str | None = None
    """For a model that edits: the column with the path of its reference picture, or a list of paths."""

    @model_validator(mode="after")
    def _supported(self) -> Self:
        refuse_changes(self, ColumnsConfig, "data.columns", _IDLE)
        return self


class DiffusionDataConfig(DataConfig):
    columns: CaptionColumns = Field(default_factory=CaptionColumns)
    max_length: int = Field(default=1 << 17, ge=1)
    """The most latent tokens in a clip. A longer one is a bad row."""
    overlong: Literal["error", "truncate"] = "error"
    """Whether a caption longer than `model.text_length` is a bad row, or is cut."""
    resolution: Side | None = None
    """Preparing: a bucket has about this many pixels squared. Default: 632 for Wan, 950 for its 5B, else 1024."""
    aspect_ratios: list[Annotated[float, Field(ge=1, le=16)]] = Field(
        default=[1, 1.333, 1.5, 1.778, 2.333], min_length=1
    )
    """Preparing: the buckets' long side over their short side. Each serves landscape and portrait."""
    frames: Frames | None = None
    """Preparing: the most frames taken from the start of a video. Default: 81."""
    fps: Rate | None = None
    """Preparing: faster videos lose frames to come down to this rate. Default: each keeps its own."""
    trigger: Words | None = None
    """Preparing: a word that takes the place of `[trigger]` in a caption, and is put before one that lacks it."""
    caption: Words | None = None
    """Preparing: the caption of clips that have none. Default: `data.trigger` alone."""
    references: Location | None = None
    """Preparing, for a model that edits: a folder with each image's reference picture, under the same name."""

    @model_validator(mode="after")
    def _supported(self) -> Self:
        sources = {"train", "validation", "validation_share"}
        policies = {"max_length", "overlong", "max_bad_rows", "pack", "shuffle"}
        refuse_changes(self, DataConfig, "data", _IDLE, {*sources, *policies, *PREPARING_KEYS})
        return self


class DiffusionTrainConfig(TrainConfig):
    preview_every: PositiveInt | None = 500
    """Steps between samples of the `train.preview` prompts. The start and the last step always have them."""
    preview_images: list[Location | list[Location]] = Field(default_factory=list)
    """The first frame, or the reference pictures, of each `train.preview` prompt. A single entry serves all."""

    @field_validator("preview_images", mode="before")
    @classmethod
    def _listed(cls, images: Any) -> Any:
        return images if isinstance(images, list | tuple) else [images] if images else []


class FlowConfig(Section):
    """A key that is set wins over the preset."""

    preset: Literal["pretrain", "finetune", "flux"] | None = None
    """Supplies the keys below that are unset. Default: `pretrain` for Wan, and otherwise `flux`."""
    sampler: Sampler | None = None
    """How noise levels are drawn. `lognorm` and `mix` are `logit_normal` with mean 0 and deviation 1."""
    logit_mean: float | None = None
    """The mean of `logit_normal`."""
    logit_std: PositiveFloat | None = None
    """Its standard deviation."""
    shift: PositiveFloat | None = None
    """Above 1, moves training's levels towards noise."""
    mix_uniform_ratio: Share | None = None
    """The share of clips whose level is drawn uniformly instead."""
    sigma_min: Share = 0.0
    """Lower levels are raised to this."""
    sigma_max: Share = 1.0
    """Higher levels are lowered to this."""
    weighted: bool | None = None
    """Multiplies a clip's loss by 1 + shift x level."""
    caption_dropout: Share = 0.0
    """The share of clips trained with the empty caption, which guidance needs."""
    embedded_guidance: PositiveFloat | None = None
    """The guidance value that FLUX-dev is given in training. Default: 3.5, or 4 for FLUX.2."""
    first_frames: Share | None = None
    """Wan 2.2 5B: the share of videos given their first frame. Default: 0, or 1 in an image-to-video pipeline."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.sigma_min > self.sigma_max:
            raise ValueError("flow.sigma_min is above flow.sigma_max")
        return self


class SampleConfig(Section):
    """For previews and exports, and the `key=value` arguments of `bridge generate`."""

    width: Side | None = None
    """In pixels. Default: the commonest in the training data, or 832 for Wan and 1024 for FLUX."""
    height: Side | None = None
    """In pixels. Default: likewise, or 480 and 1024."""
    frames: Frames | None = None
    """Default: likewise, or 81 for Wan."""
    fps: Rate | None = None
    """The rate that a video plays at. Default: likewise, or 16."""
    steps: int | None = Field(default=None, ge=1, le=1000)
    """Denoising steps. Default: 28 for FLUX.1, 4 for the distilled FLUX.2 klein, and otherwise 50."""
    guidance: float | None = Field(default=None, ge=1)
    """The scale of classifier-free guidance; 1 turns it off. Default: 5 for Wan, 1 for distilled FLUX, else 4."""
    low_noise_guidance: float | None = Field(default=None, ge=1)
    """The same for Wan 2.2's low-noise expert. Default: `guidance`."""
    embedded_guidance: PositiveFloat | None = None
    """The guidance value that FLUX-dev takes as an input. Default: 3.5, or 4 for FLUX.2."""
    negative_prompt: str | None = None
    """What guidance steers away from. Default: the empty caption."""
    scheduler: Literal["unipc", "euler"] | None = None
    """Default: the source's, or for a new model `unipc` (Wan) or `euler` (FLUX)."""
    shift: PositiveFloat | None = None
    """A fixed shift for the scheduler. Default: the source's, or 5 for a new Wan."""

    def over(self, defaults: "SampleConfig") -> "SampleConfig":
        return defaults.model_copy(update=self.model_dump(exclude_none=True))


class DiffusionConfig(ConfigContainer):
    can_add_tokens: ClassVar[bool] = False
    path_keys: ClassVar[tuple[str, ...]] = (
        *ConfigContainer.path_keys,
        "model.pipeline",
        "model.vae",
        "model.text_encoder",
    )

    task: str = "wan"
    model: DiffusionModelConfig = Field(default_factory=DiffusionModelConfig)
    data: DiffusionDataConfig = Field(default_factory=DiffusionDataConfig)
    train: DiffusionTrainConfig = Field(default_factory=DiffusionTrainConfig)
    flow: FlowConfig = Field(default_factory=FlowConfig)
    sample: SampleConfig = Field(default_factory=SampleConfig)

    @model_validator(mode="after")
    def _supported(self) -> Self:
        refuse_changes(self.dpo, DpoConfig, "dpo", _IDLE)
        if len(self.train.preview_images) not in (0, 1, len(self.train.preview)):
            raise ValueError("train.preview_images needs one entry, or one for each prompt of train.preview")
        return self
