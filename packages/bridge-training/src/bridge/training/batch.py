"""What a task hands the loop: a step's batch, and the function that sums a micro-batch's loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

LOSS = "lm loss"
"""The key under which a loss function reports `tensor([sum, count])`."""

type LossFunction = Callable[[Tensor], tuple[Tensor, Tensor, dict[str, Tensor]]]
"""Returns the fp32 sum of a micro-batch's losses, their int32 count, and `[sum, count]` pairs to log."""


@dataclass
class Batch:
    """This rank's micro-batches of one step, and totals over all ranks."""

    micro_batches: list[Any]
    tokens: int
    label_tokens: int
    flops: float
    origins: list[list[str]] = field(default_factory=list)
    """Where the rows of each micro-batch come from."""


def summed_loss_function(count: Tensor, loss: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """With `count` bound, the `LossFunction` of a model that sums its own loss."""
    import torch

    return loss, count, {LOSS: torch.stack([loss.detach(), count.float()])}
