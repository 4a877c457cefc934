"""Wan 2.1, text to video."""

from __future__ import annotations

from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from bridge.diffusion.config import SampleConfig
from bridge.diffusion.data.examples import Caption
from bridge.diffusion.models.family import Family, Grid
from bridge.diffusion.schedulers import scheduler_named
from bridge.training.config import ParallelConfig


class Wan(Family):
    name, pipeline_class, transformer_class = "wan", "WanPipeline", "WanTransformer3DModel"
    example_source = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    preset = "pretrain"
    resolution = 632  # 832 x 480 at 16:9
    sample_defaults = SampleConfig(width=832, height=480, frames=81, fps=16, steps=50, guidance=5)
    scheduler_defaults: ClassVar = scheduler_named("unipc", shift=5.0)
    makes_video, masks_text, averages_per_image = True, True, False
    layer_keys = ("num_layers",)
    fp32_names = ("time_embedder", "scale_shift_table", ".norm2.")
    layers_without_adapters = ("condition_embedder.time_", "proj_out")

    @classmethod
    def fitting(cls, channels: int, text_width: int) -> dict[str, Any]:
        return {"in_channels": channels, "out_channels": channels, "text_dim": text_width}

    def _read_settings(self) -> None:
        settings = self.settings
        self.channels, self.text_width = settings["in_channels"], settings["text_dim"]
        if (
            settings["image_dim"]
            or settings["added_kv_proj_dim"]
            or settings["out_channels"] not in (None, self.channels)
        ):
            raise ValueError("it takes an image as well as a text")
        if (
            tuple(settings["patch_size"]) != self.patch
            or not settings["cross_attn_norm"]
            or self.head_size % 2
            or settings["freq_dim"] % 2
        ):
            raise ValueError("patch_size must be [1, 2, 2], cross_attn_norm on, and head size and freq_dim even")

    def layout_problem(self, parallel: ParallelConfig) -> str | None:
        if parallel.pipeline > 1 or parallel.expert > 1:
            return "Wan has tensor, context and data parallelism only"
        if self.heads % (parallel.tensor * parallel.context):
            return f"tensor x context must divide the model's {self.heads} heads"
        if self.settings["ffn_dim"] % parallel.tensor:
            return f"tensor must divide the MLP's width of {self.settings['ffn_dim']}"
        return None

    def to_tokens(self, latents: Tensor) -> Tensor:
        _, rows, columns = self.patch
        cut = latents.unflatten(3, (-1, columns)).unflatten(2, (-1, rows))  # [c, frame, row, y, column, x]
        return cut.permute(1, 2, 4, 3, 5, 0).flatten(3).flatten(0, 2)

    def from_tokens(self, tokens: Tensor, grid: Grid) -> Tensor:
        cut = tokens.view(*grid, *self.patch[1:], -1)  # [frame, row, column, y, x, c]
        return cut.permute(5, 0, 1, 3, 2, 4).flatten(4, 5).flatten(2, 3)

    def predict_in_diffusers(
        self, model: Any, latents: Tensor, timestep: Tensor, caption: Caption, text_length: int, guidance: float
    ) -> Tensor:
        text = F.pad(caption.text, (0, 0, 0, text_length - len(caption.text)))
        latents, text = (tensor[None].to(model.proj_out.weight) for tensor in (latents, text))
        return model(latents, timestep.view(1).to(latents.device), text).sample[0].float()

    def forward_flops(self, tokens: int, text_length: int) -> tuple[float, float]:
        """The caption is left out: its padding is not computed, and the rest is short."""
        per_token = self.width * (6 * self.width + 2 * self.settings["ffn_dim"])
        return 2.0 * self.blocks * per_token * tokens, 4.0 * self.blocks * self.width * tokens**2

    def kept_values(self, tokens: int) -> int:
        return tokens * (22 * self.width + 2 * self.settings["ffn_dim"])
