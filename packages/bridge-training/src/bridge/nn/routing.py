"""Sends each token to its experts, on this rank or another, and brings the weighted results back.

Rows move by gathers alone, in both passes. So a token is never copied once for each of its experts before it is
sorted, the way back is part of the weighted sum, and no gradient is added up in an uncertain order.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bridge.nn.compiling import fused, uncompiled

type ExpertFunction = Callable[[Tensor, Tensor], Tensor]
"""Applies this rank's experts to rows that are sorted by expert, given how many each expert has."""


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))


@fused(token_arguments=2)
def _sum_of_rows(places: Tensor, rows: Tensor) -> Tensor:
    return rows[places].sum(1)


@fused(token_arguments=3)
def _weighted_sum_of_rows(places: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return (rows[places] * weights[..., None]).sum(1).to(rows.dtype)


@fused(token_arguments=5)
def _weighted_sum_gradients(
    places: Tensor, order: Tensor, rows: Tensor, weights: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    spread = grad[order // places.shape[1]].float()
    grad_rows = spread * weights.flatten()[order, None]
    grad_weights = (spread * rows).sum(1)[places]
    return grad_rows.to(rows.dtype), grad_weights.to(weights.dtype)


class _Spread(torch.autograd.Function):
    """Gives each token one row for each of its choices. `places` is [tokens, choices], and `order` its inverse."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, order // places.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (places,) = ctx.saved_tensors
        return _sum_of_rows(places, grad), None, None


class _Collect(torch.autograd.Function):
    """Sums each token's rows by their weights."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, places: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(places, order, rows, weights)
        return _weighted_sum_of_rows(places, rows.detach(), weights.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        places, order, rows, weights = ctx.saved_tensors
        grad_rows, grad_weights = _weighted_sum_gradients(places, order, rows.detach(), weights.detach(), grad)
        return grad_rows, grad_weights, None, None


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (inverse,) = ctx.saved_tensors
        return grad.index_select(0, inverse), None, None


@uncompiled  # the host must learn how many rows each rank sends, so a graph would end here anyway
def _on_all_ranks(experts: ExpertFunction, rows: Tensor, counts: Tensor, group: dist.ProcessGroup) -> Tensor:
    from megatron.core.tensor_parallel.mappings import all_to_all  # checking a model should not wait for this

    ranks = group.size()
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts, group=group)
    sent, received = torch.stack([counts, arriving]).view(2, ranks, -1).sum(-1).tolist()
    rows = all_to_all(group, rows, received, sent)
    # Rows arrive by sender and then by expert; the products want them by expert.
    local_ids = torch.arange(len(counts), device=rows.device) % (len(counts) // ranks)
    by_expert = local_ids.repeat_interleave(arriving, output_size=len(rows)).argsort(stable=True)
    by_sender = _inverse(by_expert)
    results = experts(_Permute.apply(rows, by_expert, by_sender), arriving.view(ranks, -1).sum(0))
    return all_to_all(group, _Permute.apply(results, by_sender, by_expert), sent, received)


def run_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    expert_count: int,
    experts: ExpertFunction,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """[tokens, size] to the weighted sum of each token's experts. No token is dropped.

    `chosen` and `weights` are [tokens, choices]. `group` is given if its ranks divide the experts among them.
    """
    choices = chosen.flatten()
    order = choices.argsort(stable=True)
    places = _inverse(order).view(chosen.shape)
    counts = choices.new_zeros(expert_count).scatter_add(0, choices, torch.ones_like(choices))
    rows = _Spread.apply(x, places, order)
    results = experts(rows, counts) if group is None else _on_all_ranks(experts, rows, counts, group)
    return _Collect.apply(results, weights, places, order)
