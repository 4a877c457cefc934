"""KTO (Ethayarajh et al., 2024): learning from single replies, each marked as wanted or not.

A reply's log ratio to the reference is compared with a baseline: the mean ratio of mismatched rows, in which each
prompt gets the reply of the one before it. The baseline is taken over the whole step, so no layout changes it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bridge.data.dataset import Rows
from bridge.data.index import Sample
from bridge.data.sequence import Sequence
from bridge.data.uses import RowKind
from bridge.errors import ConfigError
from bridge.models.language.batching import batch_of_samples
from bridge.models.language.objectives.base import Loss, Objective, loss_over_sequences
from bridge.models.language.objectives.reference import REFERENCE_LOSSES, ReferenceModel
from bridge.training.batch import Batch

if TYPE_CHECKING:
    from bridge.models.language.pack import Pack
    from bridge.nn.head import Predictions
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState

_BASELINE = "baseline"


@dataclass
class _KtoBatch(Batch):
    mismatched: list[Pack] = field(default_factory=list)
    replies: int = 0


def _mismatched(own: Sample, other: Sample, most_tokens: int | None) -> Sample:
    """The prompt of `own`, followed by the reply of `other`."""
    (sequence,) = own.sequences
    (replied,) = other.sequences
    reply = slice(replied.prompt_length, None)
    prompt = sequence.window(0, sequence.prompt_length)
    joined = prompt.followed_by(replied.tokens[reply], replied.trained[reply])
    return Sample([joined.window(0, most_tokens or len(joined))], own.origin)


class Kto(Objective):
    """Raises the reward of wanted replies above the step's baseline, and lowers that of unwanted ones below it."""

    reported = ("kl", "reward_margin", "reward_accuracy")

    @property
    def row_kind(self) -> RowKind:
        return "labelled"

    @cached_property
    def _reference(self) -> ReferenceModel:
        return ReferenceModel(self.task, self.task.has_starting_adapter)

    @property
    def model_copies(self) -> int:
        return 2 if self._reference.is_a_copy else 1

    def check(self) -> list[str]:
        if self.config.data.loss_on == "all":
            raise ConfigError("data.loss_on=all would judge prompts as well as replies. KTO takes each last reply.")
        if self.config.train.batch_size < 2:
            raise ConfigError("KTO gives each prompt another row's reply, so train.batch_size must be 2 or more.")
        return []

    def weight_of(self, sequence: Sequence) -> float:
        return 1.0

    def build(self, model: nn.Module, runtime: Runtime) -> None:
        self._reference.build(model, runtime)

    def validation_rows(self, runtime: Runtime) -> int:
        return self.config.train.batch_size  # the baseline depends on the rows that share a batch

    def batch(self, rows: Rows[Sample], step: int | None, runtime: Runtime) -> Batch:
        samples: list[Sample] = []
        labels: list[bool] = []
        for place in range(len(rows)):
            row = rows[place]
            assert row.details is not None
            samples += [Sample([sequence], row.origin) for sequence in row.sequences]
            labels += row.details.labels
        # The two sides of a pair share their prompt, so they are kept apart.
        distance = 2 if len(samples) > len(rows) and len(samples) > 2 else 1
        room = self.task.learned_positions
        swapped = [_mismatched(sample, samples[place - distance], room) for place, sample in enumerate(samples)]
        mismatched = batch_of_samples(self.task, swapped, runtime).micro_batches
        batch = batch_of_samples(self.task, samples, runtime, labels)
        return _KtoBatch(**vars(batch), mismatched=mismatched, replies=len(samples))

    def before_pass(self, state: GlobalState, batch: Batch) -> None:
        from bridge.models.language.forward_only import run_packs

        assert isinstance(batch, _KtoBatch)
        runtime = state.runtime
        self._reference.score(state, batch.micro_batches + batch.mismatched)
        total = torch.zeros((), dtype=torch.float64, device=runtime.device)

        def add_log_ratios(pack: Pack, predictions: Predictions) -> None:
            log_ratios = pack.earlier[REFERENCE_LOSSES].double() - predictions.token_losses()
            total.add_(log_ratios.sum())

        run_packs(state.model[0], batch.mismatched, runtime, add_log_ratios)
        dist.all_reduce(total, group=runtime.groups.dp_cp)
        for pack in batch.micro_batches:
            pack.earlier[_BASELINE] = (total / batch.replies).clamp(min=0)

    def head(self, pack: Pack, predictions: Predictions) -> Tensor:
        return predictions.token_losses()

    def loss(self, pack: Pack, runtime: Runtime, output: Tensor) -> Loss:
        from bridge.models.language.forward_only import sequence_sums

        settings = self.config.kto
        log_ratios = sequence_sums(pack, pack.earlier[REFERENCE_LOSSES].double() - output, runtime)
        baseline = pack.earlier[_BASELINE].expand_as(log_ratios)
        is_wanted = torch.tensor(pack.sample_values, dtype=torch.bool, device=output.device)
        margins = settings.beta * torch.where(is_wanted, log_ratios - baseline, baseline - log_ratios)
        weights = torch.where(is_wanted, settings.desirable_weight, settings.undesirable_weight)
        logged = {"kl": baseline, "reward_margin": margins, "reward_accuracy": margins > 0}
        return loss_over_sequences(weights * torch.sigmoid(-margins), logged, runtime)
