"""The parts that layers are made of: Megatron's tensor-parallel linear layers, and a norm.

A parameter split over tensor-parallel ranks carries Megatron's `partition_dim`. One that fuses several
source matrices also has `fused_sizes`: each rank holds its share of the first, then of the second, and so on.
"""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from bridge.models.language.architecture import Architecture
from bridge.nn.functional import rms_norm


def mark(parameter: nn.Parameter, **attributes: Any) -> nn.Parameter:
    vars(parameter).update(attributes)
    return parameter


class RMSNorm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = replicated(config, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def new_parameter(config: TransformerConfig, *shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return nn.Parameter(torch.empty(shape, dtype=dtype or config.params_dtype, device=device))


def replicated(config: TransformerConfig, *shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    """Each tensor-parallel rank's copy sees other tokens or heads, so Megatron sums their gradients."""
    return mark(new_parameter(config, *shape, dtype=dtype), sequence_parallel=config.sequence_parallel)


@dataclass(frozen=True)
class Blocks:
    architecture: Architecture
    config: TransformerConfig
    groups: ProcessGroupCollection
    transformer_engine: bool
    recompute: bool

    def norm(self, size: int | None = None) -> RMSNorm:
        return RMSNorm(self.config, size or self.architecture.hidden_size, self.architecture.norm_eps)

    def sharded(self, sizes: tuple[int, ...], *rest: int, dtype: torch.dtype | None = None) -> nn.Parameter:
        """A parameter whose first axis fuses `sizes` and is divided over tensor-parallel ranks."""
        parameter = new_parameter(self.config, sum(sizes) // self.groups.tp.size(), *rest, dtype=dtype)
        tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, 0, 1)
        return mark(parameter, fused_sizes=sizes)

    def _linear(self, kind: str, *sizes: int, **options: Any) -> nn.Module:
        if self.transformer_engine:
            from megatron.core.extensions import transformer_engine

            layer = getattr(transformer_engine, f"TE{kind}")
        else:
            layer = getattr(tensor_parallel, kind)
        shared = {"config": self.config, "init_method": self.config.init_method, "tp_group": self.groups.tp}
        linear: nn.Module = layer(*sizes, skip_bias_add=False, is_expert=False, **shared, **options)
        return linear

    def column(self, outputs: tuple[int, ...], bias: bool) -> nn.Module:
        """From each rank's tokens to all tokens and this rank's share of each output."""
        linear = self._linear(
            "ColumnParallelLinear", self.architecture.hidden_size, sum(outputs), bias=bias, gather_output=False
        )
        for parameter in linear.parameters():
            mark(parameter, fused_sizes=outputs)
        return linear

    def row(self, inputs: int, bias: bool) -> nn.Module:
        """The way back."""
        return self._linear(
            "RowParallelLinear", inputs, self.architecture.hidden_size, bias=bias, input_is_parallel=True
        )
