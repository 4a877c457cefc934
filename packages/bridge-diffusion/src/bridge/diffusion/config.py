"""The settings of diffusion runs. Each field's docstring goes into `docs/configuration.md`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, StringConstraints, field_validator, model_validator

from bridge.data.config import ColumnsConfig, DataConfig
from bridge.settings import Location, Section
from bridge.training.config import TEXT_KEYS, TEXT_TRAIN_KEYS, ConfigContainer, FixedVocabularyModelConfig, TrainConfig

MAX_SIDE = 8192
MAX_FRAMES = 1024
MAX_TEXT_LENGTH = 4096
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

_TRAINING_KEYS = ("train", "validation", "validation_share", "max_bad_rows", "pack", "shuffle")
_STREAMING_KEYS = ("stream", "shuffle_buffer", "readers")
_NO_EFFECT = "has no effect on a diffusion model"

type Sampler = Literal["uniform", "logit_normal", "lognorm", "mix", "mode"]
type Share = Annotated[float, Field(ge=0, le=1)]
type Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
type Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
type Frames = Annotated[int, Field(ge=1, le=MAX_FRAMES)]
type Rate = Annotated[float, Field(ge=0.1, le=1000)]


class DiffusionModelConfig(FixedVocabularyModelConfig, without=["backend"], reason=_NO_EFFECT):
    """The diffusion transformer, its autoencoder (VAE) and its text encoder."""

    pipeline: Location | None = None
    """If `model.source` is a single safetensors file: the diffusers pipeline to take the config, VAE and text encoders
    from."""
    expert: Literal["high_noise", "low_noise"] | None = None
    """Wan 2.2: train only this one of its two experts, on that expert's noise levels. Default: both, each clip going to
    one of them."""
    vae: Location | None = None
    """A VAE to use in place of the model's own: any diffusers `AutoencoderKL`. It encodes each frame on its own."""
    text_encoder: Location | None = None
    """A text encoder to use in place of the model's own: any T5, mT5 or UMT5, with its tokenizer."""
    text_length: int | None = Field(default=None, ge=2, le=MAX_TEXT_LENGTH)
    """The number of tokens that each caption is padded to, in training and sampling. Default: what a model exported by
    Bridge was trained with, else 512."""
    architecture: dict[str, Any] = Field(default_factory=dict)
    """With `model.init=random`: arguments of diffusers' transformer class, such as `{num_layers: 4}`. They override
    those of `model.source`."""
    keep_attention: bool = False
    """Wan 2.1 with `model.recompute`: do not recompute self-attention, the slowest part. Each block then keeps five
    times the memory."""

    @model_validator(mode="before")
    @classmethod
    def _allow_naming_the_only_backend(cls, values: Any) -> Any:
        is_named = isinstance(values, dict) and values.get("backend") == "megatron"
        return values | {"backend": None} if is_named else values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.keep_attention and not self.recompute:
            raise ValueError("model.keep_attention is an exception to model.recompute, which is off")
        if self.architecture and self.init != "random":
            raise ValueError("model.architecture describes a new model, so it needs model.init=random")
        return self


class CaptionColumns(ColumnsConfig, only=(), reason=_NO_EFFECT):
    """The columns of a table that lists clips and their captions."""

    file: str | None = None
    """The column with each clip's path, relative to the table or to `data.media_root`."""
    caption: str | None = None
    """The column with each clip's caption."""
    references: str | None = None
    """For an editing model: the column with the path of the reference picture, or a list of paths."""


class DiffusionDataConfig(DataConfig, only=(*_TRAINING_KEYS, *_STREAMING_KEYS, *PREPARING_KEYS), reason=_NO_EFFECT):
    """Shards of latents to train on, and how `bridge prepare` makes them from images and videos."""

    columns: CaptionColumns = Field(default_factory=CaptionColumns)
    max_length: int = Field(default=1 << 17, ge=1)
    """The longest clip allowed, in latent tokens. A longer one counts as a bad row."""
    overlong: Literal["error", "truncate"] = "error"
    """What to do with a caption longer than `model.text_length`: count it as a bad row (`error`), or `truncate` it."""
    resolution: Side | None = None
    """For `bridge prepare`: clips are resized to about the area of a square with this side, in pixels. Default: 632 for
    Wan, 950 for Wan 5B, else 1024."""
    aspect_ratios: list[Annotated[float, Field(ge=1, le=16)]] = Field(
        default=[1, 1.333, 1.5, 1.778, 2.333], min_length=1
    )
    """For `bridge prepare`: the aspect ratio buckets, each as long side over short side. Each serves both landscape and
    portrait clips."""
    frames: Frames | None = None
    """For `bridge prepare`: the most frames to take from the start of each video. Default: 81."""
    fps: Rate | None = None
    """For `bridge prepare`: drop frames from faster videos to reach this frame rate. Default: each video keeps its
    own."""
    trigger: Words | None = None
    """For `bridge prepare`: a trigger word. It replaces `[trigger]` in a caption, and is put in front of a caption that
    lacks it."""
    caption: Words | None = None
    """For `bridge prepare`: the caption for clips that have none. Default: `data.trigger` alone."""
    references: Location | None = None
    """For `bridge prepare` with an editing model: a folder that holds each image's reference picture, under the same
    file name."""


