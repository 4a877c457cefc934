"""Wan 2.1 and FLUX.1 on Megatron's layers, which take packs of clips."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import nn

from bridge.assembly.memory import value_bytes
from bridge.assembly.spec import Network, Stack, repeated_blocks
from bridge.diffusion.data.examples import NoisedExample
from bridge.diffusion.data.packing import as_sample, pack_samples, padding_multiple
from bridge.diffusion.models.spec import DenoiserSpec
from bridge.training.config import ConfigContainer, ParallelConfig

if TYPE_CHECKING:
    from bridge.diffusion.models.pack import ClipPack
    from bridge.diffusion.models.parts import DenoiserParts
    from bridge.training.runtime.distributed import Runtime

_FLUX_MLP_RATIO = 4


class MappedDenoiserSpec(DenoiserSpec):
    """Describes a model that trains on Megatron's layers, with several clips in a pack."""

    @abstractmethod
    def _network(self, parts: DenoiserParts) -> nn.Module: ...

    @abstractmethod
    def _kept_values(self, tokens: int) -> int:
        """Roughly what one block keeps of a pack for the backward pass."""

    def construct(self, config: ConfigContainer, runtime: Runtime) -> Network:
        from bridge.diffusion.models.parts import DenoiserParts
        from bridge.nn.layers import Layers
        from bridge.training.building import megatron_config

        family = self.family
        settings = megatron_config(config, runtime, num_layers=family.blocks, hidden_size=family.width)
        parts = DenoiserParts(Layers(settings, runtime.groups), family, self.source.settings.keep_attention)
        network = self._network(parts)
        return Network.of(network, parts.layout, repeated_blocks(network))

    def micro_batch(self, examples: Sequence[NoisedExample], guidance: float, runtime: Runtime) -> ClipPack:
        from bridge.diffusion.models.pack import ClipPack

        groups = runtime.groups
        multiple = padding_multiple(groups.tp.size(), groups.cp.size())
        samples = [as_sample(example, self.family, self.source.text_length, multiple) for example in examples]
        return ClipPack.of(pack_samples(samples), guidance, groups.cp.rank(), groups.cp.size())

    def stacks(self, config: ConfigContainer, pack_tokens: int, stage: int) -> list[Stack]:
        family = self.family
        tokens = math.ceil(pack_tokens / config.parallel.ranks_per_replica)
        size = value_bytes(config)
        block_value_size = size if config.model.compile is True else 4  # eager code keeps fp32 intermediates
        block_bytes = self._kept_values(tokens) * block_value_size
        # With attention kept: the block's input, the queries, keys and values, and attention's output.
        kept_tensors = 5 if self.source.settings.keep_attention else 1
        input_bytes = kept_tensors * tokens * family.width * size
        return [Stack([block_bytes] * family.blocks, input_bytes)]


class WanSpec(MappedDenoiserSpec):
    """Wan 2.1 from text to video, with tensor, context and data parallelism."""

    can_keep_attention = True

    def layout_problem(self, parallel: ParallelConfig) -> str | None:
        family = self.family
        if parallel.pipeline > 1 or parallel.expert > 1:
            return "Wan has tensor, context and data parallelism only"
        if family.heads % (parallel.tensor * parallel.context):
            return f"tensor x context must divide the model's {family.heads} heads"
        if family.settings["ffn_dim"] % parallel.tensor:
            return f"tensor must divide the MLP's width of {family.settings['ffn_dim']}"
        return None

    def _network(self, parts: DenoiserParts) -> nn.Module:
        from bridge.diffusion.models.wan_network import WanNetwork

        return WanNetwork(parts)

    def forward_flops(self, tokens: int) -> tuple[float, float]:
        """The caption is left out: its padding is not computed, and the rest is short."""
        family = self.family
        block_weights = family.width * (6 * family.width + 2 * family.settings["ffn_dim"])
        return 2.0 * family.blocks * block_weights * tokens, self._attention_flops(tokens)

    def _kept_values(self, tokens: int) -> int:
        return tokens * (22 * self.family.width + 2 * self.family.settings["ffn_dim"])


class FluxSpec(MappedDenoiserSpec):
    """FLUX.1, with data parallelism."""

    def layout_problem(self, parallel: ParallelConfig) -> str | None:
        return "FLUX has data parallelism only" if parallel.ranks_per_replica * parallel.expert > 1 else None

    def _network(self, parts: DenoiserParts) -> nn.Module:
        from bridge.diffusion.models.flux_network import FluxNetwork

        return FluxNetwork(parts)

    def forward_flops(self, tokens: int) -> tuple[float, float]:
        family = self.family
        block_weights = (4 + 2 * _FLUX_MLP_RATIO) * family.width**2
        return 2.0 * family.blocks * block_weights * tokens, self._attention_flops(tokens)

    def _kept_values(self, tokens: int) -> int:
        return tokens * (16 + 2 * _FLUX_MLP_RATIO) * self.family.width
