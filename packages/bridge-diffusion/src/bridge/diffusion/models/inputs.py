"""What one call of a diffusers transformer is given."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from bridge.diffusion.data.examples import Clip


@dataclass(frozen=True)
class DenoiserInputs:
    """One clip on the model's device and in its type, with no batch axis."""

    latents: Tensor
    """Noisy, [channels, frames, rows, columns]."""
    timestep: Tensor
    """fp32 [1], from 0 to 1000."""
    guidance: Tensor
    """fp32 [1], for a model that embeds it."""
    text: Tensor
    text_length: int
    pooled: Tensor | None
    references: tuple[Tensor, ...]
    image_features: Tensor | None
    has_first_frame: bool
    """The first frame of `latents` is given, and has no noise."""

    @classmethod
    def of(
        cls, clip: Clip, timestep: Tensor, guidance: float, text_length: int, dtype: torch.dtype, device: torch.device
    ) -> Self:
        def moved(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.to(device, dtype)

        conditions = clip.conditions
        return cls(
            latents=conditions.with_first_frame(clip.latents).to(device, dtype),
            timestep=timestep.to(device, torch.float32).view(1),
            guidance=torch.tensor([guidance], dtype=torch.float32, device=device),
            text=clip.caption.text.to(device, dtype),
            text_length=text_length,
            pooled=moved(clip.caption.pooled),
            references=tuple(reference.to(device, dtype) for reference in conditions.references),
            image_features=moved(conditions.image_features),
            has_first_frame=conditions.first_frame is not None,
        )


@contextmanager
def unrounded(sinusoids: nn.Module, *values: Tensor) -> Iterator[None]:
    """Replaces the input of a model's sinusoidal embedding with these fp32 values, one for each call.

    In bf16, diffusers would round timestep 999 to 1000.
    """
    remaining = iter(values)
    with sinusoids.register_forward_pre_hook(lambda *_: (next(remaining),)):
        yield


Inputs = DenoiserInputs
"""The earlier name of `DenoiserInputs`."""
