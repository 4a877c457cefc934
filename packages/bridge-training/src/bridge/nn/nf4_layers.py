"""Turns a linear layer into one with a 4-bit weight, in place. It keeps its bias, its hooks and its adapters."""

import functools
from typing import Any

import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor, nn

from bridge.nn.lora import Host
from bridge.nn.nf4 import Nf4Weight


class _Nf4Layer(nn.Module):
    nf4: Nf4Weight
    bias: Tensor | None

    @property
    def weight(self) -> Tensor:
        """For code that reads a layer's weight rather than call it."""
        return self.nf4.restored()

    def _with_bias(self, output: Tensor) -> Tensor:
        return output if self.bias is None else output + self.bias

    def forward(self, x: Tensor) -> Any:
        return self._with_bias(self.nf4.product(x))


class _TransposedLayer(_Nf4Layer):
    @property
    def weight(self) -> Tensor:
        return self.nf4.restored().T


class _ColumnLayer(_Nf4Layer):
    tp_group: dist.ProcessGroup

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        all_tokens = tensor_parallel.gather_from_sequence_parallel_region(x, group=self.tp_group)
        return self._with_bias(self.nf4.product(all_tokens)), None


class _RowLayer(_Nf4Layer):
    tp_group: dist.ProcessGroup

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        partial_sums = self.nf4.product(x)
        own_tokens = tensor_parallel.reduce_scatter_to_sequence_parallel_region(partial_sums, group=self.tp_group)
        return self._with_bias(own_tokens), None


@functools.cache
def _combined(behaviour: Any, original: Any) -> type[nn.Module]:
    return type(f"Nf4{original.__name__}", (behaviour, original), {})


def hold_in_nf4(host: Host, weight: Nf4Weight) -> None:
    """`weight` is [out, in], whatever the layer's own was."""
    by_split = {"output": _ColumnLayer, "input": _RowLayer, None: _TransposedLayer if host.transposed else _Nf4Layer}
    module = host.module
    del module.weight
    module.nf4 = weight
    module.__class__ = _combined(by_split[host.split], type(module))
