"""Holds diffusers' transformers in the module that Megatron's schedule calls."""

from collections.abc import Mapping

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from bridge.diffusion.experts import NoiseExpert, expert_at
from bridge.diffusion.models.as_is import OneClip
from bridge.diffusion.models.inputs import DenoiserInputs
from bridge.diffusion.source import PipelineSource
from bridge.nn.single_stage import SingleStage


class AsIsNetwork(SingleStage):
    """The trained experts, each as diffusers' own transformer."""

    def __init__(
        self,
        config: TransformerConfig,
        source: PipelineSource,
        transformers: Mapping[NoiseExpert, nn.Module],
        device: torch.device,
    ) -> None:
        super().__init__(config)
        self._family = source.family
        self._text_length = source.text_length
        self._experts = list(transformers)
        self._device = device
        for expert, transformer in transformers.items():
            self.add_module(expert.folder, transformer)

    def forward(self, batch: OneClip) -> Tensor:
        """The velocity of each token, from the expert that takes the clip's timestep."""
        example = batch.example
        dtype = self.config.params_dtype
        inputs = DenoiserInputs.of(
            example.clip, example.timestep, batch.guidance, self._text_length, dtype, self._device
        )
        expert = expert_at(self._experts, float(example.timestep))
        velocity = self._family.velocity(self.get_submodule(expert.folder), inputs)
        return self._family.to_tokens(velocity)
