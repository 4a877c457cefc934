"""Learning from pairs of a chosen and a rejected reply.

The losses are DPO's (Rafailov et al., 2023), IPO (Azar et al., 2023), SimPO (Meng et al., 2024) and ORPO (Hong et al.,
2024). The last two need no reference model.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bridge.data.dataset import Rows
from bridge.data.index import Sample
from bridge.data.sequence import Sequence
from bridge.data.uses import RowKind
from bridge.errors import ConfigError
from bridge.models.language.batching import batch_of_samples
from bridge.models.language.objectives.base import Loss, Objective, loss_over_sequences
from bridge.models.language.objectives.reference import REFERENCE_LOSSES, ReferenceModel
from bridge.nn.segments import send
from bridge.training.batch import Batch

if TYPE_CHECKING:
    from bridge.models.language.pack import Pack
    from bridge.nn.head import Predictions
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState


def _trained_prompt(sequence: Sequence) -> Sequence:
    """A sequence's prompt alone, with all but its first token and its media trained."""
    prompt = sequence.window(0, sequence.prompt_length)
    trained = np.arange(len(prompt)) > 0
    for _, start, stop in prompt.media:
        trained[start:stop] = False
    return replace(prompt, trained=trained)


def _log_odds(log_probs: Tensor) -> Tensor:
    # The limit keeps a reply that the model is certain of from having infinite odds.
    return log_probs - torch.log(-torch.expm1(log_probs.clamp(max=-1e-12)))


class Dpo(Objective):
    """Raises the probability of each chosen reply over that of its rejected one."""

    reported = ("reward_margin", "reward_accuracy")

    @property
    def row_kind(self) -> RowKind:
        return "pairs"

    @property
    def _refers_to_adapter(self) -> bool:
        return self.config.dpo.reference == "adapter"

    @cached_property
    def _reference(self) -> ReferenceModel | None:
        if self.config.dpo.loss not in ("sigmoid", "ipo"):
            return None
        return ReferenceModel(self.task, self._refers_to_adapter)

    @property
    def _sequences_per_pair(self) -> int:
        """ORPO also trains on the chosen reply and its prompt, so the prompt is a third sequence."""
        return 3 if self.config.dpo.loss == "orpo" else 2

    @property
    def model_copies(self) -> int:
        return 2 if self._reference and self._reference.is_a_copy else 1

    def check(self) -> list[str]:
        config = self.config
        if config.data.loss_on == "all":
            raise ConfigError("data.loss_on=all would compare prompts as well as replies. DPO takes assistant or last.")
        if self._refers_to_adapter and not self.task.has_starting_adapter:
            raise ConfigError("dpo.reference=adapter needs lora.adapter, the adapter to start from.")
        if self._reference and config.lora.adapter and config.dpo.reference is None:
            return [
                "DPO's reference is model.source without lora.adapter. "
                "Set dpo.reference=adapter to stay close to that adapter, as TRL does"
            ]
        return []

    def identity(self) -> dict[str, Any]:
        return {"dpo.reference": self.config.dpo.reference or "base", "dpo.loss": self.config.dpo.loss}

    def weight_of(self, sequence: Sequence) -> float:
        return 1 / self._sequences_per_pair

    def build(self, model: nn.Module, runtime: Runtime) -> None:
        if self._reference:
            self._reference.build(model, runtime)

    def batch(self, rows: Rows[Sample], step: int | None, runtime: Runtime) -> Batch:
        pairs = [rows[place] for place in range(len(rows))]
        if self.config.dpo.loss != "orpo":
            return batch_of_samples(self.task, pairs, runtime)
        triples = []
        imitated = 0
        for pair in pairs:
            chosen, rejected = pair.sequences
            prompt = _trained_prompt(chosen)
            triples.append(replace(pair, sequences=[chosen, rejected, prompt]))
            imitated += int(chosen.trained.sum()) + int(prompt.trained.sum())
        # The step's loss is divided by its pairs, and this term is a mean over its tokens.
        return batch_of_samples(self.task, triples, runtime, [len(pairs) / imitated] * len(pairs))

    def before_pass(self, state: GlobalState, batch: Batch) -> None:
        if self._reference:
            self._reference.score(state, batch.micro_batches)

    def head(self, pack: Pack, predictions: Predictions) -> Tensor:
        return predictions.token_losses()

    def _pair_losses(self, log_ratios: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's loss and margin, from [pairs, 2]. Without a reference, `log_ratios` are log probabilities."""
        settings = self.config.dpo
        scores = log_ratios if settings.loss == "sigmoid" else log_ratios / lengths
        chosen, rejected = scores.unbind(1)
        gap = chosen - rejected
        margins = settings.beta * gap
        if settings.loss == "ipo":
            losses = (gap - 1 / (2 * settings.beta)).square()
            return losses, settings.beta * (log_ratios[:, 0] - log_ratios[:, 1])
        if settings.loss == "orpo":
            log_odds_ratio = _log_odds(chosen) - _log_odds(rejected)
            return -settings.beta * F.logsigmoid(log_odds_ratio), margins
        wanted_margin = settings.margin if settings.loss == "simpo" else 0.0
        return -F.logsigmoid(margins - wanted_margin), margins

    def loss(self, pack: Pack, runtime: Runtime, output: Tensor) -> Loss:
        from bridge.models.language.forward_only import sequence_sums

        def by_pair(per_label: Tensor) -> Tensor:
            return sequence_sums(pack, per_label, runtime).view(-1, self._sequences_per_pair)

        log_probs = -by_pair(output)
        log_ratios = log_probs
        if self._reference:
            log_ratios = log_probs + by_pair(pack.earlier[REFERENCE_LOSSES])
        lengths = by_pair(torch.ones_like(output))
        losses, margins = self._pair_losses(log_ratios[:, :2], lengths[:, :2])
        if self.config.dpo.loss == "orpo":
            imitated_log_probs = log_probs[:, ::2].sum(1)  # of the chosen reply and its prompt
            shares = send(torch.tensor(pack.sample_values, dtype=log_probs.dtype), log_probs.device)
            losses = losses - imitated_log_probs * shares
        return loss_over_sequences(losses, {"reward_margin": margins, "reward_accuracy": margins > 0}, runtime)

    def reference_loss(self, model: Path | None, step: int) -> float | None:
        if model is None or self.config.model.init == "random":
            return None  # a model against itself gives log 2 whatever its weights, which would test nothing
        if self._refers_to_adapter or self.config.dpo.loss == "orpo":
            return None  # the first is not in transformers alone, and the second needs the prompts' losses
        rows = self.task.rows(step)
        log_ratios = -self.task.sequence_losses(model, rows).view(-1, 2)
        if self._reference:
            log_ratios += self.task.sequence_losses(None, rows).view(-1, 2)
        lengths = [[int(side.trained.sum()) for side in rows[place].sequences] for place in range(len(rows))]
        losses, _ = self._pair_losses(log_ratios, log_ratios.new_tensor(lengths))
        return float(losses.mean())
