"""The settings of a BAGEL run."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from bridge.data.config import DataConfig, SourceConfig
from bridge.settings import Location, Section
from bridge.training.config import (
    TEXT_KEYS,
    TEXT_TRAIN_KEYS,
    ConfigContainer,
    FixedVocabularyModelConfig,
    LoraConfig,
    TrainConfig,
)

MAX_PACK_TOKENS = 1 << 22
MAX_GRID = 1024

type Part = Literal["understanding", "generation", "vit", "connector"]

_NO_MEANING = "has no meaning for BAGEL"
_DATA_KEYS = ("encoding", "max_bad_rows", "media_root", "pack", "shuffle", "workers")
_STREAMING_KEYS = ("stream", "shuffle_buffer", "readers", "decode_media")


def split_commas(value: object) -> object:
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


def _rising(pair: list[int]) -> list[int]:
    if pair[0] > pair[1]:
        raise ValueError("give the smaller number first")
    return pair


Span = Annotated[
    list[PositiveInt], Field(min_length=2, max_length=2), BeforeValidator(split_commas), AfterValidator(_rising)
]
Probability = Annotated[float, Field(ge=0, le=1)]


class BagelModelConfig(FixedVocabularyModelConfig, without=["backend"], reason=_NO_MEANING):
    """The parts that a BAGEL is made of, and which of them are trained."""

    source: Location | None = None
    """A BAGEL checkpoint, as a folder or a Hub name. To build a new BAGEL, give a Qwen2, Qwen3 or Llama model here,
    with `model.vit` and `model.vae`."""
    vit: Location | None = None
    """The SigLIP vision encoder (ViT) to build a new BAGEL with."""
    vae: Location | None = None
    """The image autoencoder (VAE): an `ae.safetensors` or a diffusers `AutoencoderKL`. Default: the checkpoint's
    own."""
    max_latent_size: int | None = Field(default=None, ge=1, le=MAX_GRID)
    """The longest side of a generated image, in latent tokens; it sets the size of the position embedding. Default: the
    checkpoint's, or 64."""
    latent_patch_size: int | None = Field(default=None, ge=1, le=64)
    """Each square of this many latent pixels a side becomes one token. Default: the checkpoint's, or 2."""
    timestep_shift: PositiveFloat = 1.0
    """The timestep shift. Above 1, training sees more of the noisier levels."""
    freeze: Annotated[list[Part], BeforeValidator(split_commas)] = Field(default_factory=list)
    """The parts of the model that are not trained, as a list or joined by commas."""

    @model_validator(mode="before")
    @classmethod
    def _allow_naming_the_only_backend(cls, values: Any) -> Any:
        is_named = isinstance(values, dict) and values.get("backend") == "megatron"
        return values | {"backend": None} if is_named else values

    @model_validator(mode="after")
    def _trains_something(self) -> Self:
        if len(set(self.freeze)) == 4:
            raise ValueError("model.freeze leaves nothing to train")
        return self


class GroupConfig(SourceConfig):
    """One entry of `data.train` or `data.validation`."""

    weight: NonNegativeFloat | None = None
    """How often this group is drawn, relative to the others. Default: in proportion to its number of rows."""
    mandatory: bool = False
    """Put a sample of this group into every pack."""
    images: Location | None = None
    """The folder that image names are relative to. Default: `data.media_root`, or the data file's folder."""
    parquet_info: Location | None = None
    """The JSON index of the official BAGEL code. Parquet files that it does not list are not read."""


class BagelDataConfig(DataConfig, only=(*_DATA_KEYS, *_STREAMING_KEYS), reason=_NO_MEANING):
    """The groups of data that BAGEL mixes, and the sizes of their images."""

    train: Location | list[Location | GroupConfig] | None = None  # type: ignore[assignment]
    """The training data: a path, or a list of groups. A group has a `path`, and may have `weight`, `mandatory`,
    `images`, `parquet_info` and `split`."""
    validation: Location | list[Location | GroupConfig] | None = None  # type: ignore[assignment]
    """Held-out data, given like `data.train` but without weights. Each row is read once, with fixed noise and no
    dropout."""
    max_length: int = Field(default=16384, ge=2)
    """The longest sample allowed, in tokens, including those of its images and delimiters."""
    overlong: Literal["skip"] = "skip"  # type: ignore[assignment]
    """Samples longer than `data.max_length` are always skipped, and counted."""
    latent_sides: Span | None = None
    """The shortest and longest side, in pixels, of images to generate or edit. Default: 512 and 1024, within
    `model.max_latent_size`."""
    vit_sides: Span | None = None
    """The shortest and longest side, in pixels, of images in conversations. Default: 378 and 980."""
    edit_vit_sides: Span | None = None
    """The shortest and longest side, in pixels, at which the ViT sees an image to edit. Default: 224 and 518."""
    max_pixels: PositiveInt = 2_007_040
    """The most pixels in one image, or in all the images of a conversation together."""
    video_frames: Span = Field(default_factory=lambda: [8, 12])
    """The fewest and the most frames to take from a video."""
    official_quirks: bool = False
    """Copy two quirks of the official code: it shrinks images further than `data.max_pixels` requires, and never merges
    the last two steps of an edit."""

    @model_validator(mode="after")
    def _groups_are_read(self) -> Self:
        train = self.groups()
        if train and all(group.weight == 0 for group in train):
            raise ValueError("at least one group of data.train needs a weight above 0")
        if any(group.weight == 0 and not group.mandatory for group in train):
            raise ValueError("a group with weight 0 would never be read, unless it is mandatory")
        if any(group.mandatory for group in self.groups(validation=True)):
            raise ValueError("validation reads every row once, so no group of it is mandatory")
        return self

    def groups(self, validation: bool = False) -> list[GroupConfig]:
        """The entries of `data.train`, or of `data.validation`, with each plain path made into a group."""
        given = self.validation if validation else self.train
        entries = [given] if isinstance(given, str) else given or []
        return [GroupConfig(path=entry) if isinstance(entry, str) else entry for entry in entries]


