"""Sends each token to its experts, on this rank or another, and brings the results back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

GROUPED_ALIGNMENT = 8


def _has_grouped_kernel(x: Tensor, weight: Tensor) -> bool:
    is_aligned = weight.shape[1] % GROUPED_ALIGNMENT == weight.shape[2] % GROUPED_ALIGNMENT == 0
    return (
        x.is_cuda and x.dtype == torch.bfloat16 and is_aligned and torch.cuda.get_device_capability(x.device) >= (9, 0)
    )


def _products(lefts: Sequence[Tensor], rights: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    for left, right, output in zip(lefts, rights, outputs, strict=True):
        torch.mm(left, right, out=output)


class _ProductPerExpert(torch.autograd.Function):
    """Each product lands in its place. Autograd would join the results, and copy every weight's gradient to do so."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.counts, output = counts, x.new_empty(len(x), weight.shape[1])
        _products(x.split(counts), weight.mT.unbind(), output.split(counts))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        grad_x, grad_weight = grad.new_empty(len(grad), weight.shape[2]), None
        _products(grad.split(ctx.counts), weight.unbind(), grad_x.split(ctx.counts))
        if x is not None:
            grad_weight = torch.empty_like(weight)
            _products(grad.T.split(ctx.counts, dim=1), x.split(ctx.counts), grad_weight.unbind())
        return grad_x, grad_weight, None


def grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """`x` holds `counts[e]` rows for each expert e in turn; `weight` is [experts, out, in]."""
    if len(x) and _has_grouped_kernel(x, weight):
        return torch._grouped_mm(x, weight.mT, offs=counts.cumsum(0, dtype=torch.int32))
    return _ProductPerExpert.apply(x, weight, counts.tolist())


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def run_experts(
    x: Tensor,
    chosen: Tensor,
    expert_count: int,
    experts: Callable[[Tensor, Tensor], Tensor],
    group: dist.ProcessGroup | None,
) -> Tensor:
    """[tokens, size] and [tokens, k] expert numbers to [tokens, k, size]. No token is dropped.

    `experts(rows, counts)` applies this rank's experts. Rows move by permutations alone, so the
    backward pass adds nothing in an uncertain order.
    """
    choices = chosen.flatten()
    order = choices.argsort(stable=True)
    counts = choices.new_zeros(expert_count).scatter_add_(0, choices, torch.ones_like(choices))
    rows = x[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1).index_select(0, order)
    if group is None or group.size() == 1:
        results = experts(rows, counts)
    else:
        from megatron.core.tensor_parallel.mappings import all_to_all  # checking a model should not wait for this

        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=group)
        sent, received = torch.stack([counts, arriving]).view(2, group.size(), -1).sum(-1).tolist()
        rows = all_to_all(group, rows, received, sent)
        # Rows arrive by sender and then by expert; the products want them by expert.
        local_ids = torch.arange(expert_count, device=x.device) % (expert_count // group.size())
        by_expert = local_ids.repeat_interleave(arriving, output_size=len(rows)).argsort(stable=True)
        results = experts(rows.index_select(0, by_expert), arriving.view(group.size(), -1).sum(0))
        results = all_to_all(group, results.index_select(0, _inverse(by_expert)), sent, received)
    return results.index_select(0, _inverse(order)).unflatten(0, chosen.shape)
