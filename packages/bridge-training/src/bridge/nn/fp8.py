"""Products in FP8 with torch alone.

Each token and each channel has a scale of its own, so a token's result does not depend on what it is packed with. The
weight's gradient sums over tokens and could have no such scale. It stays in the model's precision.
"""

from typing import Any

import torch
from torch import Tensor

from bridge.nn.compiling import fused

ALIGNMENT = 16
"""What both sizes of a weight must divide by on a GPU."""
_FORMAT = torch.float8_e4m3fn
_SMALLEST_SCALE = 1e-30


@fused(token_arguments=1)
def quantise_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Values [rows, columns] in FP8, and fp32 scales [rows, 1]."""
    largest = torch.finfo(_FORMAT).max
    wide = x.float()
    scales = (wide.abs().amax(-1, keepdim=True) / largest).clamp(min=_SMALLEST_SCALE)
    return (wide / scales).clamp(-largest, largest).to(_FORMAT), scales


def emulated_product(left: Tensor, right: Tensor) -> Tensor:
    """The definition of `left @ right.T` in FP8, for a processor that has no such instructions."""
    left_values, left_scales = quantise_rows(left)
    right_values, right_scales = quantise_rows(right)
    return (left_values.float() @ right_values.float().T * left_scales * right_scales.T).to(left.dtype)


def native_product(left: Tensor, right: Tensor) -> Tensor:
    left_values, left_scales = quantise_rows(left)
    right_values, right_scales = quantise_rows(right)
    # With a scale for each row, the kernel gives bf16 only.
    product = torch._scaled_mm(left_values, right_values.T, left_scales, right_scales.T, out_dtype=torch.bfloat16)
    return product.to(left.dtype)


def _product(left: Tensor, right: Tensor) -> Tensor:
    multiply = native_product if left.is_cuda and len(left) else emulated_product
    return multiply(left.contiguous(), right.contiguous())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = _product(grad, weight.T) if ctx.needs_input_grad[0] else None
        grad_weight = grad.T @ x if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight


def fp8_linear(x: Tensor, weight: Tensor) -> Tensor:
    """As `F.linear` without a bias."""
    product: Tensor = _Linear.apply(x.reshape(-1, x.shape[-1]), weight)
    return product.view(*x.shape[:-1], len(weight))
