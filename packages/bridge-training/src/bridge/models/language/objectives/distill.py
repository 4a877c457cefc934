"""Distillation: the student learns a teacher's whole distribution at each token of a reply.

The teacher goes first, and leaves the input of its output layer in each pack. Both models' logits are then formed a
chunk of tokens at a time.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from bridge.data.dataset import Rows
from bridge.data.index import Sample
from bridge.data.uses import RowKind
from bridge.errors import ConfigError, ModelError, UserError, some_of
from bridge.models.language.batching import batch_of_samples
from bridge.models.language.objectives.base import Loss, Objective, loss_over_tokens
from bridge.models.language.objectives.rollouts import RolloutBatch, rollout_batch, with_reply
from bridge.training.batch import Batch

if TYPE_CHECKING:
    from bridge.models.language.pack import Pack
    from bridge.models.language.task import LanguageTask
    from bridge.nn.head import Predictions
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState

_TEACHER = "teacher"


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p || q), summed over tokens."""
    return (log_p.exp() * (log_p - log_q)).sum()


class Distill(Objective):
    """Minimises a divergence from the teacher, on the rows' replies or on the student's own."""

    _teacher_model: nn.Module
    _teacher_head: Predictions | None = None

    @property
    def row_kind(self) -> RowKind:
        return "prompts" if self.config.distill.on_policy == 1 else "replies"

    @property
    def max_new_tokens(self) -> int:
        return self.config.distill.max_new_tokens if self.config.distill.on_policy else 0

    @cached_property
    def teacher(self) -> LanguageTask:
        settings = self.config.distill
        if settings.teacher is None:
            raise ConfigError("distill.teacher is not set. Add distill.teacher=NAME_OR_FOLDER.")
        return self.task.frozen_twin(settings.teacher, settings.teacher_revision)

    @property
    def banned_tokens(self) -> list[int]:
        """The rows that pad the student's embedding beyond the teacher's, which the teacher could not read."""
        teacher_size = self.teacher.decoder.architecture.vocab_size
        student_size = self.task.decoder.architecture.vocab_size
        return list(range(teacher_size, student_size))

    def check(self) -> list[str]:
        teacher = self.teacher
        try:
            self._check_teacher(teacher)
        except UserError as error:
            raise type(error)(f"distill.teacher: {str(error).removeprefix('model.source: ')}") from None
        return []

    def _check_teacher(self, teacher: LanguageTask) -> None:
        own = self.task.source.tokenizer.get_vocab().items()
        theirs = teacher.source.tokenizer.get_vocab().items()
        if own != theirs:
            differing = sorted({token for token, _ in own ^ theirs})
            raise ModelError(
                f"its vocabulary ({len(theirs):,} tokens) is not the student's ({len(own):,}); they differ in "
                f"{some_of(map(repr, differing), shown=3)}. Choose a teacher with the same tokenizer."
            )
        problem = teacher.layout_problem(self.config.parallel)
        if problem:
            raise ConfigError(f"it is divided over the ranks as the student is, and {problem}.")
        room = teacher.learned_positions
        longest = min(self.config.data.max_length + self.max_new_tokens, self.task.learned_positions or math.inf)
        if room is not None and longest > room:
            remedy = "Lower data.max_length" + (" and distill.max_new_tokens" if self.max_new_tokens else "")
            raise ConfigError(f"it has {room:,} positions, and a row may have {longest:,} tokens. {remedy}.")
        if teacher.source.family is None and teacher.decoder.abilities.finish is None:  # type: ignore[attr-defined]
            raise ModelError("its logits are more than one product, so a whole step's would have to be held.")
        media = self.task.encoder_in_use.media
        their_media = teacher.encoder_in_use.media
        if media and (their_media is None or their_media.identity != media.identity):
            raise ModelError("it makes other tokens of media than the student. Choose one with the same processor.")

    def identity(self) -> dict[str, Any]:
        return {"distill.teacher": self.teacher.source.fingerprint}

    def further_memory(self, ranks: int, pack_tokens: int) -> dict[str, int]:
        return {"teacher": self.teacher.estimate_memory(ranks, pack_tokens)["weights"]}

    def build(self, model: nn.Module, runtime: Runtime) -> None:
        self._teacher_model = self.teacher.build_reference(runtime).requires_grad_(False)

    def _is_on_policy(self, step: int | None) -> bool:
        """Whether the student writes the step's replies. Validation uses the rows' own, if the run reads any."""
        share = self.config.distill.on_policy
        if share == 1:
            return True
        if not step:
            return False
        return np.random.default_rng([self.config.train.seed, step]).random() < share

    def batch(self, rows: Rows[Sample], step: int | None, runtime: Runtime) -> Batch:
        if self._is_on_policy(step):
            return rollout_batch(self.task, rows, step, replies=1)
        return super().batch(rows, step, runtime)

    def before_pass(self, state: GlobalState, batch: Batch) -> None:
        from bridge.models.language.forward_only import run_packs

        settings = self.config.distill
        if isinstance(batch, RolloutBatch) and not batch.is_filled:
            generate = self.task.generator(state.model[0], state.runtime)
            temperature = settings.sampling_temperature or settings.temperature
            replies = generate(batch.prompts, settings.max_new_tokens, temperature)
            written = zip(batch.prompts, replies, strict=True)
            samples = [Sample([with_reply(prompt, reply)], prompt.origin) for prompt, (reply,) in written]
            batch.fill(batch_of_samples(self.task, samples, state.runtime))
        run_packs(self._teacher_model, batch.micro_batches, state.runtime, self._keep)

    def _keep(self, pack: Pack, predictions: Predictions) -> None:
        """Leaves the teacher's last hidden states in the pack, and keeps its head for making logits of them."""
        pack.earlier[_TEACHER] = predictions.hidden.cpu()  # a step may have many packs
        if self._teacher_head is None:
            assert predictions.weight is not None
            # A sharded weight is whole only during its own model's pass.
            weight = predictions.weight.clone() if self.config.parallel.shard else predictions.weight
            bias = None if predictions.finish.bias is None else predictions.finish.bias.clone()
            self._teacher_head = replace(predictions, weight=weight, finish=replace(predictions.finish, bias=bias))

    def _divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """The divergence that `distill.loss` names, summed over tokens. Both arguments are log probabilities."""
        settings = self.config.distill
        if settings.loss == "forward_kl":
            return _kl(teacher, student)
        if settings.loss == "reverse_kl":
            return _kl(student, teacher)
        share = settings.teacher_share
        mixture = torch.logaddexp(teacher + math.log(share), student + math.log(1 - share))
        return share * _kl(teacher, mixture) + (1 - share) * _kl(student, mixture)

    def head(self, pack: Pack, predictions: Predictions) -> Tensor:
        assert self._teacher_head is not None
        temperature = self.config.distill.temperature
        teacher = replace(self._teacher_head, hidden=pack.earlier[_TEACHER].to(predictions.hidden.device))
        teacher = teacher.at_temperature(temperature)
        # Models with one tokenizer may still pad their embeddings to different sizes.
        size = min(teacher.vocabulary.size, predictions.vocabulary.size)

        def loss_of(logits: Tensor, chunk: slice) -> Tensor:
            with torch.no_grad():
                taught = teacher.logits(chunk)[:, :size].log_softmax(-1)
            return self._divergence(logits[:, :size].log_softmax(-1), taught)

        return predictions.at_temperature(temperature).summed_over_chunks(loss_of)

    def loss(self, pack: Pack, runtime: Runtime, output: Tensor) -> Loss:
        return loss_over_tokens(pack, output)
