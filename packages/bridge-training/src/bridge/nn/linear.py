"""The one linear layer: frozen or trained, with adapters, in FP8 or 4 bits, whole or tensor-parallel.

It takes over a layer that Megatron, transformers or diffusers made, in place. The layer keeps its parameters, its name
and its hooks.
"""

import functools
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bridge.nn.accumulation import can_add_to_buffer, ticket_for
from bridge.nn.collectives import GroupHandle, gather, scatter
from bridge.nn.fp8 import Fp8Weight
from bridge.nn.lora import Adapters, Host
from bridge.nn.nf4 import Nf4Weight
from bridge.nn.product import ProductForm, product


class _Linear(nn.Module):
    weight: Tensor
    bias: Tensor | None
    output_width: int
    """On this rank."""
    product_form: ProductForm
    summed_over: GroupHandle | None
    """The ranks that each hold a share of the input's channels."""
    gradient_ticket: Tensor | None
    returns_bias_too: bool
    """Megatron's layers give (output, None)."""

    def forward(self, x: Tensor) -> Any:
        adapters: Adapters | None = getattr(self, "adapters", None)
        if adapters is not None and not adapters.enabled:
            adapters = None
        if adapters is None and self._is_plain():
            output = F.linear(x, self.weight.T if self.product_form.is_transposed else self.weight, self.bias)
        else:
            output = self._without_bias(x, adapters)
            if self.bias is not None:
                output = output + self.bias
        return (output, None) if self.returns_bias_too else output

    def _is_plain(self) -> bool:
        """Whether torch's own layer does all that is needed."""
        is_divided = self.product_form.gathered_from is not None or self.summed_over is not None
        return not is_divided and not self.product_form.is_fp8 and self._ticket() is None

    def _ticket(self) -> Tensor | None:
        return self.gradient_ticket if torch.is_grad_enabled() and can_add_to_buffer(self.weight) else None

    def _product(self, tokens: Tensor, **adapted: Any) -> Tensor:
        return product(tokens, self.weight, self.output_width, self.product_form, ticket=self._ticket(), **adapted)

    def _without_bias(self, x: Tensor, adapters: Adapters | None) -> Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        output = self._product(tokens) if adapters is None else self._adapted_product(tokens, adapters)
        leading = list(x.shape[:-1])
        if self.product_form.gathered_from is not None:
            leading[0] *= self.product_form.gathered_from.size
        output = output.view(*leading, self.output_width)
        if self.summed_over is not None:
            output = scatter(output, self.summed_over)
        return output if adapters is None else adapters.stretched(output)

    def _adapted_product(self, tokens: Tensor, adapters: Adapters) -> Tensor:
        peers = self.product_form.gathered_from
        if peers is None and not adapters.has_dropout:
            return self._product(tokens, down=adapters.down(), up=adapters.up(), edges=adapters.edges)
        # Projected before it travels, so that the backward pass needs no other rank's input.
        low = adapters.project(tokens)
        if peers is not None:
            low = gather(low, peers)
        return self._product(tokens, low=low, up=adapters.up(), edges=adapters.edges)


class _QuantisedLinear(_Linear):
    """Its frozen weight is held as codes and scales, in `nf4` or in `fp8`."""

    @property
    def quantised(self) -> Any:
        return self.fp8 if self.product_form.is_fp8 else self.nf4

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For code that reads a layer's weight rather than call it."""
        restored = self.quantised.restored()
        return restored.T if self.product_form.is_transposed else restored

    def _is_plain(self) -> bool:
        return False

    def _product(self, tokens: Tensor, **adapted: Any) -> Tensor:
        held = self.quantised
        return product(tokens, held.codes, self.output_width, self.product_form, scales=held.scales, **adapted)


@functools.cache
def _combined(behaviour: type, original: type) -> Any:
    """Keeps the original's name, by which inspection and tiling know a layer."""
    return type(original.__name__, (behaviour, original), {})


def take_over(host: Host, accumulates: bool) -> None:
    """With `accumulates`, the weight's gradient goes straight to its buffer, where `autograd.grad` cannot see it."""
    module: Any = host.module
    peers = host.peers
    module.output_width = len(host.weight)
    module.product_form = ProductForm(host.transposed, gathered_from=peers if host.split == "output" else None)
    module.summed_over = peers if host.split == "input" else None
    module.gradient_ticket = ticket_for(module) if accumulates else None
    module.returns_bias_too = host.split is not None
    module.__class__ = _combined(_Linear, module.__class__)


def multiply_in_fp8(host: Host) -> None:
    module: Any = host.module
    module.product_form = replace(module.product_form, is_fp8=True)


def _hold_quantised(module: Any, name: str, weight: nn.Module) -> None:
    del module.weight
    module.add_module(name, weight)
    module.__class__ = _combined(_QuantisedLinear, module.__class__)


def hold_in_nf4(host: Host, weight: Nf4Weight) -> None:
    """`weight` is [out, in], whatever the layer's own was."""
    _hold_quantised(host.module, "nf4", weight)


def hold_in_fp8(host: Host) -> None:
    """For a frozen layer that multiplies in FP8, which then need not quantise its weight in every pass."""
    _hold_quantised(host.module, "fp8", Fp8Weight(host.weight))
