"""Describes Wan or FLUX. Tensors have diffusers' names."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.memory import value_bytes
from bridge.assembly.spec import ModelSpec, Network, Stack, repeated_blocks
from bridge.diffusion.source import PipelineSource
from bridge.nn.pieces import Piece, Shape, Weights
from bridge.nn.seeding import generator_for
from bridge.training.config import ConfigContainer

if TYPE_CHECKING:
    from bridge.training.runtime.distributed import Runtime

_MODULATIONS = ("time_proj.weight", ".linear.weight")


class NewWeights:
    """As for DiT: the output layer and the modulations start at zero. A tensor follows from the seed and its name."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def read(self, piece: Piece) -> Tensor:
        name, shape = piece.name, piece.full_shape
        if name == "proj_out.weight" or name.endswith(("bias", *_MODULATIONS)):
            return torch.zeros(piece.shape)
        if len(shape) == 1:
            return torch.ones(piece.shape)
        values = torch.randn(shape, generator=generator_for(self._seed, name))
        return values[piece.box] / values[0].numel() ** 0.5


class DenoiserSpec(ModelSpec):
    def __init__(self, source: PipelineSource, adapters: AdapterPlan | None) -> None:
        super().__init__(adapters)
        self._source = source
        self._family = source.family

    @property
    def shapes(self) -> dict[str, Shape]:
        return self._family.shapes

    @cached_property
    def linear_layers(self) -> dict[str, Shape]:
        matrices = {name: shape for name, shape in self.shapes.items() if len(shape) == 2}
        plain = self._family.layers_without_adapters
        return {name.removesuffix(".weight"): shape for name, shape in matrices.items() if not name.startswith(plain)}

    def part_of(self, name: str) -> str:
        return "transformer"

    def construct(self, config: ConfigContainer, runtime: Runtime) -> Network:
        from bridge.diffusion.models.flux_network import FluxNetwork
        from bridge.diffusion.models.parts import Parts
        from bridge.diffusion.models.wan_network import WanNetwork
        from bridge.nn.layers import Layers
        from bridge.training.building import megatron_config

        family = self._family
        settings = megatron_config(config, runtime, num_layers=family.blocks, hidden_size=family.width)
        parts = Parts(Layers(settings, runtime.groups), family, self._source.settings.keep_attention)
        network = {"wan": WanNetwork, "flux": FluxNetwork}[family.name](parts)
        return Network.of(network, parts.layout, repeated_blocks(network))

    def open_weights(self, config: ConfigContainer, needed: dict[str, Shape]) -> Weights:
        return NewWeights(config.train.seed) if config.model.init == "random" else self._source.transformer.weights

    def stacks(self, config: ConfigContainer, pack_tokens: int, stage: int) -> list[Stack]:
        family = self._family
        tokens = math.ceil(pack_tokens / config.parallel.ranks_per_replica)
        width = value_bytes(config)
        block = family.kept_values(tokens) * (width if config.model.compile is True else 4)
        # With attention kept: the block's input, the queries, keys and values, and attention's output.
        inputs = tokens * family.width * width * (5 if self._source.settings.keep_attention else 1)
        return [Stack([block] * family.blocks, inputs)]

    def flops(self, lengths: Iterable[int]) -> float:
        """Of the products that the blocks need: no padding and no recomputation. A frozen weight needs no gradient."""
        costs = (self._family.forward_flops(length, self._source.text_length) for length in lengths)
        return sum((2 if self.adapters else 3) * products + 3 * attention for products, attention in costs)
