"""LoRA and DoRA with PEFT's semantics, on linear layers that may be fused and sharded.

Each source matrix inside a fused layer gets an adapter of its own. Under tensor parallelism only
the rank-sized activations between A and B travel.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from bridge.nn.collectives import GroupHandle, gather, scatter
from bridge.nn.context import summed
from bridge.nn.pieces import MAGNITUDE, A, B, Layout, Piece, in_sequence, whole
from bridge.nn.stacks import StackAdapter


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
        weight: Any = self.module.weight
        return weight.T if self.transposed else weight

    @property
    def peers(self) -> GroupHandle | None:
        """The ranks that share the layer, if there are several."""
        return None if self.group is None or self.group.size() == 1 else GroupHandle.of(self.group)


class Adapter(nn.Module):
    def __init__(self, host: Host, outputs: slice, settings: LoraSettings) -> None:
        super().__init__()
        self.host = host
        self.outputs = outputs
        self.settings = settings
        weight = host.weight[outputs]
        self.lora_a = self._parameter(weight.new_zeros(settings.rank, weight.shape[1]), 1, host.split == "input")
        self.lora_b = self._parameter(weight.new_zeros(len(weight), settings.rank), 0, host.split == "output")
        # In fp32, or rounding the magnitude would rescale the untrained model.
        magnitude = weight.new_zeros(len(weight), dtype=torch.float32)
        self.magnitude = self._parameter(magnitude, 0, host.split == "output") if settings.dora else None
        self._starting_squares: Tensor | None = None

    def _parameter(self, data: Tensor, axis: int, is_sharded: bool) -> nn.Parameter:
        parameter = nn.Parameter(data)
        if is_sharded:
            tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, axis, 1)
        elif self.host.split or getattr(self.host.module.weight, "sequence_parallel", False):
            # Each rank's copy sees only that rank's tokens or channels, so Megatron must sum their gradients.
            parameter.sequence_parallel = True  # type: ignore[attr-defined]
        return parameter

    @torch.no_grad()
    def _row_squares(self) -> Tensor:
        adapted = (
            self.host.weight[self.outputs]
            .float()
            .addmm(self.lora_b.float(), self.lora_a.float(), alpha=self.settings.scale)
        )
        return adapted.square().sum(1)

    def _row_norms(self, squares: Tensor) -> Tensor:
        if self.host.split == "input" and self.host.group is not None:
            squares = summed(squares, self.host.group)
        return squares.sqrt()

    def note_starting_norms(self) -> None:
        """Once the layer is loaded, and before it is sharded."""
        if self.magnitude is not None and self._starting_squares is None:
            self._starting_squares = self._row_squares()

    @torch.no_grad()
    def reset_magnitude(self) -> None:
        """After that, on all ranks at once: DoRA then starts by changing nothing."""
        if self.magnitude is not None and self._starting_squares is not None:
            self.magnitude.copy_(self._row_norms(self._starting_squares))

    def stretch(self, width: int) -> Tensor:
        """How much DoRA adds to each of the layer's `width` outputs, as a part of it."""
        assert self.magnitude is not None
        norms = self._row_norms(self._row_squares())
        return F.pad(self.magnitude / norms - 1, (self.outputs.start, width - self.outputs.stop))


