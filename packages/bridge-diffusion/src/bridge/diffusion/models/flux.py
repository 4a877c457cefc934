"""FLUX.1, text to image."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bridge.diffusion.config import SampleConfig
from bridge.diffusion.data.examples import Caption
from bridge.diffusion.flow import TIMESTEPS
from bridge.diffusion.models.family import Family, Grid
from bridge.diffusion.schedulers import scheduler_named
from bridge.training.config import ParallelConfig

MLP_RATIO = 4


class Flux(Family):
    name, pipeline_class, transformer_class = "flux", "FluxPipeline", "FluxTransformer2DModel"
    example_source = "black-forest-labs/FLUX.1-dev"
    t5_suffix, preset, resolution = "_2", "flux", 1024
    sample_defaults = SampleConfig(width=1024, height=1024, frames=1, fps=1, steps=28, guidance=1)
    scheduler_defaults: ClassVar = scheduler_named("euler", shift=3.0) | {"use_dynamic_shifting": True}
    makes_video, masks_text, averages_per_image = False, False, True
    layer_keys = ("num_layers", "num_single_layers")

    @classmethod
    def fitting(cls, channels: int, text_width: int) -> dict[str, Any]:
        return {"in_channels": 4 * channels, "out_channels": None, "joint_attention_dim": text_width}

    def _read_settings(self) -> None:
        settings = self.settings
        self.channels, self.text_width = settings["in_channels"] // 4, settings["joint_attention_dim"]
        self.pooled_width, self.takes_guidance = settings["pooled_projection_dim"], settings["guidance_embeds"]
        if settings["out_channels"] not in (None, settings["in_channels"]) or settings["patch_size"] != 1:
            raise ValueError("its output differs in shape from its input")
        axes = settings["axes_dims_rope"]
        if len(axes) != 3 or sum(axes) != self.head_size or any(axis % 2 for axis in axes):
            raise ValueError(f"axes_dims_rope must be three even numbers that add up to {self.head_size}")

    def layout_problem(self, parallel: ParallelConfig) -> str | None:
        return "FLUX has data parallelism only" if parallel.ranks_per_replica * parallel.expert > 1 else None

    def to_tokens(self, latents: Tensor) -> Tensor:
        cut = latents[:, 0].unflatten(2, (-1, 2)).unflatten(1, (-1, 2))  # [c, row, y, column, x]
        return cut.permute(1, 3, 0, 2, 4).flatten(2).flatten(0, 1)

    def from_tokens(self, tokens: Tensor, grid: Grid) -> Tensor:
        cut = tokens.view(*grid, -1, 2, 2)  # [frame, row, column, c, y, x]
        return cut.permute(3, 0, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)

    def predict_in_diffusers(
        self, model: Any, latents: Tensor, timestep: Tensor, caption: Caption, text_length: int, guidance: float
    ) -> Tensor:
        assert caption.pooled is not None
        like, grid = model.proj_out.weight, self.grid(latents.shape)
        tokens, text, pooled = (t[None].to(like) for t in (self.to_tokens(latents), caption.text, caption.pooled))
        exact = torch.tensor([float(timestep), guidance * TIMESTEPS], device=like.device)[:, None]
        exact = exact[: 1 + self.takes_guidance]
        # diffusers rounds these two to the weights' type on their way to the embedding.
        with model.time_text_embed.register_forward_pre_hook(lambda _, inputs: (*exact, inputs[-1])):
            output = model(
                tokens,
                text,
                pooled,
                timestep=exact[0] / TIMESTEPS,
                guidance=exact[1] / TIMESTEPS if self.takes_guidance else None,
                img_ids=torch.cartesian_prod(*map(torch.arange, grid)).to(like.device),
                txt_ids=torch.zeros(text_length, 3, dtype=torch.int64, device=like.device),
            )
        return self.from_tokens(output.sample[0].float(), grid)

    def timestep_options(self, scheduler: Any, steps: int, tokens: int) -> dict[str, Any]:
        settings = scheduler.config
        if settings.get("use_flow_sigmas"):
            return {"num_inference_steps": steps}
        # Larger images get more shift, along a line through two points.
        span = (tokens - settings.base_image_seq_len) / (settings.max_image_seq_len - settings.base_image_seq_len)
        mu = settings.base_shift + span * (settings.max_shift - settings.base_shift)
        return {"sigmas": np.linspace(1, 1 / steps, steps), "mu": mu}

    def forward_flops(self, tokens: int, text_length: int) -> tuple[float, float]:
        joint = tokens + text_length
        products = 2.0 * self.blocks * (4 + 2 * MLP_RATIO) * self.width**2 * joint
        return products, 4.0 * self.blocks * self.width * joint**2

    def kept_values(self, tokens: int) -> int:
        return tokens * (16 + 2 * MLP_RATIO) * self.width
