"""Gives a linear layer another product, in place: in 4 bits or in FP8. It keeps its bias, hooks and adapters."""

import functools
from typing import Any, ClassVar

import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor, nn

from bridge.nn.fp8 import fp8_linear
from bridge.nn.lora import Host
from bridge.nn.nf4 import Nf4Weight


class _Layer(nn.Module):
    bias: Tensor | None
    tp_group: dist.ProcessGroup
    divided_side: ClassVar[str | None]
    has_transposed_weight: ClassVar[bool]

    def product(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Any:
        if self.divided_side == "output":
            x = tensor_parallel.gather_from_sequence_parallel_region(x, group=self.tp_group)
        output = self.product(x)
        if self.divided_side == "input":
            output = tensor_parallel.reduce_scatter_to_sequence_parallel_region(output, group=self.tp_group)
        if self.bias is not None:
            output = output + self.bias
        return output if self.divided_side is None else (output, None)  # as Megatron's layers give it


class _Nf4Layer(_Layer):
    nf4: Nf4Weight

    @property
    def weight(self) -> Tensor:
        """For code that reads a layer's weight rather than call it."""
        restored = self.nf4.restored()
        return restored.T if self.has_transposed_weight else restored

    def product(self, x: Tensor) -> Tensor:
        return self.nf4.product(x)


class _Fp8Layer(_Layer):
    weight: Tensor

    def product(self, x: Tensor) -> Tensor:
        return fp8_linear(x, self.weight.T if self.has_transposed_weight else self.weight)


@functools.cache
def _combined(prefix: str, behaviour: Any, original: Any, split: str | None, transposed: bool) -> type[nn.Module]:
    settings = {"divided_side": split, "has_transposed_weight": transposed}
    return type(prefix + original.__name__, (behaviour, original), settings)


def hold_in_nf4(host: Host, weight: Nf4Weight) -> None:
    """`weight` is [out, in], whatever the layer's own was."""
    module: Any = host.module
    del module.weight
    module.nf4 = weight
    module.__class__ = _combined("Nf4", _Nf4Layer, module.__class__, host.split, host.transposed)


def multiply_in_fp8(host: Host) -> None:
    module: Any = host.module
    module.__class__ = _combined("Fp8", _Fp8Layer, module.__class__, host.split, host.transposed)
