"""The output layer and cross entropy in one step, a chunk of tokens at a time.

Callers pass only the tokens that have a label. The logits of a whole pack never exist.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from bridge.nn.accumulation import add_product, can_add_to_buffer
from bridge.nn.compiling import fused
from bridge.nn.kernel_checks import is_allowed
from bridge.nn.scoring import soft_capped

LOGITS_PER_CHUNK = {"cpu": 1 << 26, "cuda": 1 << 29}


def logits_per_chunk(device: str, is_trained: bool) -> int:
    """Each chunk costs a trained head a pass over its gradient. A frozen one can spare a small GPU's memory."""
    return LOGITS_PER_CHUNK[device] // (1 if is_trained or device == "cpu" else 4)


@dataclass(frozen=True)
class Vocabulary:
    """Under tensor parallelism each rank holds an equal run of rows, and those past `size` are padding.

    The gradient of the hidden states is then this rank's share: the caller sums it over the group.
    """

    size: int
    group: dist.ProcessGroup | None = None


@dataclass(frozen=True)
class Finish:
    """What a model does to the output layer's product before the softmax, in this order."""

    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None


NO_FINISH = Finish()


class _HeadPass(NamedTuple):
    losses: Tensor
    grad_hidden: Tensor | None
    grad_bias: Tensor | None


def _finished(logits: Tensor, scale: float, soft_cap: float | None) -> Tensor:
    scaled = logits.float() if scale == 1 else logits.float() * scale
    return soft_capped(scaled, soft_cap)


@fused(token_arguments=2)
def _statistics(logits: Tensor, labels: Tensor, scale: float = 1.0, soft_cap: float | None = None) -> Tensor:
    """[2, tokens]: the log of the summed exponentials, and the label's logit if this rank has it."""
    nearest = labels.clamp(0, logits.shape[1] - 1)
    at_label = _finished(logits.gather(1, nearest[:, None])[:, 0], scale, soft_cap)
    log_total = _finished(logits, scale, soft_cap).logsumexp(-1)
    return torch.stack([log_total, torch.where(nearest == labels, at_label, 0.0)])


@fused(token_arguments=4)
def _logit_gradient(
    logits: Tensor, labels: Tensor, log_total: Tensor, upstream: Tensor, scale: float, soft_cap: float | None
) -> Tensor:
    """Written over the logits, so that a chunk needs one buffer."""
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    finished = _finished(logits, scale, soft_cap)
    gradient = (finished - log_total[:, None]).exp_()
    gradient = torch.where(is_label, gradient - 1, gradient).mul_(upstream[:, None] * scale)
    if soft_cap is not None:
        gradient *= 1 - (finished / soft_cap).square_()
    return logits.copy_(gradient)


def _buffer_of(weight: Tensor) -> Tensor | None:
    """Where Megatron adds up a trained weight's gradient. The head adds its own there, and autograd gets none."""
    return vars(weight)["main_grad"] if can_add_to_buffer(weight) and is_allowed("linear") else None


def _new_gradient(parameter: Tensor | None) -> Tensor | None:
    if parameter is None or not parameter.requires_grad:
        return None
    return torch.zeros_like(parameter, dtype=torch.float32)


