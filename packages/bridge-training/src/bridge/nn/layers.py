"""The parts that layers are made of: Megatron's tensor-parallel linear layers, and a norm.

A parameter split over tensor-parallel ranks carries Megatron's `partition_dim`. One that fuses several
source matrices also has `fused_sizes`: each rank holds its share of the first, then of the second, and so on.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from bridge.nn.functional import rms_norm
from bridge.nn.pieces import Piece, Shape, in_sequence, share, whole


def mark(parameter: nn.Parameter, **attributes: Any) -> nn.Parameter:
    """Sets attributes on a parameter, which is how Megatron learns how to treat it."""
    vars(parameter).update(attributes)
    return parameter


def new_parameter(config: TransformerConfig, *shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    """An uninitialised parameter on this rank's device, in the model's precision unless `dtype` is given."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return nn.Parameter(torch.empty(shape, dtype=dtype or config.params_dtype, device=device))


def replicated(config: TransformerConfig, *shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    """A parameter that every tensor-parallel rank holds whole. Megatron sums the gradients of the copies."""
    return mark(new_parameter(config, *shape, dtype=dtype), sequence_parallel=config.sequence_parallel)


class RMSNorm(nn.Module):
    """Root-mean-square normalisation over the last axis, computed in fp32."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = replicated(config, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


@dataclass(frozen=True)
class Layers:
    """Makes one rank's layers. Their values are left for `pieces.fill`."""

    config: TransformerConfig
    groups: ProcessGroupCollection
    transformer_engine: bool = False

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

    def column_linear(self, inputs: int, outputs: tuple[int, ...], bias: bool) -> nn.Module:
        """Column-parallel linear: gathers all tokens, and returns this rank's share of each of the `outputs`."""
        linear = self._linear("ColumnParallelLinear", inputs, sum(outputs), bias=bias, gather_output=False)
        for parameter in linear.parameters():
            mark(parameter, fused_sizes=outputs)
        return linear

    def row_linear(self, inputs: int, outputs: int, bias: bool) -> nn.Module:
        """Row-parallel linear: sums each rank's share of the inputs, and returns this rank's tokens."""
        return self._linear("RowParallelLinear", inputs, outputs, bias=bias, input_is_parallel=True)


def fused_parts(names: list[str], sizes: tuple[int, ...], rest: Shape) -> list[Piece]:
    """The matrices fused in a parameter: a source tensor each, or consecutive rows of one."""
    if len(names) == len(sizes):
        return [whole(name, (size, *rest)) for name, size in zip(names, sizes, strict=True)]
    (name,) = names
    starts = accumulate(sizes, initial=0)
    return [
        Piece(name, (sum(sizes), *rest), (start, *[0] * len(rest)), (size, *rest))
        for start, size in zip(starts, sizes, strict=False)
    ]


def pieces_of(parameter: Tensor, names: list[str], tensor: dist.ProcessGroup) -> list[Piece]:
    """What this tensor-parallel rank's parameter holds of the source tensors `names`."""
    shape = tuple(parameter.shape)
    sizes = getattr(parameter, "fused_sizes", None)
    if sizes is not None:
        parts = fused_parts(names, sizes, shape[1:])
        return in_sequence(share(part, 0, tensor.rank(), tensor.size()) for part in parts)
    if getattr(parameter, "partition_dim", None) == 1:
        return [share(whole(names[0], (shape[0], shape[1] * tensor.size())), 1, tensor.rank(), tensor.size())]
    return [whole(names[0], shape, is_copy=tensor.rank() > 0)]
