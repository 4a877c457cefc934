"""Wan 2.1 and 2.2: video from a text, or from a text and the first frame."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.diffusion.config import SampleConfig
from bridge.diffusion.data.examples import Conditions
from bridge.diffusion.models import original_names
from bridge.diffusion.models.family import DiffusionFamily, Grid
from bridge.diffusion.models.inputs import DenoiserInputs
from bridge.diffusion.schedulers import scheduler_named

if TYPE_CHECKING:
    from bridge.diffusion.source import PipelineSource

_MASK_CHANNELS = 4


class Wan(DiffusionFamily):
    """Text to video, with one transformer or with Wan 2.2's two experts."""

    name = "Wan"
    pipeline_class = "WanPipeline"
    transformer_class = "WanTransformer3DModel"
    example_source = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    masks_text = True
    makes_video = True
    preset = "pretrain"
    averages_per_image = False
    resolution = 632  # 832 x 480 at 16:9
    sample_defaults = SampleConfig(width=832, height=480, frames=81, fps=16, steps=50, guidance=5)
    scheduler_defaults: ClassVar = scheduler_named("unipc", shift=5.0)
    layers_without_adapters = ("condition_embedder.time_", "proj_out")
    original_names = original_names.WAN

    @classmethod
    def describes(cls, index: Mapping[str, Any]) -> bool:
        return super().describes(index) and not index.get("expand_timesteps")

    @classmethod
    def fitting(cls, channels: int, text_width: int) -> dict[str, Any]:
        return {"in_channels": channels, "out_channels": channels, "text_dim": text_width}

    def read_settings(self) -> None:
        settings = self.settings
        self.channels = settings["out_channels"] or settings["in_channels"]
        self.text_width = settings["text_dim"]
        self.image_width = settings["image_dim"]
        self._check_inputs()
        is_even = self.head_size % 2 == 0 and settings["freq_dim"] % 2 == 0
        if tuple(settings["patch_size"]) != self.patch or not settings["cross_attn_norm"] or not is_even:
            raise ValueError("patch_size must be [1, 2, 2], cross_attn_norm on, and head size and freq_dim even")

    def _check_inputs(self) -> None:
        if self.image_width or self.settings["added_kv_proj_dim"] or self.settings["in_channels"] != self.channels:
            raise ValueError("it takes an image as well as a text")

    def velocity(self, model: Any, inputs: DenoiserInputs) -> Tensor:
        text = F.pad(inputs.text, (0, 0, 0, inputs.text_length - len(inputs.text)))
        features = None if inputs.image_features is None else inputs.image_features[None]
        return model(inputs.latents[None], inputs.timestep, text[None], features).sample[0]

    def timestep_options(self, scheduler: Any, steps: int, tokens: int) -> dict[str, Any]:
        return {"num_inference_steps": steps}

    def to_tokens(self, latents: Tensor) -> Tensor:
        """Wan orders a patch's values with the channel last."""
        channels_first = super().to_tokens(latents).unflatten(1, (len(latents), -1))
        return channels_first.transpose(1, 2).flatten(1)

    def from_tokens(self, tokens: Tensor, grid: Grid) -> Tensor:
        channels_first = tokens.unflatten(1, (self.patch[1] * self.patch[2], -1)).transpose(1, 2)
        return super().from_tokens(channels_first, grid)


class WanImageToVideo(Wan):
    """Image to video. Further input channels hold the first frame, and Wan 2.1 also attends to its CLIP features."""

    name = "Wan image-to-video"
    pipeline_class = "WanImageToVideoPipeline"
    example_source = "Wan-AI/Wan2.2-I2V-A14B-Diffusers"
    pictures = range(1, 2)

    @classmethod
    def fitting(cls, channels: int, text_width: int) -> dict[str, Any]:
        return super().fitting(channels, text_width) | {"in_channels": 2 * channels + _MASK_CHANNELS}

    def _check_inputs(self) -> None:
        if self.settings["pos_embed_seq_len"]:
            raise ValueError("it takes a last frame as well as a first")
        if self.settings["in_channels"] != 2 * self.channels + _MASK_CHANNELS:
            raise ValueError("its input channels are not the latents, a mask and a first frame")

    def condition(self, source: PipelineSource, pictures: Sequence[Tensor], frames: int) -> Conditions:
        """The reference is a whole clip, in which grey frames follow the first."""
        (picture,) = pictures
        clip = F.pad(picture, (0, 0, 0, 0, 0, frames - 1))
        reference = source.autoencoder.encode_clip(clip)
        features = source.image_features(picture) if self.image_width else None
        return Conditions((reference,), features)

    def velocity(self, model: Any, inputs: DenoiserInputs) -> Tensor:
        is_given = inputs.latents.new_zeros(_MASK_CHANNELS, *inputs.latents.shape[1:])
        is_given[:, 0] = 1
        stacked = torch.cat([inputs.latents, is_given, *inputs.references])
        return super().velocity(model, replace(inputs, latents=stacked))


class Wan5B(Wan):
    """Wan 2.2's one model for text to video and image to video. A given first frame has a timestep of zero."""

    name = "Wan 2.2 5B"
    example_source = "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
    pictures = range(2)
    keeps_first_frame = True
    resolution = 950  # about 1280 x 704
    sample_defaults = SampleConfig(width=1280, height=704, frames=121, fps=24, steps=50, guidance=5)

    @classmethod
    def describes(cls, index: Mapping[str, Any]) -> bool:
        is_wan = index.get("_class_name") in (Wan.pipeline_class, WanImageToVideo.pipeline_class)
        return is_wan and bool(index.get("expand_timesteps"))

    def condition(self, source: PipelineSource, pictures: Sequence[Tensor], frames: int) -> Conditions:
        return Conditions(first_frame=source.autoencoder.encode_clip(pictures[0]) if pictures else None)

    def velocity(self, model: Any, inputs: DenoiserInputs) -> Tensor:
        if not inputs.has_first_frame:  # one timestep for all tokens gives the same, in less memory
            return super().velocity(model, inputs)
        timesteps = inputs.timestep.expand(self.grid(inputs.latents.shape)).clone()
        timesteps[0] = 0
        return super().velocity(model, replace(inputs, timestep=timesteps.view(1, -1)))
