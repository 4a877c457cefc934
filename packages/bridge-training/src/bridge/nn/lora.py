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


class Adapter(nn.Module):
    def __init__(self, host: Host, outputs: slice, settings: LoraSettings) -> None:
        super().__init__()
        self.host, self.outputs, self.settings = host, outputs, settings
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
            # Each rank's copy sees only that rank's tokens, so Megatron must sum their gradients.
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


class _AddProducts(torch.autograd.Function):
    """Adds each adapter's product into its columns of the layer's output, in place: a copy would cost more."""

    @staticmethod
    def forward(ctx: Any, base: Tensor, low: Tensor, outputs: list[slice], *ups: Tensor) -> Tensor:
        ctx.save_for_backward(low, *ups)
        # Not `mark_dirty`, which refuses the views that Megatron's layers return. Autograd still sees the change.
        ctx.outputs, result = outputs, base.detach().contiguous()
        for columns, part, up in zip(outputs, low.chunk(len(ups), dim=1), ups, strict=True):
            result.view(-1, result.shape[-1])[:, columns].addmm_(part, up.T)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        low, *ups = ctx.saved_tensors
        flat = grad.reshape(-1, grad.shape[-1])
        grads = [flat[:, columns] for columns in ctx.outputs]
        grad_low = torch.cat([own @ up for own, up in zip(grads, ups, strict=True)], dim=1)
        # On a CPU, a product with few rows is faster than its transpose.
        grad_ups = ((part.T @ own).T for own, part in zip(grads, low.chunk(len(ups), dim=1), strict=True))
        return grad, grad_low, None, *grad_ups


class Adapters(nn.ModuleList):
    """All of one layer's. Their A matrices are stacked, so that the input is read once."""

    def __init__(self, adapters: list[Adapter]) -> None:
        super().__init__(adapters)
        self.host, self.settings, self.enabled = adapters[0].host, adapters[0].settings, True

    def forward(self, x: Tensor, base: Tensor) -> Tensor:
        settings, width, adapters = self.settings, base.shape[-1], cast(list[Adapter], list(self))
        if settings.dropout and self.training:  # as in PEFT, each adapter has a mask of its own
            low = torch.cat([F.linear(F.dropout(x, settings.dropout), adapter.lora_a) for adapter in adapters], dim=-1)
        else:
            low = F.linear(x, torch.cat([adapter.lora_a for adapter in adapters]))
        if self.host.split == "output":
            low = tensor_parallel.gather_from_sequence_parallel_region(low, group=self.host.group)
        elif self.host.split == "input":
            low = tensor_parallel.reduce_scatter_to_sequence_parallel_region(low, group=self.host.group)
        outputs, ups = [adapter.outputs for adapter in adapters], [adapter.lora_b for adapter in adapters]
        if torch.compiler.is_compiling():  # the compiler does its own work in place
            adapted = base
            for columns, part, up in zip(outputs, (low * settings.scale).chunk(len(ups), dim=-1), ups, strict=True):
                adapted = adapted + F.pad(F.linear(part, up), (columns.start, width - columns.stop))
        else:
            adapted = _AddProducts.apply(base, low.flatten(0, -2) * settings.scale, outputs, *ups)
        if not settings.dora:
            return adapted
        bias = getattr(self.host.module, "bias", None)
        unbiased = adapted if bias is None or not bias.numel() else adapted - bias
        stretch = torch.stack([adapter.stretch(width) for adapter in adapters]).sum(0)
        return adapted + (unbiased * stretch).to(base.dtype)


def _apply_adapters(module: Any, inputs: tuple[Tensor, ...], output: Any) -> Any:
    if not module.adapters.enabled:
        return output
    if isinstance(output, tuple):  # Megatron's layers return (output, bias)
        return module.adapters(inputs[0], output[0]), *output[1:]
    return module.adapters(inputs[0], output)


def _adapter_layout(adapter: Adapter, name: str, pieces: list[Piece]) -> Layout:
    host, rank = adapter.host, adapter.settings.rank
    if host.transposed:
        pieces = [whole(piece.name, piece.shape[::-1]) for piece in pieces]
    is_copy = host.group is not None and host.group.rank() > 0
    is_layer_a_copy = host.split is None and pieces[0].is_copy
    first = pieces[0]
    a = Piece(f"{name}.{A}", (rank, first.full_shape[1]), (0, first.offset[1]), (rank, first.shape[1]))
    rows = [
        Piece(
            name,
            p.full_shape[:1],
            p.offset[:1],
            p.shape[:1],
            is_copy=is_layer_a_copy or (is_copy and host.split == "input"),
        )
        for p in pieces
    ]
    b = [Piece(f"{name}.{B}", (*r.full_shape, rank), (*r.offset, 0), (*r.shape, rank), is_copy=r.is_copy) for r in rows]
    a = replace(a, is_copy=is_layer_a_copy or (is_copy and host.split == "output"))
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
        name, parts = weight_name.removesuffix(".weight"), list(run)
        if is_target(name):
            adapters.append(Adapter(host, slice(parts[0].start // width, parts[-1].stop // width), settings))
            layout |= _adapter_layout(adapters[-1], name, parts)
    if adapters:
        host.module.adapters = Adapters(adapters)
        host.module.register_forward_hook(_apply_adapters)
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
