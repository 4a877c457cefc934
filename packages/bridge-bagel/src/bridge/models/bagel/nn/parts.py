"""Makes the model's layers for one device, and records which official tensors each parameter holds.

Sampling uses these as they are, with no process group. Training uses `ShardedParts`.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bridge.nn.functional import rms_norm
from bridge.nn.loss import Vocabulary
from bridge.nn.pieces import Layout, in_sequence, whole


class Linear(nn.Module):
    """Answers as Megatron's linear layers do, with an output and no bias left to add."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return F.linear(x, self.weight, self.bias), None


class Table(nn.Module):
    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class Norm(nn.Module):
    """LayerNorm if it has a bias, otherwise RMSNorm."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, eps: float) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return rms_norm(x, self.weight, self.eps)
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class BagelParts:
    """Values are left for `pieces.fill`. Tokens are the first axis of every input."""

    ranks = 1

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self.layout: Layout = {}

    def _parameter(self, sizes: Mapping[str, int], suffix: str, *rest: int) -> nn.Parameter:
        """Whole on every rank, fusing the named tensors along its first axis."""
        parameter = nn.Parameter(torch.empty(sum(sizes.values()), *rest, dtype=self.dtype, device=self.device))
        self.layout[parameter] = in_sequence(whole(f"{name}.{suffix}", (size, *rest)) for name, size in sizes.items())
        return parameter

    def norm(self, name: str, size: int, eps: float, bias: bool = False) -> Norm:
        sizes = {name: size}
        return Norm(self._parameter(sizes, "weight"), self._parameter(sizes, "bias") if bias else None, eps)

    def table(self, name: str, rows: int, width: int) -> nn.Module:
        return Table(self._parameter({name: rows}, "weight", width))

    def linear(self, inputs: int, outputs: Mapping[str, int], bias: bool = True) -> nn.Module:
        """On each rank's own tokens."""
        return Linear(self._parameter(outputs, "weight", inputs), self._parameter(outputs, "bias") if bias else None)

    def column(self, inputs: int, outputs: Mapping[str, int], bias: bool = True) -> nn.Module:
        """From each rank's tokens to all tokens and its share of each output."""
        return self.linear(inputs, outputs, bias)

    def row(self, inputs: int, outputs: Mapping[str, int], bias: bool = True) -> nn.Module:
        """From all tokens and this rank's share of the inputs to each rank's own tokens."""
        return self.linear(inputs, outputs, bias)

    def vocabulary_table(self, name: str, rows: int, width: int) -> nn.Module:
        """From all ids to the embeddings of each rank's own."""
        return self.table(name, rows, width)

    def vocabulary(self, size: int) -> Vocabulary:
        return Vocabulary(size)

    def all_tokens(self, x: Tensor) -> Tensor:
        return x
