"""FLUX.1: text to image, and Kontext, which edits a picture."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bridge.diffusion.config import SampleConfig
from bridge.diffusion.flow import TIMESTEPS
from bridge.diffusion.models import original_names
from bridge.diffusion.models.family import DiffusionFamily
from bridge.diffusion.models.inputs import DenoiserInputs, unrounded


class Flux(DiffusionFamily):
    """FLUX.1, from text to image."""

    name = "FLUX.1"
    pipeline_class = "FluxPipeline"
    transformer_class = "FluxTransformer2DModel"
    example_source = "black-forest-labs/FLUX.1-dev"
    t5_suffix = "_2"
    sample_defaults = SampleConfig(width=1024, height=1024, frames=1, fps=1, steps=28, guidance=1)
    layer_keys = ("num_layers", "num_single_layers")
    original_names = original_names.FLUX

    @classmethod
    def fitting(cls, channels: int, text_width: int) -> dict[str, Any]:
        return {"in_channels": 4 * channels, "out_channels": None, "joint_attention_dim": text_width}

    def read_settings(self) -> None:
        settings = self.settings
        self.channels = settings["in_channels"] // 4
        self.text_width = settings["joint_attention_dim"]
        self.pooled_width = settings["pooled_projection_dim"]
        self.takes_guidance = settings["guidance_embeds"]
        if settings["out_channels"] not in (None, settings["in_channels"]) or settings["patch_size"] != 1:
            raise ValueError("its output differs in shape from its input")
        axes = settings["axes_dims_rope"]
        if len(axes) != 3 or sum(axes) != self.head_size or any(axis % 2 for axis in axes):
            raise ValueError(f"axes_dims_rope must be three even numbers that add up to {self.head_size}")

    def velocity(self, model: Any, inputs: DenoiserInputs) -> Tensor:
        """A reference's tokens follow the image's, as if they were its next frame."""
        assert inputs.pooled is not None
        images = [inputs.latents, *inputs.references]
        grids = [self.grid(image.shape) for image in images]
        positions = [frame_positions(frame, rows, columns) for frame, (_, rows, columns) in enumerate(grids)]
        device = inputs.latents.device
        with unrounded(model.time_text_embed.time_proj, inputs.timestep, inputs.guidance * TIMESTEPS):
            output = model(
                torch.cat([self.to_tokens(image) for image in images])[None],
                inputs.text[None],
                inputs.pooled[None],
                timestep=inputs.timestep / TIMESTEPS,
                guidance=inputs.guidance if self.takes_guidance else None,
                img_ids=torch.cat(positions).to(device),
                txt_ids=torch.zeros(len(inputs.text), 3, dtype=torch.int64, device=device),
            )
        without_references = output.sample[0, : self.tokens(inputs.latents.shape)]
        return self.from_tokens(without_references, grids[0])


class FluxKontext(Flux):
    """FLUX.1 Kontext, which edits one reference picture."""

    name = "FLUX.1 Kontext"
    pipeline_class = "FluxKontextPipeline"
    example_source = "black-forest-labs/FLUX.1-Kontext-dev"
    pictures = range(1, 2)


def frame_positions(frame: int, rows: int, columns: int) -> Tensor:
    """The frame, row and column of each patch of one image, as [rows * columns, 3]."""
    return torch.cartesian_prod(torch.tensor([frame]), torch.arange(rows), torch.arange(columns))