def _head_pass(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    vocabulary: Vocabulary,
    finish: Finish,
    upstream: Tensor | None = None,
    grad_weight: Tensor | None = None,
) -> _HeadPass:
    """Each token's loss and, given the gradient `upstream` of those losses, the gradients that are needed.

    The weight's gradient is added to `grad_weight`.
    """
    group = vocabulary.group if vocabulary.group is not None and vocabulary.group.size() > 1 else None
    first_row = group.rank() * len(weight) if group else 0
    rows = weight.detach()[: vocabulary.size - first_row]
    labels = labels - first_row

    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    grad_hidden = None if upstream is None else torch.empty_like(hidden)
    grad_bias = None if upstream is None else _new_gradient(finish.bias)
    chunks = math.ceil(len(hidden) * len(weight) / logits_per_chunk(hidden.device.type, weight.requires_grad))
    size = math.ceil(len(hidden) / chunks) if chunks else 1
    # One buffer for all chunks: glibc often cannot reuse a freed aligned block for another of the same size.
    logits = hidden.new_empty(size, len(rows))
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        targets = labels[chunk].clone()
        logits.resize_(len(targets), len(rows))
        if finish.bias is None:
            torch.mm(hidden[chunk], rows.T, out=logits)
        else:
            torch.addmm(finish.bias.detach()[: len(rows)], hidden[chunk], rows.T, out=logits)
        statistics = _statistics(logits, targets, finish.scale, finish.soft_cap)[None]
        if group:
            local = statistics
            statistics = local.new_empty(group.size(), *local.shape[1:])
            dist.all_gather_into_tensor(statistics, local, group=group)
        log_total = statistics[:, 0].logsumexp(0)
        losses[chunk] = log_total - statistics[:, 1].sum(0)
        if upstream is None or grad_hidden is None:
            continue
        grad_losses = upstream[chunk].clone()
        grad_logits = _logit_gradient(logits, targets, log_total, grad_losses, finish.scale, finish.soft_cap)
        torch.mm(grad_logits, rows, out=grad_hidden[chunk])
        if grad_weight is not None:
            add_product(grad_weight[: len(rows)], grad_logits.T, hidden[chunk])
        if grad_bias is not None:
            grad_bias[: len(rows)].add_(grad_logits.sum(0, dtype=torch.float32))
    return _HeadPass(losses, grad_hidden, None if grad_bias is None else grad_bias.to(weight.dtype))


# Both functions take the finish's bias a second time, since autograd sees only arguments that are tensors.
class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        _: Tensor | None,
        labels: Tensor,
        vocabulary: Vocabulary,
        finish: Finish,
    ) -> Tensor:
        ones = torch.ones_like(labels, dtype=torch.float32)
        grad_weight = _new_gradient(weight)
        losses, grad_hidden, grad_bias = _head_pass(hidden, weight, labels, vocabulary, finish, ones, grad_weight)
        ctx.buffer = _buffer_of(weight)
        if grad_weight is not None and ctx.buffer is None:
            grad_weight = grad_weight.to(weight.dtype)
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight, grad_bias = ctx.saved_tensors
        if ctx.buffer is not None:
            ctx.buffer.addcmul_(grad_weight, upstream)
            grad_weight = None
        unscaled = grad_hidden, grad_weight, grad_bias
        gradients = [None if gradient is None else gradient.mul_(upstream) for gradient in unscaled]
        return *gradients, None, None, None


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        _: Tensor | None,
        labels: Tensor,
        vocabulary: Vocabulary,
        finish: Finish,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, labels)
        ctx.vocabulary = vocabulary
        ctx.finish = finish
        ctx.buffer = _buffer_of(weight)
        return _head_pass(hidden, weight, labels, vocabulary, finish).losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels = ctx.saved_tensors
        total = _new_gradient(weight) if ctx.buffer is None else ctx.buffer
        _, grad_hidden, grad_bias = _head_pass(hidden, weight, labels, ctx.vocabulary, ctx.finish, upstream, total)
        grad_weight = None if total is None or total is ctx.buffer else total.to(weight.dtype)
        return grad_hidden, grad_weight, grad_bias, None, None, None


def token_losses(
    hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: Vocabulary, finish: Finish = NO_FINISH
) -> Tensor:
    """Each label's loss. The backward pass computes the logits a second time."""
    return _TokenLosses.apply(hidden, weight, finish.bias, labels, vocabulary, finish)


def summed_loss(
    hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: Vocabulary, finish: Finish = NO_FINISH
) -> Tensor:
    """The sum of the losses. Gradients are taken while each chunk's logits are at hand, which saves a product."""
    if not torch.is_grad_enabled():
        return token_losses(hidden, weight, labels, vocabulary, finish).sum()
    return _SummedLoss.apply(hidden, weight, finish.bias, labels, vocabulary, finish)
