"""The products of all of a layer's experts, as operators that a compiled block can hold.

From Hopper on, torch's grouped product does them in one kernel, and reads the experts' row counts on the device.
Elsewhere the host reads the counts, and each expert has a product of its own.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.nn.kernel_checks import is_allowed, require_agreement, small_inputs, trying

GROUPED_ALIGNMENT = 8
_KERNEL = "torch's grouped product"
_REMEDY = "model.plain_kernels=experts"


def _products(lefts: Sequence[Tensor], rights: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    for left, right, output in zip(lefts, rights, outputs, strict=True):
        torch.mm(left, right, out=output)


def _plain_outputs(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    sizes = counts.tolist()
    output = x.new_empty(len(x), weight.shape[1])
    _products(x.split(sizes), weight.mT.unbind(), output.split(sizes))
    return output


def _plain_weight_gradient(grad: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    sizes = counts.tolist()
    gradient = x.new_empty(len(sizes), grad.shape[1], x.shape[1])
    _products(grad.T.split(sizes, dim=1), x.split(sizes), gradient.unbind())
    return gradient


def _grouped_outputs(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    return torch._grouped_mm(x.contiguous(), weight.mT, offs=counts.cumsum(0, dtype=torch.int32))


def _grouped_weight_gradient(grad: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    return torch._grouped_mm(grad.contiguous().T, x.contiguous(), offs=counts.cumsum(0, dtype=torch.int32))


@functools.cache
def check_grouped_products(device: torch.device) -> None:
    """Compares all three products with their plain forms. One expert has no rows, and the others have odd numbers."""
    counts = torch.tensor([37, 0, 1, 154], device=device)
    x, weight, grad = small_inputs(device, torch.bfloat16, (192, 64), (4, 136, 64), (192, 136))
    with trying(_KERNEL, _REMEDY):
        fast = [_grouped_outputs(x, weight, counts), _grouped_outputs(grad, weight.mT, counts)]
        fast.append(_grouped_weight_gradient(grad, x, counts))
    plain = [_plain_outputs(x, weight, counts), _plain_outputs(grad, weight.mT, counts)]
    plain.append(_plain_weight_gradient(grad, x, counts))
    require_agreement(_KERNEL, fast, plain, _REMEDY)


def _is_grouped(x: Tensor, outputs: int) -> bool:
    is_aligned = x.shape[1] % GROUPED_ALIGNMENT == outputs % GROUPED_ALIGNMENT == 0
    if not (x.is_cuda and x.dtype == torch.bfloat16 and len(x) and is_aligned and is_allowed("experts")):
        return False
    if torch.cuda.get_device_capability(x.device) < (9, 0):
        return False
    check_grouped_products(x.device)
    return True


def expert_outputs(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """`x` holds `counts[e]` rows for each expert e in turn; `weight` is [experts, out, in]."""
    multiply = _grouped_outputs if _is_grouped(x, weight.shape[1]) else _plain_outputs
    return multiply(x, weight, counts)


def expert_weight_gradient(grad: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    multiply = _grouped_weight_gradient if _is_grouped(x, grad.shape[1]) else _plain_weight_gradient
    return multiply(grad, x, counts)


grouped_linear = torch.library.custom_op("bridge::grouped_linear", expert_outputs, mutates_args=())
_weight_gradient = torch.library.custom_op("bridge::grouped_weight_gradient", expert_weight_gradient, mutates_args=())
grouped_linear.register_fake(lambda x, weight, counts: x.new_empty(x.shape[0], weight.shape[1]))
_weight_gradient.register_fake(lambda grad, x, counts: x.new_empty(counts.shape[0], grad.shape[1], x.shape[1]))


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    x, weight, counts = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight, counts)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    x, weight, counts = ctx.saved_tensors
    grad_x = grouped_linear(grad, weight.mT, counts) if ctx.needs_input_grad[0] else None
    grad_weight = None if x is None else _weight_gradient(grad, x, counts)
    return grad_x, grad_weight, None


grouped_linear.register_autograd(_gradients, setup_context=_keep_inputs)
