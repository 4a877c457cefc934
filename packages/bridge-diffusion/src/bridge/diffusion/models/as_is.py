"""diffusers' own transformers on the assembly line. They take one clip at a time, since they cannot be packed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from bridge.assembly.memory import value_bytes
from bridge.assembly.spec import Network, Stack, repeated_blocks
from bridge.diffusion.data.examples import Example
from bridge.diffusion.models.family import Family
from bridge.diffusion.models.spec import DenoiserSpec
from bridge.nn.pieces import Shape, whole
from bridge.training.config import ConfigContainer, ParallelConfig

if TYPE_CHECKING:
    from bridge.training.runtime.distributed import Runtime

# By their names: the layers that see only a caption's rows, and those that see one row for the whole clip.
_TEXT_LAYERS = ("add_", "context", "txt_", "attn2.to_k", "attn2.to_v")
_MODULATIONS = ("norm", "_mod")
# Beside its linear layers' inputs and outputs, a block keeps those of its norms and rotations, in fp32.
_OTHER_BYTES_PER_CHANNEL = 40


def empty_transformer(family: Family, dtype: torch.dtype, device: torch.device | str) -> nn.Module:
    """With the tables that it computes itself, and with weights that have yet to be filled."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        model: nn.Module = family.diffusers_class()(**family.settings)
    # One at a time, so that the assembly line can take each one's memory away again until it is loaded.
    for name, shape in family.shapes.items():
        path, _, own_name = name.rpartition(".")
        values = torch.empty(shape, dtype=family.dtype_for(name, dtype), device=device)
        model.get_submodule(path).register_parameter(own_name, nn.Parameter(values))
    return model.to(device)


@dataclass(frozen=True)
class OneClip:
    """A micro-batch. Its loss has the fields of a `Pack`'s."""

    example: Example
    guidance: float
    target: Tensor
    loss_weights: Tensor
    loss_count: Tensor

    def to(self, device: torch.device) -> Self:
        moved = {name: getattr(self, name).to(device) for name in ("target", "loss_weights", "loss_count")}
        return replace(self, **moved)


class AsIsSpec(DenoiserSpec):
    is_packed = False
    overlap_problem = "a model that runs in diffusers may leave some unused"

    def layout_problem(self, parallel: ParallelConfig) -> str | None:
        if parallel.ranks_per_replica * parallel.expert > 1:
            return "this model runs in diffusers' own modules, which have data parallelism only"
        return None

    def check(self, config: ConfigContainer) -> list[str]:
        notices = super().check(config)
        if config.model.recompute == "keep_attention":  # no error, since `auto` may have chosen it
            notices.append(
                "model.recompute=keep_attention recomputes whole blocks here, as attention is diffusers' own"
            )
        return notices

    def construct(self, config: ConfigContainer, runtime: Runtime) -> Network:
        from bridge.diffusion.models.as_is_network import AsIsNetwork
        from bridge.training.building import megatron_config

        experts = self.source.trained_experts
        transformers = {expert: empty_transformer(self.family, runtime.dtype, runtime.device) for expert in experts}
        module = AsIsNetwork(megatron_config(config, runtime), self.source, transformers, runtime.device)
        pieces = {
            f"{expert.folder}.{name}": [whole(expert.prefix + name, shape)]
            for expert in experts
            for name, shape in self.family.shapes.items()
        }
        blocks = repeated_blocks(module)
        return Network(module, pieces, blocks, compiled_blocks=blocks)

    def micro_batch(self, examples: Sequence[Example], guidance: float, runtime: Runtime) -> OneClip:
        (example,) = examples
        family = self.family
        has_loss = torch.full(family.grid(example.target.shape), example.weight > 0)
        if example.clip.conditions.first_frame is not None:
            has_loss[0] = False
        tokens = has_loss.sum(dtype=torch.int32)
        count = tokens.clamp(max=1) if family.averages_per_image else tokens
        weights = has_loss.flatten() * (example.weight * count / tokens.clamp(min=1))
        return OneClip(example, guidance, family.to_tokens(example.target), weights, count)

    @cached_property
    def _block_layers(self) -> list[dict[str, Shape]]:
        """The linear layers of each block, but for its modulations."""
        return [
            {
                name: tuple(layer.weight.shape)
                for name, layer in block.named_modules()
                if isinstance(layer, nn.Linear) and not any(word in name for word in _MODULATIONS)
            }
            for block in repeated_blocks(self.family.skeleton)
        ]

    def forward_flops(self, tokens: int) -> tuple[float, float]:
        """As if a caption's rows went through the image's layers, which are as large as their own."""
        sizes = (outputs * inputs for block in self._block_layers for outputs, inputs in _image_layers(block))
        return 2.0 * tokens * sum(sizes), 4.0 * self.family.blocks * self.family.width * tokens**2

    def stacks(self, config: ConfigContainer, pack_tokens: int, stage: int) -> list[Stack]:
        width = self.family.width
        size = value_bytes(config)
        linear_values = [sum(map(sum, _image_layers(block))) for block in self._block_layers]
        kept = [pack_tokens * (size * values + _OTHER_BYTES_PER_CHANNEL * width) for values in linear_values]
        return [Stack(kept, pack_tokens * size * width, attended=0.0)]


def _image_layers(block: dict[str, Shape]) -> list[Shape]:
    return [shape for name, shape in block.items() if not any(word in name for word in _TEXT_LAYERS)]
