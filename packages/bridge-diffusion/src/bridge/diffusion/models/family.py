"""Describes one kind of diffusers pipeline: its parts, its conditioning, and how its transformer is called.

A subclass in the entry point group `bridge.diffusion_models` is all that a model needs. It is then prepared, trained,
sampled and exported in diffusers' own modules.
"""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from bridge.diffusion.config import SampleConfig
from bridge.diffusion.data.examples import Caption, Conditions
from bridge.diffusion.models.inputs import DenoiserInputs
from bridge.diffusion.schedulers import scheduler_named
from bridge.errors import ModelError, did_you_mean

if TYPE_CHECKING:
    from bridge.diffusion.source import PipelineSource

type Grid = tuple[int, int, int]
"""Frames, rows and columns."""


class DiffusionFamily(ABC):
    """One model's shape, as its diffusers config gives it. The defaults suit a text-to-image model."""

    name: ClassVar[str]
    pipeline_class: ClassVar[str]
    transformer_class: ClassVar[str]
    example_source: ClassVar[str]

    text_encoder_class: ClassVar[str | None] = None
    """transformers' class, for a model that has `encode_text`. None stands for Wan's and FLUX.1's T5."""
    tokenizer_class: ClassVar[str] = "AutoTokenizer"
    t5_suffix: ClassVar[str] = ""
    """What follows `text_encoder` and `tokenizer` in the names of the T5's folders."""
    masks_text: ClassVar[bool] = False
    """Whether a caption has a row for each of its tokens, or is encoded together with its padding."""

    pictures: ClassVar[range] = range(1)
    """How many pictures a sample may be given."""
    makes_video: ClassVar[bool] = False
    """A video model's picture is its first frame. An image model's pictures are references, of any size."""
    keeps_first_frame: ClassVar[bool] = False
    """A first frame is given as the clip's own first latents, without noise."""

    preset: ClassVar[str] = "flux"
    averages_per_image: ClassVar[bool] = True
    """Otherwise every token of a step counts the same."""
    resolution: ClassVar[int] = 1024
    sample_defaults: ClassVar[SampleConfig] = SampleConfig(
        width=1024, height=1024, frames=1, fps=1, steps=50, guidance=4
    )
    scheduler_defaults: ClassVar[dict[str, Any]] = scheduler_named("euler", shift=3.0) | {"use_dynamic_shifting": True}
    embedded_guidance: ClassVar[float] = 3.5
    """The default, for a model that `takes_guidance`."""

    patch: ClassVar[Grid] = (1, 2, 2)
    layer_keys: ClassVar[tuple[str, ...]] = ("num_layers",)
    obsolete_settings: ClassVar[tuple[str, ...]] = ()
    """Keys of a release's config that diffusers no longer reads."""
    layers_without_adapters: ClassVar[tuple[str, ...]] = ()
    """Prefixes of the names of the linear layers that LoRA leaves alone."""
    original_names: ClassVar[Mapping[str, str]] = {}
    """What single files and ComfyUI call the layers, where diffusers has renamed them."""

    channels: int
    text_width: int
    pooled_width: int | None = None
    image_width: int | None = None
    """The width of the features that the model takes from the pipeline's image encoder."""
    takes_guidance: bool = False

    def __init__(self, settings: dict[str, Any], place: str = "model.source") -> None:
        """Checks a transformer's config against diffusers' class. `place` names the config in errors."""
        parameters = inspect.signature(self.diffusers_class(), eval_str=True).parameters
        defaults = {key: parameter.default for key, parameter in parameters.items()}
        skipped = ("_", "quantization_config", *self.obsolete_settings)
        given = {key: value for key, value in settings.items() if not key.startswith(skipped)}
        unknown = given.keys() - defaults.keys()
        if unknown:
            key = min(unknown)
            raise ModelError(f"{place}: {self.transformer_class} has no setting {key}. {did_you_mean(key, defaults)}")
        self.settings: dict[str, Any] = defaults | given
        for key, value in given.items():
            try:  # also reads 1e-6, which YAML leaves as text
                self.settings[key] = TypeAdapter(parameters[key].annotation).validate_python(value)
            except ValidationError as error:
                raise ModelError(f"{place}: {key} is {str(value)[:40]}. {error.errors()[0]['msg']}.") from None
        try:
            if any(type(value) is int and value < 1 for value in self.settings.values()):
                raise ValueError("every size must be at least 1")
            _ = self.shapes  # builds the skeleton, so that diffusers checks the settings too
            self.read_settings()
        except (ValueError, TypeError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise ModelError(f"{place} describes no {self.name} model that Bridge trains: {reason}.") from None

    @classmethod
    def describes(cls, index: Mapping[str, Any]) -> bool:
        """Whether a pipeline's `model_index.json` is of this family."""
        return bool(index.get("_class_name") == cls.pipeline_class)

    @abstractmethod
    def read_settings(self) -> None:
        """Sets `channels` and `text_width` from `settings`. Raises `ValueError` for a variant that is not described."""

    @abstractmethod
    def velocity(self, model: Any, inputs: DenoiserInputs) -> Tensor:
        """Calls diffusers' transformer as its pipeline does. The result has the shape of `inputs.latents`."""

    @classmethod
    def encode_text(cls, pipeline: Any, text: str, length: int) -> Tensor:
        """Encodes a caption to [rows, width]. The pipeline holds only its text encoder and tokenizer."""
        raise NotImplementedError

    @classmethod
    def text_tokens(cls, pipeline: Any, text: str) -> list[int]:
        """The tokens that count towards `model.text_length`. The pipeline holds only its tokenizer."""
        return list(pipeline.tokenizer(text, verbose=False).input_ids)

    def condition(self, source: PipelineSource, pictures: Sequence[Tensor], frames: int) -> Conditions:
        """Encodes the pictures, each [3, 1, height, width], that a sample of so many frames is given."""
        return Conditions(tuple(source.autoencoder.encode_clip(picture) for picture in pictures))

    def guided(self, velocity: Tensor, unguided: Tensor, scale: float) -> Tensor:
        """Applies classifier-free guidance to the velocities with and without the prompt."""
        return unguided + scale * (velocity - unguided)

    def timestep_options(self, scheduler: Any, steps: int, tokens: int) -> dict[str, Any]:
        """What the pipeline passes to `set_timesteps`."""
        if scheduler.config.get("use_flow_sigmas"):
            return {"num_inference_steps": steps}
        sigmas = np.linspace(1, 1 / steps, steps)
        return {"sigmas": sigmas, "mu": self.log_shift(scheduler.config, steps, tokens)}

    def log_shift(self, scheduler_settings: Any, steps: int, tokens: int) -> float:
        """The scheduler's `mu`. It grows linearly with the tokens, so that larger images get more shift."""
        fewest = scheduler_settings.base_image_seq_len
        span = (tokens - fewest) / (scheduler_settings.max_image_seq_len - fewest)
        return float(scheduler_settings.base_shift * (1 - span) + scheduler_settings.max_shift * span)

    @classmethod
    def fitting(cls, channels: int, text_width: int) -> dict[str, Any]:
        """The settings that make a new model fit an autoencoder and a T5."""
        return {}

    @classmethod
    def diffusers_class(cls) -> Any:
        """The transformer's class in diffusers."""
        import diffusers

        return getattr(diffusers, cls.transformer_class)

    def to_tokens(self, latents: Tensor) -> Tensor:
        """[channels, frames, rows, columns] to [patches, values], by frame, then row, then column."""
        _, rows, columns = self.patch
        cut = latents.unflatten(3, (-1, columns)).unflatten(2, (-1, rows))  # [c, frame, row, y, column, x]
        return cut.permute(1, 2, 4, 0, 3, 5).flatten(3).flatten(0, 2)

    def from_tokens(self, tokens: Tensor, grid: Grid) -> Tensor:
        """The inverse of `to_tokens`."""
        cut = tokens.reshape(*grid, -1, *self.patch[1:])  # [frame, row, column, c, y, x]
        return cut.permute(3, 0, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)

    @property
    def heads(self) -> int:
        return self.settings["num_attention_heads"]

    @property
    def head_size(self) -> int:
        return self.settings["attention_head_dim"]

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def blocks(self) -> int:
        return sum(self.settings[key] for key in self.layer_keys)

    @cached_property
    def skeleton(self) -> Any:
        """diffusers' transformer, with no values."""
        with torch.device("meta"):
            return self.diffusers_class()(**self.settings)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every weight, by its name in diffusers."""
        return {name: tuple(parameter.shape) for name, parameter in self.skeleton.named_parameters()}

    def dtype_for(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """The type of a weight in a model of type `dtype`. diffusers keeps some in fp32."""
        kept_in_fp32 = self.skeleton._keep_in_fp32_modules or ()
        return torch.float32 if set(name.split(".")).intersection(kept_in_fp32) else dtype

    def completed(self, caption: Caption) -> Caption:
        """The caption, with zeros for a pooled vector that the model takes and the caption lacks."""
        if self.pooled_width is not None and caption.pooled is None:
            return replace(caption, pooled=torch.zeros(self.pooled_width))
        return caption

    def grid(self, latent_shape: Sequence[int]) -> Grid:
        """How many patches latents of this shape have along each axis."""
        frames, rows, columns = (size // patch for size, patch in zip(latent_shape[1:], self.patch, strict=True))
        return frames, rows, columns

    def tokens(self, latent_shape: Sequence[int]) -> int:
        """How many patches latents of this shape have in all."""
        return math.prod(self.grid(latent_shape))

    @classmethod
    def picture_problem(cls, count: int) -> str | None:
        """None if a sample may be given `count` pictures, and otherwise a phrase that says how many it takes."""
        if count in cls.pictures:
            return None
        most = cls.pictures[-1]
        if most == 0:
            return f"{cls.name} takes none"
        if len(cls.pictures) == 1:
            return f"{cls.name} takes {most}"
        return f"{cls.name} takes at most {most}"


Family = DiffusionFamily
"""The earlier name of `DiffusionFamily`."""
