"""Next-token prediction, by cross entropy or by a loss of the user's."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from bridge.errors import ConfigError
from bridge.models.language.objectives.base import Loss, Objective, loss_over_tokens
from bridge.user_code import load_function

if TYPE_CHECKING:
    from bridge.models.language.pack import Pack
    from bridge.nn.head import Predictions
    from bridge.training.runtime.distributed import Runtime

type TokenLoss = Callable[[Tensor, Tensor], Tensor]
"""From fp32 logits [tokens, vocabulary] and labels [tokens] to each token's loss."""


class CrossEntropy(Objective):
    """The objective of fine-tuning and pretraining."""

    @cached_property
    def own_loss(self) -> TokenLoss | None:
        """The function that replaces cross entropy, from `train()` or `train.loss`."""
        if self.task.given_loss:
            return self.task.given_loss
        name = self.config.train.loss
        return load_function(name, "train.loss") if name else None

    def check(self) -> list[str]:
        _ = self.own_loss  # a wrong name shows before the data is read
        return []

    def head(self, pack: Pack, predictions: Predictions) -> Tensor:
        own_loss = self.own_loss
        if own_loss is None:
            return predictions.summed_loss()

        def loss_of(logits: Tensor, chunk: slice) -> Tensor:
            labels = predictions.labels[chunk]
            losses = own_loss(logits, labels)
            if not isinstance(losses, Tensor) or losses.shape != labels.shape:
                given = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
                raise ConfigError(
                    f"train.loss should give one loss for each of its {len(labels)} tokens, and gave {given}. "
                    "Leave the mean to Bridge, which takes it over the whole step."
                )
            return losses.float().sum()

        return predictions.summed_over_chunks(loss_of)

    def loss(self, pack: Pack, runtime: Runtime, output: Tensor) -> Loss:
        return loss_over_tokens(pack, output)

    def reference_loss(self, model: Path | None, step: int) -> float | None:
        starts_elsewhere = self.config.model.init == "random" or self.config.lora.adapter
        if self.own_loss is not None or (model is None and starts_elsewhere):
            return None
        rows = self.task.rows(step)
        return float(self.task.sequence_losses(model, rows).sum() / rows.column("labels").sum())
