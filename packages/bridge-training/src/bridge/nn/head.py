"""What a model predicts at a pack's labels, held as the output layer's input so that no pack's logits need exist."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bridge.nn import loss
from bridge.nn.loss import NO_FINISH, Finish, Vocabulary
from bridge.nn.scoring import soft_capped

# A loss in plain torch holds about this many tensors of the logits' size, where the fused one holds one.
_COPIES_OF_LOGITS = 8


@dataclass(frozen=True)
class Predictions:
    hidden: Tensor
    """[labels, hidden size]. Without `weight`, these are the logits that the model formed itself."""
    weight: Tensor | None
    labels: Tensor
    vocabulary: Vocabulary
    finish: Finish = NO_FINISH

    def at_temperature(self, temperature: float) -> Self:
        if self.weight is None:
            return replace(self, hidden=self.hidden.float() / temperature)
        soft_cap = None if self.finish.soft_cap is None else self.finish.soft_cap / temperature
        return replace(self, finish=Finish(self.finish.bias, self.finish.scale / temperature, soft_cap))

    def summed_loss(self) -> Tensor:
        if self.weight is None:
            return F.cross_entropy(self.hidden.float(), self.labels, reduction="sum")
        return loss.summed_loss(self.hidden, self.weight, self.labels, self.vocabulary, self.finish)

    def token_losses(self) -> Tensor:
        if self.weight is None:
            return F.cross_entropy(self.hidden.float(), self.labels, reduction="none")
        return loss.token_losses(self.hidden, self.weight, self.labels, self.vocabulary, self.finish)

    def logits(self, chunk: slice = slice(None)) -> Tensor:
        """[labels of the chunk, whole vocabulary] in fp32, on every tensor-parallel rank."""
        if self.weight is None:
            return self.hidden[chunk].float()
        product = F.linear(self.hidden[chunk], self.weight, self.finish.bias)
        group = self.vocabulary.group
        if group is not None and group.size() > 1:
            product = tensor_parallel.gather_from_tensor_model_parallel_region(product, group)
        logits = product[:, : self.vocabulary.size].float()
        return soft_capped(logits if self.finish.scale == 1 else logits * self.finish.scale, self.finish.soft_cap)

    def summed_over_chunks(self, loss_of: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Adds up `loss_of(logits, chunk)`. The backward pass forms each chunk's logits again."""
        most_logits = loss.LOGITS_PER_CHUNK[self.hidden.device.type] // _COPIES_OF_LOGITS
        size = max(most_logits // self.vocabulary.size, 1)

        def chunk_loss(hidden: Tensor, chunk: slice) -> Tensor:
            return loss_of(replace(self, hidden=hidden).logits(), chunk)

        # A pack without labels still has one chunk, so that every weight gets a gradient.
        chunks = [slice(start, start + size) for start in range(0, max(len(self.labels), 1), size)]
        parts = zip(self.hidden.split(size), chunks, strict=True)
        return torch.stack([checkpoint(chunk_loss, *part, use_reentrant=False) for part in parts]).sum()


type Head = Callable[[Predictions], Tensor]
"""Runs as the last step of a model's forward pass, and gives that pass its result."""
