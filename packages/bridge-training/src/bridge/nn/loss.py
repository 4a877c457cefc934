"""The output layer and cross entropy in one step, a chunk of tokens at a time.

Callers pass only the tokens that have a label. The logits of a whole pack never exist.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bridge.nn.compiling import fused

LOGITS_PER_CHUNK = {"cpu": 1 << 26, "cuda": 1 << 29}


@dataclass(frozen=True)
class Vocabulary:
    """Under tensor parallelism each rank holds an equal run of rows, and those past `size` are padding.

    The gradient of the hidden states is then this rank's share: the caller sums it over the group.
    """

    size: int
    group: dist.ProcessGroup | None = None


@fused(token_arguments=2)
def _statistics(logits: Tensor, labels: Tensor) -> Tensor:
    """[2, tokens]: the log of the summed exponentials, and the label's logit if this rank has it."""
    nearest = labels.clamp(0, logits.shape[1] - 1)
    picked = torch.where(nearest == labels, logits.gather(1, nearest[:, None])[:, 0].float(), 0.0)
    return torch.stack([logits.float().logsumexp(-1), picked])


@fused(token_arguments=4)
def _logit_gradient(logits: Tensor, labels: Tensor, log_total: Tensor, upstream: Tensor) -> Tensor:
    """Written over the logits, so that a chunk needs one buffer."""
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    probabilities = (logits.float() - log_total[:, None]).exp()
    return logits.copy_(torch.where(is_label, probabilities - 1, probabilities) * upstream[:, None])


def _head_pass(
    hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: Vocabulary, upstream: Tensor | None, trains_weight: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Each token's loss and, given the gradient `upstream` of those losses, the two input gradients."""
    group = vocabulary.group if vocabulary.group is not None and vocabulary.group.size() > 1 else None
    first_row = group.rank() * len(weight) if group else 0
    rows, labels = weight.detach()[: vocabulary.size - first_row], labels - first_row

    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    grad_hidden = None if upstream is None else torch.empty_like(hidden)
    grad_weight = torch.zeros_like(weight, dtype=torch.float32) if upstream is not None and trains_weight else None
    chunks = -(-len(hidden) * len(weight) // LOGITS_PER_CHUNK[hidden.device.type])
    size = -(-len(hidden) // chunks) if chunks else 1
    # One buffer for all chunks: glibc often cannot reuse a freed aligned block for another of the same size.
    logits = hidden.new_empty(size, len(rows))
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        targets = labels[chunk].clone()
        torch.mm(hidden[chunk], rows.T, out=logits.resize_(len(targets), len(rows)))
        statistics = _statistics(logits, targets)[None]
        if group:
            local, statistics = statistics, statistics.new_empty(group.size(), *statistics.shape[1:])
            dist.all_gather_into_tensor(statistics, local, group=group)
        log_total = statistics[:, 0].logsumexp(0)
        losses[chunk] = log_total - statistics[:, 1].sum(0)
        if upstream is None or grad_hidden is None:
            continue
        grad_logits = _logit_gradient(logits, targets, log_total, upstream[chunk].clone())
        torch.mm(grad_logits, rows, out=grad_hidden[chunk])
        if grad_weight is not None and weight.dtype == torch.float32:
            grad_weight[: len(rows)].addmm_(grad_logits.T, hidden[chunk])
        elif grad_weight is not None:
            grad_weight[: len(rows)].add_(grad_logits.T @ hidden[chunk])
    return losses, grad_hidden, None if grad_weight is None else grad_weight.to(weight.dtype)


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: Vocabulary) -> Tensor:
        ones = torch.ones_like(labels, dtype=torch.float32)
        losses, *gradients = _head_pass(hidden, weight, labels, vocabulary, ones, weight.requires_grad)
        ctx.save_for_backward(*gradients)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient.mul_(upstream) for gradient in ctx.saved_tensors), None, None


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: Vocabulary) -> Tensor:
        ctx.save_for_backward(hidden, weight, labels)
        ctx.vocabulary = vocabulary
        return _head_pass(hidden, weight, labels, vocabulary, None, False)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels = ctx.saved_tensors
        return *_head_pass(hidden, weight, labels, ctx.vocabulary, upstream, weight.requires_grad)[1:], None, None


def token_losses(hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Each label's loss. The backward pass computes the logits a second time."""
    return _TokenLosses.apply(hidden, weight, labels, vocabulary)


def summed_loss(hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: Vocabulary) -> Tensor:
    """The sum of the losses. Gradients are taken while each chunk's logits are at hand, which saves a product."""
    if not torch.is_grad_enabled():
        return token_losses(hidden, weight, labels, vocabulary).sum()
    return _SummedLoss.apply(hidden, weight, labels, vocabulary)
