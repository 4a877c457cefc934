"""A clip in latent space, as stored and as a model is asked to denoise it."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from bridge.diffusion.flow import TIMESTEPS, Flow, noised, velocity
from bridge.nn.seeding import chance


@dataclass(frozen=True)
class Caption:
    """A text, encoded."""

    text: Tensor
    """[rows, width]. The model sees zeros after these, up to `model.text_length`."""
    pooled: Tensor | None = None
    """FLUX's summary from CLIP."""


@dataclass(frozen=True)
class Conditions:
    """What a model is given beside its caption, encoded."""

    references: tuple[Tensor, ...] = ()
    """Standardised latents, each [channels, frames, rows, columns]."""
    image_features: Tensor | None = None
    """[rows, width], from an image encoder."""
    first_frame: Tensor | None = None
    """Latents that take the place of the clip's first. They get no noise and have no loss."""

    def with_first_frame(self, latents: Tensor) -> Tensor:
        """The latents, with the given first frame in place of their own."""
        if self.first_frame is None:
            return latents
        return torch.cat([self.first_frame.to(latents), latents[:, 1:]], dim=1)


@dataclass(frozen=True)
class Clip:
    """An encoded video or image, with its caption."""

    latents: Tensor
    """Standardised, [channels, frames, rows, columns]. An image has one frame."""
    caption: Caption
    metadata: dict[str, Any] = field(default_factory=dict)
    origin: str = ""
    conditions: Conditions = Conditions()


@dataclass(frozen=True)
class NoisedExample:
    """A noised clip, and the velocity that the model should predict for it."""

    clip: Clip
    """With noise in its latents."""
    timestep: Tensor
    """An fp32 scalar from 0 to 1000."""
    target: Tensor
    weight: float = 1.0
    """Zero for the filler that keeps a rank without rows in step with the others."""


def draw_example(
    clip: Clip, flow: Flow, generator: torch.Generator, dropout: float, empty: Caption | None, first_frames: float = 0.0
) -> NoisedExample:
    """Draws a noise level and noise for a clip.

    With probability `dropout` the caption becomes `empty`, which is what guidance later steers away from. With
    probability `first_frames` a video is given its first frame.
    """
    level = flow.draw(generator)
    is_dropped = chance(dropout, generator)
    noise = torch.randn(clip.latents.shape, generator=generator)
    conditions = clip.conditions
    if chance(first_frames, generator) and clip.latents.shape[1] > 1:
        conditions = replace(conditions, first_frame=clip.latents[:, :1])
    caption = empty if is_dropped and empty else clip.caption
    shown = replace(clip, latents=noised(clip.latents, noise, level), caption=caption, conditions=conditions)
    return NoisedExample(shown, level * TIMESTEPS, velocity(clip.latents, noise), float(flow.weight(level)))
