"""The arithmetic of a linear layer in both passes: `x @ weight.T`, and the low-rank products of its adapters.

The low-rank product is written first, and the large one adds itself to that. So no further pass goes over the output,
nor over the input's gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bridge.nn import fp8, nf4
from bridge.nn.accumulation import add_by_ticket, add_by_ticket_operator
from bridge.nn.collectives import GroupHandle, finish, start_gathering, start_scattering


@dataclass(frozen=True)
class ProductForm:
    """What stays the same in every call of one layer."""

    is_transposed: bool = False
    """The weight is [in, out], as in GPT-2."""
    is_fp8: bool = False
    gathered_from: GroupHandle | None = None
    """The ranks that each hold a share of the input's tokens."""


def _spans(edges: Sequence[int]) -> list[tuple[int, int]]:
    return [(edges[place], edges[place + 1]) for place in range(0, len(edges), 2)]


def _by_adapter(low: Tensor, up: Tensor, edges: Sequence[int]) -> list[tuple[Tensor, Tensor, int, int]]:
    """Each adapter's part of `low` and of `up`, its first output and its number of outputs."""
    spans = _spans(edges)
    lows = low.split(up.shape[1], dim=1)
    ups = up.split([stop - start for start, stop in spans])
    return [(lows[place], ups[place], start, stop - start) for place, (start, stop) in enumerate(spans)]


def _accumulated(
    x: Tensor,
    matrix: Tensor | None,
    nf4_scales: Tensor | None,
    is_backward: bool,
    width: int,
    low: Tensor | None,
    up: Tensor | None,
    edges: Sequence[int],
) -> Tensor:
    """[tokens, width]: the sum of the large product and the low-rank ones, whichever are given.

    `matrix` is [out, in], or with `nf4_scales` its codes. The backward pass goes from outputs to inputs.
    """
    if matrix is not None and nf4_scales is not None:
        matrix = nf4.restore(matrix, nf4_scales, (-1, width) if is_backward else (width, -1))
    if matrix is not None and not is_backward:
        matrix = matrix.T
    if low is None or up is None:
        assert matrix is not None
        return x @ matrix
    is_covered = len(up) == width
    result = x.new_empty(len(x), width) if is_covered else x.new_zeros(len(x), width)
    for own_low, own_up, start, size in _by_adapter(low, up, edges):
        torch.mm(own_low, own_up.T, out=result.narrow(1, start, size))
    return result if matrix is None else result.addmm_(x, matrix)


# An operator, or the compiler would split the sum in two, and keep a restored 4-bit weight for the backward pass.
_accumulated_operator = torch.library.custom_op("bridge::product", _accumulated, mutates_args=())
_accumulated_operator.register_fake(lambda x, matrix, scales, is_backward, width, *_: x.new_empty(x.shape[0], width))


def _multiply(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    form: ProductForm,
    is_backward: bool,
    width: int,
    low: Tensor | None,
    up: Tensor | None,
    edges: Sequence[int],
) -> Tensor:
    accumulated = _accumulated_operator if torch.compiler.is_compiling() else _accumulated
    if form.is_transposed and scales is None:
        weight = weight.T
    if not form.is_fp8:
        is_plain = scales is None and low is None
        return (_accumulated if is_plain else accumulated)(x, weight, scales, is_backward, width, low, up, edges)
    # FP8's kernel cannot add to its output. The compiler fuses this sum into whatever reads it.
    result = fp8.product_with(x, weight, scales, is_backward, width)
    return result if low is None else result + accumulated(x, None, None, is_backward, width, low, up, edges)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scales: Tensor | None,
        ticket: Tensor | None,
        down: Tensor | None,
        low: Tensor | None,
        up: Tensor | None,
        edges: tuple[int, ...],
        width: int,
        form: ProductForm,
    ) -> Tensor:
        all_tokens = x if form.gathered_from is None else finish(start_gathering(x, form.gathered_from))
        if down is not None:
            low = all_tokens @ down.T
        is_input_needed = ctx.needs_input_grad[1] or ctx.needs_input_grad[4]
        ctx.save_for_backward(x if is_input_needed else None, weight, scales, ticket, down, low, up)
        ctx.settings = edges, x.shape[1], form
        return _multiply(all_tokens, weight, scales, form, False, width, low, up, edges)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scales, ticket, down, low, up = ctx.saved_tensors
        edges, input_width, form = ctx.settings
        wants_x, wants_weight, _, _, wants_down, _, wants_up, *_ = ctx.needs_input_grad
        peers = form.gathered_from
        if wants_weight and peers is not None:
            x = start_gathering(x, peers)  # travels while the input's gradient is computed

        grad_low = None
        grad_up = None
        if up is not None:
            grad_low, grad_up = _low_rank_gradients(grad, low, up, edges, wants_up)
        grad_down = grad_low.T @ x if wants_down and grad_low is not None else None

        grad_x = None
        if wants_x:
            back_up = None if down is None else down.T
            back_low = None if down is None else grad_low
            grad_x = _multiply(grad, weight, scales, form, True, input_width, back_low, back_up, (0, input_width))
            if peers is not None:
                grad_x = start_scattering(grad_x, peers)  # travels while the weight's gradient is computed

        grad_weight = None
        grad_ticket = None
        if wants_weight:
            all_tokens = x if peers is None else finish(x)
            left, right = (all_tokens.T, grad) if form.is_transposed else (grad.T, all_tokens)
            if ticket is None:
                grad_weight = left @ right
            else:
                add = add_by_ticket_operator if torch.compiler.is_compiling() else add_by_ticket
                grad_ticket = add(ticket, left, right)

        if grad_x is not None and peers is not None:
            grad_x = finish(grad_x)
        grad_given_low = grad_low if down is None else None
        return grad_x, grad_weight, None, grad_ticket, grad_down, grad_given_low, grad_up, None, None, None


def _low_rank_gradients(
    grad: Tensor, low: Tensor, up: Tensor, edges: Sequence[int], wants_up: bool
) -> tuple[Tensor, Tensor | None]:
    grad_lows = []
    grad_ups = []
    for own_low, own_up, start, size in _by_adapter(low, up, edges):
        own_grad = grad.narrow(1, start, size)
        grad_lows.append(own_grad @ own_up)
        if wants_up:  # on a CPU, a product with few rows is faster than its transpose
            grad_ups.append((own_low.T @ own_grad).T)
    return _joined(grad_lows, 1), _joined(grad_ups, 0) if wants_up else None


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=axis)


def product(
    x: Tensor,
    weight: Tensor,
    width: int,
    form: ProductForm,
    *,
    scales: Tensor | None = None,
    ticket: Tensor | None = None,
    down: Tensor | None = None,
    low: Tensor | None = None,
    up: Tensor | None = None,
    edges: tuple[int, ...] = (),
) -> Tensor:
    """From [tokens, inputs] to [tokens, width].

    With `scales`, `weight` holds the codes of a frozen weight in 4 bits or FP8. With a `ticket`, the weight's gradient
    is added to its buffer and autograd gets none.

    Adapters bring their stacked B matrices as `up`, and in `edges` the first and the end of each one's outputs. They
    also bring either their stacked A matrices as `down`, or `low`, the input already projected by those.
    """
    return _Product.apply(x, weight, scales, ticket, down, low, up, edges, width, form)
