"""A stack is one weight of all of a layer's routed experts: [experts, out, in]. It may be in 4 bits, and adapted."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bridge.nn.compiling import uncompiled
from bridge.nn.experts import GROUPED_ALIGNMENT, grouped_linear, run_experts
from bridge.nn.nf4 import Nf4Weight, restore


class _Nf4Products(torch.autograd.Function):
    """Restores the stack in each pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: Tensor, weight: Nf4Weight, is_transposed: bool) -> Tensor:
        ctx.save_for_backward(counts, weight.codes, weight.scales)
        ctx.shape = weight.shape
        ctx.is_transposed = is_transposed
        stack = weight.restored()
        return grouped_linear(x, stack.mT if is_transposed else stack, counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        counts, codes, scales = ctx.saved_tensors
        stack = restore(codes, scales, ctx.shape)
        return grouped_linear(grad.contiguous(), stack if ctx.is_transposed else stack.mT, counts), None, None, None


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
            output = _Nf4Products.apply(x, counts, quantised, self.is_transposed)
        adapter = getattr(self.module, f"{self.name}_adapter", None)
        if adapter is not None and adapter.enabled:
            output = output + adapter(x, counts)
        return output


def library_stacks(module: nn.Module) -> list[str]:
    """The names of a module's stacks, if it follows transformers' interface for experts."""
    if not hasattr(module, "has_gate") or getattr(module, "has_post_expert_norm", False):
        return []
    return ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]


@uncompiled  # the number of tokens that each expert gets differs with every pack
def library_experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """In place of the `forward` of such a module, which knows neither adapters nor 4-bit stacks."""
    first, second = library_stacks(module)

    def project(name: str, rows: Tensor, counts: Tensor) -> Tensor:
        output = StackHost(module, name).product(rows, counts)
        if not module.has_bias:
            return output
        return output + getattr(module, f"{name}_bias").repeat_interleave(counts, dim=0, output_size=len(rows))

    def experts(rows: Tensor, counts: Tensor) -> Tensor:
        inner = project(first, rows, counts)
        return project(second, module._apply_gate(inner) if module.has_gate else module.act_fn(inner), counts)

    results = run_experts(hidden_states, top_k_index, module.num_experts, experts, None)
    return (results * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
