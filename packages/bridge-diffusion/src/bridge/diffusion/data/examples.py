"""A clip in latent space, as stored and as a model is asked to denoise it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bridge.diffusion.flow import TIMESTEPS, Flow, noised, velocity
from bridge.nn.seeding import chance


@dataclass(frozen=True)
class Caption:
    text: Tensor
    """[rows, width]. The model sees zeros after these, up to `model.text_length`."""
    pooled: Tensor | None = None
    """FLUX's summary from CLIP."""


@dataclass(frozen=True)
class Clip:
    latents: Tensor
    """Standardised, [channels, frames, rows, columns]. An image has one frame."""
    caption: Caption
    metadata: dict[str, Any] = field(default_factory=dict)
    origin: str = ""


@dataclass(frozen=True)
class Example:
    clip: Clip
    """With noise in its latents."""
    timestep: Tensor
    """An fp32 scalar from 0 to 1000."""
    target: Tensor
    weight: float = 1.0
    """Zero for the filler that keeps a rank without rows in step with the others."""


def draw_example(clip: Clip, flow: Flow, generator: torch.Generator, dropout: float, empty: Caption | None) -> Example:
    """With probability `dropout` the caption becomes `empty`, which is what guidance later steers away from."""
    level, is_dropped = flow.draw(generator), chance(dropout, generator)
    noise = torch.randn(clip.latents.shape, generator=generator)
    caption = empty if is_dropped and empty else clip.caption
    shown = Clip(noised(clip.latents, noise, level), caption, clip.metadata, clip.origin)
    return Example(shown, level * TIMESTEPS, velocity(clip.latents, noise), float(flow.weight(level)))