class PackingConfig(Section):
    """How samples are joined into packs, and how often their conditions are dropped."""

    expected_tokens: int = Field(default=32768, ge=2, le=MAX_PACK_TOKENS)
    """The target length of a pack: no more samples are added once it has this many tokens."""
    max_tokens: int | None = Field(default=None, ge=2, le=2 * MAX_PACK_TOKENS)
    """The longest that a pack may be; only mandatory samples can exceed it. Default: 9/8 of
    `packing.expected_tokens`."""
    prefer_buffer_before: NonNegativeInt | None = None
    """While a pack has fewer tokens than this, it takes samples from the buffer before new ones. Default: half of
    `packing.expected_tokens`."""
    buffer_size: int = Field(default=50, ge=0, le=10_000)
    """How many samples that did not fit may wait in a buffer for a later pack."""
    text_dropout: Probability = 0.1
    """The probability of leaving out a caption or an instruction, which classifier-free guidance relies on."""
    vit_dropout: Probability = 0.3
    """The probability of leaving out the ViT tokens of an image to edit."""
    vae_dropout: Probability = 0.3
    """The probability of leaving out the clean VAE latents of an image to edit."""

    @model_validator(mode="after")
    def _room_for_the_target(self) -> Self:
        if self.limit < self.expected_tokens:
            raise ValueError("packing.max_tokens is below packing.expected_tokens")
        return self

    @property
    def limit(self) -> int:
        """`max_tokens`, or its default."""
        return self.max_tokens or self.expected_tokens * 9 // 8


class LossConfig(Section):
    """How the loss on text and the loss on images are combined."""

    ce_weight: NonNegativeFloat = 1.0
    """The weight of the text loss: the mean cross entropy over the step's trained tokens."""
    mse_weight: NonNegativeFloat = 1.0
    """The weight of the image loss: the mean squared error over the step's noised latents."""
    ce_reweighting: bool = False
    """Keep long texts from dominating: weight each token by one over the square root of its text's length."""

    @model_validator(mode="after")
    def _teaches(self) -> Self:
        if not (self.ce_weight or self.mse_weight):
            raise ValueError("loss.ce_weight and loss.mse_weight cannot both be 0")
        return self


class BagelLoraConfig(LoraConfig):
    """The `lora` section, with a choice between BAGEL's two experts."""

    expert: Literal["understanding", "generation"] | None = None
    """Add adapters only to this expert's layers. Default: both experts."""

    @model_validator(mode="after")
    def _expert_needs_a_rank(self) -> Self:
        if self.expert and not self.rank:
            raise ValueError("lora.expert needs lora.rank")
        return self


class BagelTrainConfig(TrainConfig, without=(*TEXT_TRAIN_KEYS, "preview"), reason=_NO_MEANING):
    """The `train` section. BAGEL has no previews: `bridge generate` samples from a run."""


class BagelConfig(ConfigContainer, without=TEXT_KEYS, reason=_NO_MEANING):
    """All the settings of a BAGEL run."""

    path_keys: ClassVar[tuple[str, ...]] = (*ConfigContainer.path_keys, "model.vit", "model.vae")

    task: str = "bagel"
    model: BagelModelConfig = Field(default_factory=BagelModelConfig)
    data: BagelDataConfig = Field(default_factory=BagelDataConfig)
    train: BagelTrainConfig = Field(default_factory=BagelTrainConfig)
    lora: BagelLoraConfig = Field(default_factory=BagelLoraConfig)
    packing: PackingConfig = Field(default_factory=PackingConfig)
    loss: LossConfig = Field(default_factory=LossConfig)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.lora.enabled and self.model.freeze:
            raise ValueError("LoRA freezes the whole model; unset model.freeze, and choose layers with lora.expert")
        return self
