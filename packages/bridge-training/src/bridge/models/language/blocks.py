"""`Layers` that know the decoder's width."""

from dataclasses import dataclass

from torch import nn

from bridge.models.language.architecture import Architecture
from bridge.nn.layers import Layers, RMSNorm


@dataclass(frozen=True, kw_only=True)
class Blocks(Layers):
    architecture: Architecture

    def norm(self, size: int | None = None) -> RMSNorm:
        return RMSNorm(self.config, size or self.architecture.hidden_size, self.architecture.norm_eps)

    def column(self, outputs: tuple[int, ...], bias: bool) -> nn.Module:
        return self.column_linear(self.architecture.hidden_size, outputs, bias)

    def row(self, inputs: int, bias: bool) -> nn.Module:
        return self.row_linear(inputs, self.architecture.hidden_size, bias)
