"""What both routes of a diffusion model tell the assembly line.

A tensor's name is the one that it has in diffusers, after its expert's prefix.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.spec import ModelSpec
from bridge.diffusion.data.examples import NoisedExample
from bridge.diffusion.experts import holder_of
from bridge.diffusion.source import PipelineSource
from bridge.errors import ConfigError
from bridge.nn.pieces import Piece, Shape, Weights
from bridge.nn.seeding import generator_for
from bridge.training.config import ConfigContainer, ParallelConfig

if TYPE_CHECKING:
    from bridge.training.runtime.distributed import Runtime

_MODULATIONS = ("time_proj.weight", ".linear.weight")


class NewWeights:
    """Random starting weights, each decided by the seed and its name. As in DiT, output and modulations start at 0."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def read(self, piece: Piece) -> Tensor:
        name = piece.name
        shape = piece.full_shape
        is_output = name.endswith("proj_out.weight") and "blocks." not in name
        if is_output or name.endswith(("bias", *_MODULATIONS)):
            return torch.zeros(piece.shape)
        if len(shape) == 1:
            return torch.ones(piece.shape)
        values = torch.randn(shape, generator=generator_for(self._seed, name))
        fan_in = values[0].numel()
        return values[piece.box] / fan_in**0.5


class _ExpertWeights:
    """Reads each tensor from the files of the expert that it belongs to."""

    def __init__(self, source: PipelineSource) -> None:
        self._source = source

    def read(self, piece: Piece) -> Tensor:
        expert = holder_of(self._source.experts, piece.name)
        name = piece.name.removeprefix(expert.prefix)
        return self._source.weights(expert).read(replace(piece, name=name))


class DenoiserSpec(ModelSpec):
    """Describes a diffusion transformer to the assembly line."""

    can_keep_attention = False

    def __init__(self, source: PipelineSource, adapters: AdapterPlan | None) -> None:
        super().__init__(adapters)
        self.source = source
        self.family = source.family

    @abstractmethod
    def layout_problem(self, parallel: ParallelConfig) -> str | None:
        """Why the model cannot run with this parallelism, or None if it can."""

    @abstractmethod
    def micro_batch(self, examples: Sequence[NoisedExample], guidance: float, runtime: Runtime) -> Any:
        """The network's input for some examples. It also has the `target`, `loss_weights` and `loss_count`."""

    @abstractmethod
    def forward_flops(self, tokens: int) -> tuple[float, float]:
        """The FLOPs of one clip's forward pass through the blocks: in linear layers, and in attention."""

    def _attention_flops(self, tokens: int) -> float:
        return 4.0 * self.family.blocks * self.family.width * tokens**2

    def _of_each_expert(self, shapes: dict[str, Shape]) -> dict[str, Shape]:
        return {expert.prefix + name: shape for expert in self.source.trained_experts for name, shape in shapes.items()}

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return self._of_each_expert(self.family.shapes)

    @cached_property
    def linear_layers(self) -> dict[str, Shape]:
        shapes = {}
        for name, module in self.family.skeleton.named_modules():
            if type(module) is nn.Linear and not name.startswith(self.family.layers_without_adapters):
                shapes[name] = tuple(module.weight.shape)
        return self._of_each_expert(shapes)

    def part_of(self, name: str) -> str:
        return holder_of(self.source.experts, name).label or "transformer"

    def open_weights(self, config: ConfigContainer, needed: dict[str, Shape]) -> Weights:
        return NewWeights(config.train.seed) if config.model.init == "random" else _ExpertWeights(self.source)

    def check(self, config: ConfigContainer) -> list[str]:
        if self.source.settings.keep_attention and not self.can_keep_attention:
            raise ConfigError("model.keep_attention is for Wan 2.1 from text to video. Unset it.")
        return super().check(config)

    def flops(self, lengths: Iterable[int]) -> float:
        """The FLOPs of training on clips of these lengths, without padding or recomputation."""
        linear_passes = 2 if self.adapters else 3  # a frozen weight needs no gradient
        costs = map(self.forward_flops, lengths)
        return sum(linear_passes * linear + 3 * attention for linear, attention in costs)