class Adapters(nn.ModuleList):
    """All of one layer's. Their matrices are stacked, so that the input is read once."""

    def __init__(self, adapters: list[Adapter]) -> None:
        super().__init__(adapters)
        self.host = adapters[0].host
        self.settings = adapters[0].settings
        self.enabled = True
        self.edges = tuple(edge for adapter in adapters for edge in (adapter.outputs.start, adapter.outputs.stop))
        """The first and the end of each adapter's outputs."""

    @property
    def members(self) -> list[Adapter]:
        return cast(list[Adapter], list(self))

    @property
    def has_dropout(self) -> bool:
        return self.settings.dropout > 0 and self.training

    def down(self) -> Tensor:
        """The A matrices, with LoRA's scale."""
        return torch.cat([adapter.lora_a for adapter in self.members]) * self.settings.scale

    def up(self) -> Tensor:
        """The B matrices."""
        return torch.cat([adapter.lora_b for adapter in self.members])

    def project(self, x: Tensor) -> Tensor:
        """The input in each adapter's rank, side by side."""
        if not self.has_dropout:
            return F.linear(x, self.down())
        # As in PEFT, each adapter has a mask of its own.
        lows = [F.linear(F.dropout(x, self.settings.dropout), adapter.lora_a) for adapter in self.members]
        return torch.cat(lows, dim=-1) * self.settings.scale

    def stretched(self, output: Tensor) -> Tensor:
        """Applies DoRA's magnitudes, if there are any, to the layer's output before its bias."""
        if not self.settings.dora:
            return output
        stretch = torch.stack([adapter.stretch(output.shape[-1]) for adapter in self.members]).sum(0)
        return output + (output * stretch).to(output.dtype)

    def forward(self, x: Tensor, base: Tensor) -> Tensor:
        """The plain form, for a layer that has computed its own output `base`."""
        low = self.project(x)
        peers = self.host.peers
        if peers is not None:
            low = gather(low, peers) if self.host.split == "output" else scatter(low, peers)
        adapted = base
        for adapter, own_low in zip(self.members, low.split(self.settings.rank, dim=-1), strict=True):
            margins = adapter.outputs.start, base.shape[-1] - adapter.outputs.stop
            adapted = adapted + F.pad(F.linear(own_low, adapter.lora_b), margins)
        bias = getattr(self.host.module, "bias", None)
        if not self.settings.dora or bias is None or not bias.numel():
            return self.stretched(adapted)
        return self.stretched(adapted - bias) + bias


def add_adapters_to_output(module: Any, inputs: tuple[Tensor, ...], output: Any) -> Any:
    """A forward hook, for an adapted layer that `linear.take_over` has left alone, such as Transformer Engine's."""
    if not module.adapters.enabled:
        return output
    if isinstance(output, tuple):  # Megatron's layers return (output, bias)
        return module.adapters(inputs[0], output[0]), *output[1:]
    return module.adapters(inputs[0], output)


def _adapter_layout(adapter: Adapter, name: str, pieces: list[Piece]) -> Layout:
    host = adapter.host
    rank = adapter.settings.rank
    if host.transposed:
        pieces = [whole(piece.name, piece.shape[::-1]) for piece in pieces]
    is_copy = host.group is not None and host.group.rank() > 0
    is_layer_a_copy = host.split is None and pieces[0].is_copy
    is_a_copy = is_layer_a_copy or (is_copy and host.split == "output")
    is_b_copy = is_layer_a_copy or (is_copy and host.split == "input")
    inputs = pieces[0].full_shape[1]
    first_input = pieces[0].offset[1]
    own_inputs = pieces[0].shape[1]
    a = Piece(f"{name}.{A}", (rank, inputs), (0, first_input), (rank, own_inputs), is_copy=is_a_copy)
    rows = [Piece(name, own.full_shape[:1], own.offset[:1], own.shape[:1], is_copy=is_b_copy) for own in pieces]
    b = [
        Piece(f"{name}.{B}", (*row.full_shape, rank), (*row.offset, 0), (*row.shape, rank), is_copy=is_b_copy)
        for row in rows
    ]
    layout = {adapter.lora_a: [a], adapter.lora_b: in_sequence(b)}
    if adapter.magnitude is not None:
        layout[adapter.magnitude] = in_sequence(replace(row, name=f"{name}.{MAGNITUDE}") for row in rows)
    return layout


def add_adapters(host: Host, pieces: list[Piece], is_target: Callable[[str], bool], settings: LoraSettings) -> Layout:
    """Adapts the targeted matrices of one layer. The caller fills the adapters."""
    layout: Layout = {}
    adapters: list[Adapter] = []
    width = host.weight.shape[1]
    for weight_name, run in groupby(pieces, key=lambda piece: piece.name):
        name = weight_name.removesuffix(".weight")
        parts = list(run)
        if is_target(name):
            adapters.append(Adapter(host, slice(parts[0].start // width, parts[-1].stop // width), settings))
            layout |= _adapter_layout(adapters[-1], name, parts)
    if adapters:
        host.module.adapters = Adapters(adapters)
    return layout


@contextmanager
def adapters_disabled(model: nn.Module) -> Iterator[None]:
    adapters = [module for module in model.modules() if isinstance(module, Adapters | StackAdapter)]
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True
