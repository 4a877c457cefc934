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
from bridge.diffusion.data.examples import NoisedExample
from bridge.diffusion.models.family import DiffusionFamily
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


def empty_transformer(family: DiffusionFamily, dtype: torch.dtype, device: torch.device | str) -> nn.Module:
    """diffusers' transformer with uninitialised weights. The buffers that it computes itself are ready."""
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
    """A micro-batch of one clip. The loss reads the same three fields here as in a `ClipPack`."""

    example: NoisedExample
    guidance: float
    target: Tensor
    loss_weights: Tensor
    loss_count: Tensor

    def to(self, device: torch.device) -> Self:
        moved = {name: getattr(self, name).to(device) for name in ("target", "loss_weights", "loss_count")}
        return replace(self, **moved)


class AsIsDenoiserSpec(DenoiserSpec):
    """Describes a model that trains in diffusers' own modules."""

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
        pieces = {}
        for expert in experts:
            for name, shape in self.family.shapes.items():
                pieces[f"{expert.folder}.{name}"] = [whole(expert.prefix + name, shape)]
        blocks = repeated_blocks(module)
        return Network(module, pieces, blocks, compiled_blocks=blocks)

    def micro_batch(self, examples: Sequence[NoisedExample], guidance: float, runtime: Runtime) -> OneClip:
        (example,) = examples
        family = self.family
        has_loss = torch.full(family.grid(example.target.shape), example.weight > 0)
        if example.clip.conditions.first_frame is not None:
            has_loss[0] = False
        tokens = has_loss.sum(dtype=torch.int32)
        loss_count = tokens.clamp(max=1) if family.averages_per_image else tokens
        token_weight = example.weight * loss_count / tokens.clamp(min=1)
        weights = has_loss.flatten() * token_weight
        return OneClip(example, guidance, family.to_tokens(example.target), weights, loss_count)

    @cached_property
    def _image_layers(self) -> list[list[Shape]]:
        """For each block, the shapes of the linear layers that the image's tokens go through."""
        return [_image_layers_of(block) for block in repeated_blocks(self.family.skeleton)]

    def forward_flops(self, tokens: int) -> tuple[float, float]:
        """Counts a caption's rows as if they went through the image's layers, which are as large as their own."""
        weights = sum(outputs * inputs for layers in self._image_layers for outputs, inputs in layers)
        return 2.0 * tokens * weights, self._attention_flops(tokens)

    def stacks(self, config: ConfigContainer, pack_tokens: int, stage: int) -> list[Stack]:
        width = self.family.width
        size = value_bytes(config)
        kept = []
        for layers in self._image_layers:
            linear_values = sum(outputs + inputs for outputs, inputs in layers)
            kept.append(pack_tokens * (size * linear_values + _OTHER_BYTES_PER_CHANNEL * width))
        return [Stack(kept, pack_tokens * size * width, attended=0.0)]


def _image_layers_of(block: nn.Module) -> list[Shape]:
    shapes = []
    for name, layer in block.named_modules():
        is_for_others = any(word in name for word in _TEXT_LAYERS + _MODULATIONS)
        if isinstance(layer, nn.Linear) and not is_for_others:
            shapes.append(tuple(layer.weight.shape))
    return shapes