class DiffusionTrainConfig(TrainConfig, without=TEXT_TRAIN_KEYS, reason=_NO_EFFECT):
    """The `train` section, with the previews that are drawn during training."""

    preview_every: PositiveInt | None = 500
    """Draw the `train.preview` prompts every N steps. They are always drawn at the start and after the last step."""
    preview_images: list[Location | list[Location]] = Field(default_factory=list)
    """For each `train.preview` prompt, the first frame or the reference pictures. A single entry is used for all
    prompts."""

    @field_validator("preview_images", mode="before")
    @classmethod
    def _listed(cls, images: Any) -> Any:
        if isinstance(images, list | tuple):
            return images
        return [images] if images else []


class FlowConfig(Section):
    """Flow matching: how noise levels (timesteps, from 0 for clean to 1 for pure noise) are drawn and weighted."""

    preset: Literal["pretrain", "finetune", "flux"] | None = None
    """A set of defaults for the other `flow` keys; any key that you set wins. Default: `pretrain` for Wan, else
    `flux`."""
    sampler: Sampler | None = None
    """The distribution that noise levels (timesteps) are drawn from. `lognorm` and `mix` are `logit_normal` with mean 0
    and standard deviation 1."""
    logit_mean: float | None = None
    """The mean of the `logit_normal` distribution."""
    logit_std: PositiveFloat | None = None
    """The standard deviation of the `logit_normal` distribution."""
    shift: PositiveFloat | None = None
    """The timestep shift. Above 1, training sees more of the noisier levels."""
    mix_uniform_ratio: Share | None = None
    """The fraction of clips whose noise level is drawn uniformly, and not from `flow.sampler`."""
    sigma_min: Share = 0.0
    """The lowest noise level to train on. Lower ones are raised to it."""
    sigma_max: Share = 1.0
    """The highest noise level to train on. Higher ones are lowered to it."""
    weighted: bool | None = None
    """Give noisier clips more weight: each clip's loss is multiplied by 1 + shift x noise level."""
    caption_dropout: Share = 0.0
    """The fraction of clips trained with an empty caption, which classifier-free guidance relies on."""
    embedded_guidance: PositiveFloat | None = None
    """The guidance value that a guidance-distilled model such as FLUX-dev gets as an input in training. Default: 3.5,
    or 4 for FLUX.2."""
    first_frames: Share | None = None
    """Wan 2.2 5B: the fraction of videos trained as image-to-video, with their first frame given. Default: 0, or 1 in
    an image-to-video pipeline."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.sigma_min > self.sigma_max:
            raise ValueError("flow.sigma_min is above flow.sigma_max")
        return self


class SampleConfig(Section):
    """How images and videos are generated: in previews, by exports, and by `bridge generate`."""

    width: Side | None = None
    """The width in pixels. Default: the commonest in the training data, else 832 for Wan and 1024 for FLUX."""
    height: Side | None = None
    """The height in pixels. Default: the commonest in the training data, else 480 for Wan and 1024 for FLUX."""
    frames: Frames | None = None
    """The number of frames. Default: the commonest in the training data, else 81 for Wan."""
    fps: Rate | None = None
    """The frame rate that the video plays at. Default: the commonest in the training data, else 16."""
    steps: int | None = Field(default=None, ge=1, le=1000)
    """The number of denoising steps. Default: 28 for FLUX.1, 4 for the distilled FLUX.2 klein, else 50."""
    guidance: float | None = Field(default=None, ge=1)
    """The scale of classifier-free guidance (CFG); 1 turns it off. Default: 5 for Wan, 1 for distilled FLUX, else 4."""
    low_noise_guidance: float | None = Field(default=None, ge=1)
    """The guidance scale for Wan 2.2's low-noise expert. Default: the same as `guidance`."""
    embedded_guidance: PositiveFloat | None = None
    """The guidance value that a guidance-distilled model such as FLUX-dev gets as an input. Default: 3.5, or 4 for
    FLUX.2."""
    negative_prompt: str | None = None
    """The prompt that guidance steers away from. Default: an empty one."""
    scheduler: Literal["unipc", "euler"] | None = None
    """The solver for the denoising steps. Default: the model's own; for a new model, `unipc` (Wan) or `euler`
    (FLUX)."""
    shift: PositiveFloat | None = None
    """A fixed timestep shift for the scheduler. Default: the model's own, or 5 for a new Wan."""

    def over(self, defaults: "SampleConfig") -> "SampleConfig":
        """These settings, with those of `defaults` for the keys that are unset."""
        return defaults.model_copy(update=self.model_dump(exclude_none=True))


class DiffusionConfig(ConfigContainer, without=TEXT_KEYS, reason=_NO_EFFECT):
    """All the settings of a run that trains an image or video diffusion model."""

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
    def _pictures_match_prompts(self) -> Self:
        if len(self.train.preview_images) not in (0, 1, len(self.train.preview)):
            raise ValueError("train.preview_images needs one entry, or one for each prompt of train.preview")
        return self
