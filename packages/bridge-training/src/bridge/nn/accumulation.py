"""Adds a weight's gradient to its buffer inside the matrix product that computes it.

Megatron gives each trained parameter a `main_grad`, in which a step's passes add up. Left to autograd, every pass would
write the gradient to a tensor of its own, and read it again to add it there.
"""

import functools
from itertools import count
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from bridge.nn.kernel_checks import is_allowed, require_agreement, small_inputs, trying

_layers: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
_numbers = count()


def add_in_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """For bf16 operands and an fp32 total, which only a GPU can mix."""
    torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


@functools.cache
def _compare_with_plain_form(device: torch.device, dtype: torch.dtype) -> None:
    left, right, start = small_inputs(device, dtype, (37, 64), (37, 32), (64, 32))
    total = start.float()
    expected = total + left.T.float() @ right.float()
    name = "the product into fp32 gradients"
    remedy = "model.plain_kernels=linear"
    with trying(name, remedy):
        add_in_product(total, left.T, right)
    require_agreement(name, [total], [expected], remedy)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda and is_allowed("linear"):
        _compare_with_plain_form(total.device, left.dtype)
        add_in_product(total, left, right)
    else:
        total.add_(left @ right)


def is_watched(weight: Tensor) -> bool:
    """Whether a hook waits for the gradient that autograd would give this weight."""
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def can_add_to_buffer(weight: Tensor) -> bool:
    """A weight that `parallel.shard` has gathered has no buffer. A block with a watched weight is not compiled."""
    has_buffer = weight.requires_grad and hasattr(weight, "main_grad")
    return has_buffer and (torch.compiler.is_compiling() or not is_watched(weight))


def ticket_for(layer: nn.Module) -> Tensor:
    """A tiny host tensor that stands for the buffer of `layer.weight` in a compiled graph.

    The buffer itself cannot be an input: all buffers are views of one tensor, which a graph would copy to write to it.
    The ticket asks for a gradient, so that the compiler keeps the operator that gives it one.
    """
    number = next(_numbers)
    _layers[number] = layer
    return torch.tensor([number], dtype=torch.float64, device="cpu", requires_grad=True)


def add_by_ticket(ticket: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Adds `left @ right` to the buffer. Returns the ticket's gradient, which is zero."""
    weight = _layers[int(ticket.tolist()[0])].weight
    add_product(vars(weight)["main_grad"], left, right)
    return torch.zeros_like(ticket)


add_by_ticket_operator = torch.library.custom_op("bridge::add_weight_gradient", add_by_ticket, mutates_args=())
add_by_ticket_operator.register_fake(lambda ticket, left, right: torch.empty_like(ticket))
