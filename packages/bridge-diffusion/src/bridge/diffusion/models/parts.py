"""Makes a network's layers, and notes which of diffusers' tensors each parameter holds."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from bridge.diffusion.models.family import DiffusionFamily
from bridge.diffusion.models.pack import ClipPack
from bridge.nn.context import own_part
from bridge.nn.layers import Layers, pieces_of, replicated
from bridge.nn.pieces import Layout
from bridge.nn.single_stage import SingleStage


class Replicated(nn.Module):
    """A weight and a bias that every tensor-parallel rank holds whole. Called, it is a linear layer."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias)


@dataclass(frozen=True)
class DenoiserParts:
    """Makes layers by their names in diffusers, with the shapes that they have there, and fills in `layout`."""

    layers: Layers
    family: DiffusionFamily
    keep_attention: bool
    layout: Layout = field(default_factory=dict)
    prefix: str = ""

    def within(self, name: str) -> "DenoiserParts":
        """The same, for the names inside the submodule `name`."""
        return replace(self, prefix=f"{self.prefix}{name}.")

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.family.shapes[self.prefix + name]

    def _noted(self, parameter: nn.Parameter, *names: str) -> nn.Parameter:
        self.layout[parameter] = pieces_of(parameter, [self.prefix + name for name in names], self.layers.groups.tp)
        return parameter

    def _noted_layer(self, layer: nn.Module, *names: str) -> nn.Module:
        for kind, parameter in layer.named_parameters():
            self._noted(parameter, *(f"{name}.{kind}" for name in names))
        return layer

    def parameter(self, name: str) -> nn.Parameter:
        """A parameter that every tensor-parallel rank holds whole."""
        dtype = self.family.dtype_for(self.prefix + name, self.layers.config.params_dtype)
        return self._noted(replicated(self.layers.config, *self._shape(name), dtype=dtype), name)

    def sharded(self, name: str) -> nn.Parameter:
        """A vector that is split over the tensor-parallel ranks."""
        return self._noted(self.layers.sharded(self._shape(name)), name)

    def replicated(self, name: str) -> Replicated:
        """A layer whose weight and bias every tensor-parallel rank holds whole."""
        return Replicated(self.parameter(f"{name}.weight"), self.parameter(f"{name}.bias"))

    def column(self, *names: str) -> nn.Module:
        """A column-parallel linear layer. Several names are fused into one product."""
        shapes = [self._shape(f"{name}.weight") for name in names]
        outputs, inputs = zip(*shapes, strict=True)
        return self._noted_layer(self.layers.column_linear(inputs[0], outputs, bias=True), *names)

    def row(self, name: str) -> nn.Module:
        """A row-parallel linear layer."""
        outputs, inputs = self._shape(f"{name}.weight")
        return self._noted_layer(self.layers.row_linear(inputs, outputs, bias=True), name)


class DenoiserMlp(nn.Module):
    """Two linear layers with an activation between them. `first` and `second` are their names in diffusers."""

    def __init__(self, parts: DenoiserParts, first: str, second: str, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.linear_fc1 = parts.column(first)
        self.activation = activation
        self.linear_fc2 = parts.row(second)

    def forward(self, x: Tensor) -> Tensor:
        hidden, _ = self.linear_fc1(x)
        output, _ = self.linear_fc2(self.activation(hidden))
        return output


class Denoiser(SingleStage):
    """Takes a `ClipPack`, and gives the velocity of each of this context-parallel rank's tokens."""

    def __init__(self, parts: DenoiserParts) -> None:
        super().__init__(parts.layers.config)
        self.dtype: torch.dtype = self.config.params_dtype
        self.group: dist.ProcessGroup = parts.layers.groups.tp
        self._is_real = torch.empty(0, dtype=torch.bool)

    def forward(self, pack: ClipPack) -> Tensor:
        self._is_real = pack.is_real
        return self.velocity(pack)

    def velocity(self, pack: ClipPack) -> Tensor:
        raise NotImplementedError

    def real_values(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        """For inspection: a function that cuts the padding from a tensor with a row for each of the pack's tokens."""
        own_is_real = own_part(self._is_real, self.group)
        masks_by_length = {len(self._is_real): self._is_real, len(own_is_real): own_is_real}

        def without_padding(values: Tensor) -> Tensor:
            mask = masks_by_length.get(len(values))
            return values if mask is None else values[mask]

        return without_padding
