"""The settings of a BAGEL run."""

from typing import Annotated, ClassVar, Literal, Self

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
from bridge.settings import Location, Section, refuse_changes
from bridge.training.config import ConfigContainer, DpoConfig, LoraConfig, ModelConfig

MAX_PACK_TOKENS = 1 << 22
MAX_GRID = 1024

type Part = Literal["understanding", "generation", "vit", "connector"]

_IDLE = "has no meaning for BAGEL"
_DATA_KEYS = {
    "train",
    "validation",
    "encoding",
    "max_length",
    "max_bad_rows",
    "pack",
    "shuffle",
    "workers",
    "overlong",
    "media_root",
}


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


class BagelModelConfig(ModelConfig):
    source: Location | None = None
    """A BAGEL checkpoint or, with `vit` and `vae`, a Qwen2, Qwen3 or Llama decoder: a folder or a Hub name."""
    vit: Location | None = None
    """The SigLIP to build a new BAGEL with."""
    vae: Location | None = None
    """An `ae.safetensors` or a diffusers `AutoencoderKL`; unset, the checkpoint's own."""
    max_latent_size: int | None = Field(default=None, ge=1, le=MAX_GRID)
    """Latent tokens along a side of the position grid; unset, the checkpoint's, or 64."""
    latent_patch_size: int | None = Field(default=None, ge=1, le=64)
    """Latents along a side of one token; unset, the checkpoint's, or 2."""
    timestep_shift: PositiveFloat = 1.0
    """Above 1, training sees more of the noisier levels."""
    freeze: Annotated[list[Part], BeforeValidator(split_commas)] = Field(default_factory=list)
    """The parts that are not trained."""

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.backend not in (None, "megatron"):
            raise ValueError("BAGEL runs on Megatron's own layers only; leave model.backend unset")
        if len(set(self.freeze)) == 4:
            raise ValueError("model.freeze leaves nothing to train")
        return self


class GroupConfig(SourceConfig):
    """One entry of `data.train` or `data.validation`."""

    weight: NonNegativeFloat | None = None
    """The group's share of the draws; unset, groups count by their rows."""
    mandatory: bool = False
    """Every pack gets a sample of this group."""
    images: Location | None = None
    """The folder that image names are relative to; unset, `data.media_root` or that of the file that names them."""
    parquet_info: Location | None = None
    """The official JSON index; Parquet files that it does not list are not read."""


class BagelDataConfig(DataConfig):
    train: Location | list[Location | GroupConfig] | None = None  # type: ignore[assignment]
    """A path, or a list of groups with `path`, `weight`, `mandatory`, `images`, `parquet_info` and `split`."""
    validation: Location | list[Location | GroupConfig] | None = None  # type: ignore[assignment]
    """The same without weights; every row is read once, with fixed noise and no dropout."""
    max_length: int = Field(default=16384, ge=2)
    """Tokens in a sample, images and delimiters included."""
    overlong: Literal["skip"] = "skip"  # type: ignore[assignment]
    """Longer samples are skipped and counted."""
    latent_sides: Span | None = None
    """Shortest and longest side of images to draw or edit; unset, 512 and 1024, within the model's grid."""
    vit_sides: Span | None = None
    """The same for images in conversations; unset, 378 and 980."""
    edit_vit_sides: Span | None = None
    """The same for the ViT's view of an image to edit; unset, 224 and 518."""
    max_pixels: PositiveInt = 2_007_040
    """In one image, or in all images of a conversation."""
    video_frames: Span = Field(default_factory=lambda: [8, 12])
    """The fewest and the most frames taken from a video."""
    official_quirks: bool = False
    """Shrink past `max_pixels`, and never merge an edit's last two steps, as the official code does."""

    @model_validator(mode="after")
    def _supported(self) -> Self:
        refuse_changes(self, DataConfig, "data", _IDLE, _DATA_KEYS)
        if (train := self.groups()) and all(group.weight == 0 for group in train):
            raise ValueError("at least one group of data.train needs a weight above 0")
        if any(group.weight == 0 and not group.mandatory for group in train):
            raise ValueError("a group with weight 0 would never be read, unless it is mandatory")
        if any(group.mandatory for group in self.groups(validation=True)):
            raise ValueError("validation reads every row once, so no group of it is mandatory")
        return self

    def groups(self, validation: bool = False) -> list[GroupConfig]:
        given = self.validation if validation else self.train
        entries = [given] if isinstance(given, str) else given or []
        return [GroupConfig(path=entry) if isinstance(entry, str) else entry for entry in entries]


class PackingConfig(Section):
    expected_tokens: int = Field(default=32768, ge=2, le=MAX_PACK_TOKENS)
    """A pack closes once it holds this many."""
    max_tokens: int | None = Field(default=None, ge=2, le=2 * MAX_PACK_TOKENS)
    """Only mandatory samples take a pack past this; unset, 9/8 of `expected_tokens`."""
    prefer_buffer_before: NonNegativeInt | None = None
    """An emptier pack takes waiting samples before new ones; unset, half of `expected_tokens`."""
    buffer_size: int = Field(default=50, ge=0, le=10_000)
    """Samples that may wait for a pack with room."""
    text_dropout: Probability = 0.1
    """The chance that a caption or an instruction is left out, which guidance later relies on."""
    vit_dropout: Probability = 0.3
    """The same for the ViT's view of an image to edit."""
    vae_dropout: Probability = 0.3
    """The same for its clean latents."""

    @model_validator(mode="after")
    def _room_for_the_target(self) -> Self:
        if self.limit < self.expected_tokens:
            raise ValueError("packing.max_tokens is below packing.expected_tokens")
        return self

    @property
    def limit(self) -> int:
        return self.max_tokens or self.expected_tokens * 9 // 8


class LossConfig(Section):
    ce_weight: NonNegativeFloat = 1.0
    """Of the mean cross entropy over the step's labels."""
    mse_weight: NonNegativeFloat = 1.0
    """Of the mean squared error over the step's noised latents."""
    ce_reweighting: bool = False
    """Weight each label by one over the square root of its text's length."""

    @model_validator(mode="after")
    def _teaches(self) -> Self:
        if not (self.ce_weight or self.mse_weight):
            raise ValueError("loss.ce_weight and loss.mse_weight cannot both be 0")
        return self


class BagelLoraConfig(LoraConfig):
    expert: Literal["understanding", "generation"] | None = None
    """Adapt only this expert's layers; unset, both."""

    @model_validator(mode="after")
    def _expert_needs_a_rank(self) -> Self:
        if self.expert and not self.rank:
            raise ValueError("lora.expert needs lora.rank")
        return self


class BagelConfig(ConfigContainer):
    can_add_tokens: ClassVar[bool] = False
    path_keys: ClassVar[tuple[str, ...]] = (*ConfigContainer.path_keys, "model.vit", "model.vae")

    task: str = "bagel"
    model: BagelModelConfig = Field(default_factory=BagelModelConfig)
    data: BagelDataConfig = Field(default_factory=BagelDataConfig)
    lora: BagelLoraConfig = Field(default_factory=BagelLoraConfig)
    packing: PackingConfig = Field(default_factory=PackingConfig)
    loss: LossConfig = Field(default_factory=LossConfig)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        refuse_changes(self.dpo, DpoConfig, "dpo", _IDLE)
        if self.train.preview:
            raise ValueError("train.preview is not available for BAGEL; use `bridge generate` on the run")
        if self.lora.enabled and self.model.freeze:
            raise ValueError("LoRA freezes the whole model; unset model.freeze, and choose layers with lora.expert")
        return self
