"""What differs between Wan and FLUX, apart from their networks."""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from bridge.diffusion.config import SampleConfig
from bridge.diffusion.data.examples import Caption
from bridge.errors import ModelError, did_you_mean
from bridge.training.config import ParallelConfig

type Grid = tuple[int, int, int]
"""Frames, rows and columns."""


class Family(ABC):
    """One model's shape, as its diffusers config gives it."""

    name: ClassVar[str]
    pipeline_class: ClassVar[str]
    transformer_class: ClassVar[str]
    example_source: ClassVar[str]
    t5_suffix: ClassVar[str] = ""
    """What follows `text_encoder` and `tokenizer` in the names of the T5's folders."""
    preset: ClassVar[str]
    resolution: ClassVar[int]
    sample_defaults: ClassVar[SampleConfig]
    scheduler_defaults: ClassVar[dict[str, Any]]
    makes_video: ClassVar[bool]
    masks_text: ClassVar[bool]
    """Whether a caption is encoded alone and followed by zeros, or encoded together with its padding."""
    averages_per_image: ClassVar[bool]
    """Otherwise every token of a step counts the same."""
    patch: ClassVar[Grid] = (1, 2, 2)
    layer_keys: ClassVar[tuple[str, ...]]
    fp32_names: ClassVar[tuple[str, ...]] = ()
    """A weight whose name holds one of these stays in fp32."""
    layers_without_adapters: ClassVar[tuple[str, ...]] = ()
    """How the names of those begin, which the network holds whole on every rank."""

    channels: int
    text_width: int
    pooled_width: int | None = None
    takes_guidance: bool = False

    def __init__(self, settings: dict[str, Any], place: str = "model.source") -> None:
        parameters = inspect.signature(self.diffusers_class(), eval_str=True).parameters
        defaults = {key: parameter.default for key, parameter in parameters.items()}
        given = {key: value for key, value in settings.items() if not key.startswith("_")}
        for key in given.keys() - defaults.keys():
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
            _ = self.shapes
            self._read_settings()
        except (ValueError, TypeError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise ModelError(f"{place} describes no {self.name} model that Bridge trains: {reason}.") from None

    @classmethod
    def diffusers_class(cls) -> Any:
        import diffusers

        return getattr(diffusers, cls.transformer_class)

    @classmethod
    @abstractmethod
    def fitting(cls, channels: int, text_width: int) -> dict[str, Any]:
        """The settings that make a new model fit an autoencoder and a text encoder."""

    @abstractmethod
    def _read_settings(self) -> None:
        """Raises `ValueError` for a variant that the network does not implement."""

    @abstractmethod
    def layout_problem(self, parallel: ParallelConfig) -> str | None: ...

    @abstractmethod
    def to_tokens(self, latents: Tensor) -> Tensor:
        """[channels, frames, rows, columns] to [patches, values], by frame, then row, then column."""

    @abstractmethod
    def from_tokens(self, tokens: Tensor, grid: Grid) -> Tensor: ...

    @abstractmethod
    def predict_in_diffusers(
        self, model: Any, latents: Tensor, timestep: Tensor, caption: Caption, text_length: int, guidance: float
    ) -> Tensor:
        """One clip's velocity in fp32, from diffusers' own model."""

    @abstractmethod
    def forward_flops(self, tokens: int, text_length: int) -> tuple[float, float]:
        """Of one clip in the blocks: products with weights, and attention."""

    @abstractmethod
    def kept_values(self, tokens: int) -> int:
        """Roughly what one block keeps of a pack for the backward pass."""

    def timestep_options(self, scheduler: Any, steps: int, tokens: int) -> dict[str, Any]:
        """What this family's pipeline passes to `set_timesteps`."""
        return {"num_inference_steps": steps}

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
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every weight, by its name in diffusers."""
        with torch.device("meta"):
            return {name: tuple(p.shape) for name, p in self.diffusers_class()(**self.settings).named_parameters()}

    def dtype_for(self, name: str, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if any(part in name for part in self.fp32_names) else dtype

    def completed(self, caption: Caption) -> Caption:
        """With zeros for a pooled vector that the model takes and the caption lacks."""
        is_missing = self.pooled_width is not None and caption.pooled is None
        return replace(caption, pooled=torch.zeros(self.pooled_width or 0)) if is_missing else caption

    def grid(self, latent_shape: Sequence[int]) -> Grid:
        frames, rows, columns = (size // patch for size, patch in zip(latent_shape[1:], self.patch, strict=True))
        return frames, rows, columns

    def tokens(self, latent_shape: Sequence[int]) -> int:
        return math.prod(self.grid(latent_shape))
