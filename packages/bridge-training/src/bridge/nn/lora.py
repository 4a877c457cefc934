"""LoRA and DoRA with PEFT's semantics, on linear layers that may be fused and sharded.

Each source matrix inside a fused layer gets an adapter of its own. Under tensor parallelism only
the rank-sized activations between A and B travel.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from bridge.nn.context import summed
from bridge.nn.pieces import MAGNITUDE, A, B, Layout, Piece, in_sequence, whole


@dataclass(frozen=True)
class LoraSettings:
    rank: int
    scale: float
    dropout: float = 0.0
    dora: bool = False


@dataclass(frozen=True)
class Host:
    """A linear layer that can take adapters."""

    module: nn.Module
    split: Literal["output", "input", None] = None
    """Which side tensor parallelism divides. The other side is then divided by tokens."""
    group: dist.ProcessGroup | None = None
    transposed: bool = False
    """The weight is [in, out], as in GPT-2."""

    @property
    def weight(self) -> Tensor:
        weight = self.module.get_parameter("weight")
        return weight.T if self.transposed else weight


class Adapter(nn.Module):
    def __init__(self, host: Host, outputs: slice, settings: LoraSettings) -> None:
        super().__init__()
        self.host, self.outputs, self.settings, self.enabled = host, outputs, settings, True
        weight = host.weight[outputs]
        self.lora_a = self._parameter(weight.new_zeros(settings.rank, weight.shape[1]), 1, host.split == "input")
        self.lora_b = self._parameter(weight.new_zeros(len(weight), settings.rank), 0, host.split == "output")
        # In fp32, or rounding the magnitude would rescale the untrained model.
        self.magnitude = self._parameter(self._row_norms(), 0, host.split == "output") if settings.dora else None

    def _parameter(self, data: Tensor, axis: int, is_sharded: bool) -> nn.Parameter:
        parameter = nn.Parameter(data)
        if is_sharded:
            tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, axis, 1)
        elif self.host.split:  # each rank's copy sees only that rank's tokens, so Megatron must sum their gradients
            parameter.sequence_parallel = True  # type: ignore[attr-defined]
        return parameter

    @torch.no_grad()
    def _row_norms(self) -> Tensor:
        adapted = (
            self.host.weight[self.outputs]
            .float()
            .addmm(self.lora_b.float(), self.lora_a.float(), alpha=self.settings.scale)
        )
        squares = adapted.square().sum(1)
        if self.host.split == "input" and self.host.group is not None:
            squares = summed(squares, self.host.group)
        return squares.sqrt()

    def forward(self, x: Tensor, base: Tensor) -> Tensor:
        low = F.linear(F.dropout(x, self.settings.dropout, self.training), self.lora_a) * self.settings.scale
        if self.host.split == "output":
            low = tensor_parallel.gather_from_sequence_parallel_region(low, group=self.host.group)
        elif self.host.split == "input":
            low = tensor_parallel.reduce_scatter_to_sequence_parallel_region(low, group=self.host.group)
        adapted = torch.addmm(base.flatten(0, -2), low.flatten(0, -2), self.lora_b.T).view(base.shape)
        if self.magnitude is None:
            return adapted
        bias = getattr(self.host.module, "bias", None)
        unbiased = adapted if bias is None or not bias.numel() else adapted - bias[self.outputs]
        return adapted + (unbiased * (self.magnitude / self._row_norms() - 1)).to(base.dtype)


def _apply_adapters(adapters: list[Adapter], module: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> Any:
    if not adapters[0].enabled:
        return output
    base = output[0] if isinstance(output, tuple) else output  # Megatron's layers return (output, bias)
    cuts = sorted({0, base.shape[-1], *(edge for a in adapters for edge in (a.outputs.start, a.outputs.stop))})
    parts = dict(zip(cuts, base.tensor_split(cuts[1:-1], dim=-1), strict=False))
    for adapter in adapters:
        parts[adapter.outputs.start] = adapter(inputs[0], parts[adapter.outputs.start])
    adapted = torch.cat(list(parts.values()), dim=-1) if len(parts) > 1 else parts[0]
    return (adapted, *output[1:]) if isinstance(output, tuple) else adapted


def _adapter_layout(adapter: Adapter, name: str, pieces: list[Piece]) -> Layout:
    host, rank = adapter.host, adapter.settings.rank
    if host.transposed:
        pieces = [whole(piece.name, piece.shape[::-1]) for piece in pieces]
    is_copy = host.group is not None and host.group.rank() > 0
    first = pieces[0]
    a = Piece(f"{name}.{A}", (rank, first.full_shape[1]), (0, first.offset[1]), (rank, first.shape[1]))
    rows = [
        Piece(name, p.full_shape[:1], p.offset[:1], p.shape[:1], is_copy=is_copy and host.split == "input")
        for p in pieces
    ]
    b = [Piece(f"{name}.{B}", (*r.full_shape, rank), (*r.offset, 0), (*r.shape, rank), is_copy=r.is_copy) for r in rows]
    layout = {adapter.lora_a: [replace(a, is_copy=is_copy and host.split == "output")], adapter.lora_b: in_sequence(b)}
    if adapter.magnitude is not None:
        layout[adapter.magnitude] = in_sequence(replace(row, name=f"{name}.{MAGNITUDE}") for row in rows)
    return layout


def add_adapters(host: Host, pieces: list[Piece], is_target: Callable[[str], bool], settings: LoraSettings) -> Layout:
    """Adapts the targeted matrices of one loaded layer. A and B start at zero, for the caller to fill."""
    layout: Layout = {}
    adapters: list[Adapter] = []
    width = host.weight.shape[1]
    for weight_name, run in groupby(pieces, key=lambda piece: piece.name):
        name, parts = weight_name.removesuffix(".weight"), list(run)
        if is_target(name):
            adapters.append(Adapter(host, slice(parts[0].start // width, parts[-1].stop // width), settings))
            layout |= _adapter_layout(adapters[-1], name, parts)
    if adapters:
        host.module.adapters = nn.ModuleList(adapters)
        host.module.register_forward_hook(partial(_apply_adapters, adapters))
    return layout


@contextmanager
def adapters_disabled(model: nn.Module) -> Iterator[None]:
    adapters = [module for module in model.modules() if isinstance(module, Adapter)]
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True
