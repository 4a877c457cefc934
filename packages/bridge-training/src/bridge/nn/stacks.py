"""A stack is one weight of all of a layer's routed experts: [experts, out, in]. It may be in 4 bits, and adapted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bridge.nn.experts import GROUPED_ALIGNMENT, expert_outputs, grouped_linear
from bridge.nn.nf4 import Nf4Weight, restore
from bridge.nn.routing import run_experts


# An operator, since the compiler would otherwise keep the restored stack for the backward pass.
@torch.library.custom_op("bridge::nf4_grouped_linear", mutates_args=())
def _nf4_products(
    x: Tensor, counts: Tensor, codes: Tensor, scales: Tensor, shape: Sequence[int], is_transposed: bool
) -> Tensor:
    stack = restore(codes, scales, tuple(shape))
    return expert_outputs(x, stack.mT if is_transposed else stack, counts)


@_nf4_products.register_fake
def _nf4_products_shape(
    x: Tensor, counts: Tensor, codes: Tensor, scales: Tensor, shape: Sequence[int], is_transposed: bool
) -> Tensor:
    return x.new_empty(x.shape[0], shape[2 if is_transposed else 1])


def _keep_stack(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, counts, codes, scales, ctx.shape, ctx.is_transposed = inputs
    ctx.save_for_backward(counts, codes, scales)


def _nf4_products_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _nf4_products(grad, *ctx.saved_tensors, ctx.shape, not ctx.is_transposed), None, None, None, None, None


_nf4_products.register_autograd(_nf4_products_gradient, setup_context=_keep_stack)


class StackAdapter(nn.Module):
    """LoRA with an A and a B for each expert."""

    def __init__(self, weight: Tensor, rank: int, scale: float) -> None:
        super().__init__()
        experts, outputs, inputs = weight.shape
        self.scale = scale
        self.enabled = True
        self.lora_a = nn.Parameter(weight.new_zeros(experts, rank, inputs))
        self.lora_b = nn.Parameter(weight.new_zeros(experts, outputs, rank))

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        down: Tensor = self.lora_a
        up: Tensor = self.lora_b
        padding = -down.shape[1] % GROUPED_ALIGNMENT
        if padding and x.is_cuda:  # zeros cost less than a product for each expert
            down = F.pad(down, (0, 0, 0, padding))
            up = F.pad(up, (0, padding))
        return grouped_linear(grouped_linear(x, down, counts) * self.scale, up, counts)


@dataclass(frozen=True)
class StackHost:
    """The parameter `name` of a module. Its adapter and its 4-bit form become that module's children."""

    module: nn.Module
    name: str

    @property
    def is_transposed(self) -> bool:
        """The parameter is [experts, in, out], as in gpt-oss."""
        return getattr(self.module, "is_transposed", False)

    @property
    def weight(self) -> Tensor:
        weight: Tensor = getattr(self.module, self.name)
        return weight.mT if self.is_transposed else weight

    def adapt(self, rank: int, scale: float) -> StackAdapter:
        adapter = StackAdapter(self.weight, rank, scale)
        self.module.add_module(f"{self.name}_adapter", adapter)
        return adapter

    def hold_in_nf4(self, weight: Nf4Weight) -> None:
        """`weight` has the parameter's own shape."""
        delattr(self.module, self.name)
        self.module.add_module(f"{self.name}_nf4", weight)

    def product(self, x: Tensor, counts: Tensor) -> Tensor:
        """`x` holds `counts[e]` rows for each expert e in turn."""
        quantised = getattr(self.module, f"{self.name}_nf4", None)
        if quantised is None:
            output = grouped_linear(x, self.weight, counts)
        else:
            output = _nf4_products(x, counts, quantised.codes, quantised.scales, quantised.shape, self.is_transposed)
        adapter = getattr(self.module, f"{self.name}_adapter", None)
        if adapter is not None and adapter.enabled:
            output = output + adapter(x, counts)
        return output


def library_stacks(module: nn.Module) -> list[str]:
    """The names of a module's stacks, if it follows transformers' interface for experts."""
    if not hasattr(module, "has_gate") or getattr(module, "has_post_expert_norm", False):
        return []
    return ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]


def library_experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """In place of the `forward` of such a module, which copies more, and knows neither adapters nor 4-bit stacks."""
    first, second = library_stacks(module)

    def project(name: str, rows: Tensor, counts: Tensor) -> Tensor:
        output = StackHost(module, name).product(rows, counts)
        if not module.has_bias:
            return output
        return output + getattr(module, f"{name}_bias").repeat_interleave(counts, dim=0, output_size=len(rows))

    def experts(rows: Tensor, counts: Tensor) -> Tensor:
        inner = project(first, rows, counts)
        return project(second, module._apply_gate(inner) if module.has_gate else module.act_fn(inner), counts)

    return run_experts(hidden_states, top_k_index, top_k_weights, module.num_experts, experts).to(hidden_states.dtype)
