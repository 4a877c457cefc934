"""GRPO (Shao et al., 2024): the model writes a group of replies to each prompt, and learns from those that score best.

Each step learns once from replies that its own weights wrote. The ratio to the sampling policy is therefore 1, and
PPO's clipping has nothing to do. The variants differ in what the summed loss is divided by.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bridge.data.dataset import Rows
from bridge.data.index import Sample
from bridge.data.sequence import Sequence
from bridge.data.uses import RowKind
from bridge.errors import ConfigError
from bridge.models.language.answering import Answer, score_replies
from bridge.models.language.batching import batch_of_samples
from bridge.models.language.objectives.base import Loss, Objective, loss_over_sequences
from bridge.models.language.objectives.reference import REFERENCE_LOSSES, ReferenceModel
from bridge.models.language.objectives.rollouts import RolloutBatch, rollout_batch, with_reply
from bridge.scores import REWARD, Scorer, load_rewards
from bridge.training.batch import Batch
from bridge.training.runtime import hardware

if TYPE_CHECKING:
    from bridge.models.language.pack import Pack
    from bridge.nn.head import Predictions
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState

_SPREAD_FLOOR = 1e-4


class Grpo(Objective):
    """Samples a group of replies to each prompt, and weights each by its reward's advantage within the group."""

    has_validation_loss = False

    @property
    def reported(self) -> tuple[str, ...]:  # type: ignore[override]
        names = [REWARD, "reward_std"]
        if len(self.rewards) > 1:
            names += [reward.name for reward in self.rewards]
        names += ["reply_length", "cut_off"]
        if self._reference:
            names.append("kl")
        return tuple(names)

    @property
    def row_kind(self) -> RowKind:
        return "prompts"

    @property
    def max_new_tokens(self) -> int:
        return self.config.grpo.max_new_tokens

    @cached_property
    def rewards(self) -> list[Scorer]:
        return load_rewards(self.task.given_rewards or self.config.grpo.rewards, self.config.grpo.reward_weights)

    @cached_property
    def _reference(self) -> ReferenceModel | None:
        return ReferenceModel(self.task, self.task.has_starting_adapter) if self.config.grpo.beta else None

    @property
    def model_copies(self) -> int:
        return 2 if self._reference and self._reference.is_a_copy else 1

    def check(self) -> list[str]:
        if not self.rewards:
            raise ConfigError("grpo.rewards is not set. Add grpo.rewards=number, or module:function for your own.")
        return []

    def weight_of(self, sequence: Sequence) -> float:
        return 1.0

    def build(self, model: nn.Module, runtime: Runtime) -> None:
        if self._reference:
            self._reference.build(model, runtime)

    def batch(self, rows: Rows[Sample], step: int | None, runtime: Runtime) -> Batch:
        return rollout_batch(self.task, rows, step, self.config.grpo.group_size)

    def before_pass(self, state: GlobalState, batch: Batch) -> None:
        assert isinstance(batch, RolloutBatch)
        settings = self.config.grpo
        if not batch.is_filled:
            generate = self.task.generator(state.model[0], state.runtime)
            replies = generate(batch.prompts, settings.max_new_tokens, settings.temperature)
            groups = score_replies(self.task, batch.rows, replies, self.rewards, state.runtime, state.step)
            self._log(state, groups)
            batch.fill(self._packed(batch, groups, state.runtime))
        if self._reference:
            self._reference.score(state, batch.micro_batches, settings.temperature)

    def _log(self, state: GlobalState, groups: list[list[Answer]]) -> None:
        answers = [answer for group in groups for answer in group]
        values: dict[str, list[float]] = {
            "reward_std": [float(np.std([answer.reward for answer in group], ddof=1)) for group in groups],
            "reply_length": [len(answer.reply.tokens) for answer in answers],
            "cut_off": [answer.reply.is_cut_off for answer in answers],
        }
        for name in self.reported:
            logged = values.get(name) or [answer.scores[name].total for answer in answers if name in answer.scores]
            if logged:
                state.report(name, torch.tensor([sum(logged), len(logged)], device=state.runtime.device))
        ranked = sorted(groups[0], key=lambda answer: answer.reward)
        best_and_worst = (ranked[-1], ranked[0])
        state.samples += [answer.as_sample("rollout") for answer in best_and_worst]

    def _advantages(self, rewards: NDArray[np.float64]) -> NDArray[np.float64]:
        """Each reply's advantage, from rewards of [prompts, replies]."""
        is_informative = np.ptp(rewards, axis=1, keepdims=True) > 0  # or rounding would favour one of equal rewards
        centred = (rewards - rewards.mean(1, keepdims=True)) * is_informative
        if not self.config.grpo.scales_rewards:
            return centred
        return centred / (rewards.std(1, ddof=1, keepdims=True) + _SPREAD_FLOOR)

    def _token_weights(self, lengths: NDArray[np.int64], is_learnt: NDArray[np.bool_]) -> NDArray[np.float64]:
        """What each token of a reply counts for in the step's loss."""
        settings = self.config.grpo
        if settings.loss == "grpo":
            return is_learnt / (lengths * lengths.size)
        if settings.loss == "dr_grpo":
            return is_learnt / (settings.max_new_tokens * lengths.size)
        return is_learnt / max(int(lengths[is_learnt].sum()), 1)

    def _packed(self, batch: RolloutBatch, groups: list[list[Answer]], runtime: Runtime) -> Batch:
        """Packs the replies that have a gradient, each with its advantage and its weight."""
        lengths = np.array([[len(answer.reply.tokens) for answer in group] for group in groups])
        is_cut_off = np.array([[answer.reply.is_cut_off for answer in group] for group in groups])
        rewards = np.array([[answer.reward for answer in group] for group in groups])
        advantages = self._advantages(rewards)
        is_skipped = is_cut_off & self.config.grpo.skip_cut_off
        weights = self._token_weights(lengths, is_learnt=~is_skipped)

        # A reply without an advantage has no gradient, unless another term of the loss gives it one.
        has_other_terms = self._reference is not None or self.task.decoder.balances_experts
        is_needed = (weights != 0) & ((advantages != 0) | has_other_terms)
        if not is_needed.any():  # every step has a pass
            is_needed[0, 0] = True
        weights = weights * is_needed.sum()  # the engine divides by the sequences that it sees

        # A sample is some replies that share one copy of their prompt, as many as fit in a pack.
        samples: list[Sample] = []
        values: list[list[tuple[float, float]]] = []
        capacity = hardware.micro_batch_tokens(self.config)
        for number, prompt in enumerate(batch.prompts):
            room = 0
            for member in np.flatnonzero(is_needed[number]):
                if lengths[number, member] > room or not self.task.shares_prompts:
                    samples.append(Sample([], prompt.origin))
                    values.append([])
                    room = capacity - len(prompt.sequence)
                room -= lengths[number, member] + 1
                samples[-1].sequences.append(with_reply(prompt, groups[number][member].reply))
                values[-1].append((advantages[number, member], weights[number, member]))
        return batch_of_samples(self.task, samples, runtime, values)

    def head(self, pack: Pack, predictions: Predictions) -> Tensor:
        return predictions.at_temperature(self.config.grpo.temperature).token_losses()

    def loss(self, pack: Pack, runtime: Runtime, output: Tensor) -> Loss:
        from bridge.models.language.forward_only import sequence_sums

        listed = [pair for sample in pack.sample_values for pair in sample]
        advantages, weights = torch.tensor(listed, dtype=torch.float64, device=output.device).view(-1, 2).unbind(1)
        ratios = (output.detach() - output).exp()  # 1, with the gradient of the log probability
        losses = -advantages * sequence_sums(pack, ratios, runtime)
        if not self._reference:
            return loss_over_sequences(weights * losses, {}, runtime)

        # Schulman's k3 estimate. The ratio gives it the gradient of the true divergence.
        log_ratios = output - pack.earlier[REFERENCE_LOSSES]
        divergences = (log_ratios.expm1() - log_ratios) * ratios
        losses = losses + self.config.grpo.beta * sequence_sums(pack, divergences, runtime)
        summed, count, report = loss_over_sequences(weights * losses, {}, runtime)
        report["kl"] = torch.stack([divergences.detach().sum(), output.new_full((), len(output))])
        return summed, count, report
