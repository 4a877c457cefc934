"""Measures a model on held-out rows: in a run's validation, and for `bridge eval`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn

from bridge.data.dataset import Stream
from bridge.data.index import Sample
from bridge.models.language.answering import Answer, prompt_of_row, score_replies
from bridge.models.language.batching import batch_of_samples
from bridge.models.language.generation.requests import Prompt
from bridge.scores import REWARD, Score, mean_scores
from bridge.training.sampling import RowResult, Sampling

if TYPE_CHECKING:
    from bridge.models.language.pack import Pack
    from bridge.models.language.task import LanguageTask
    from bridge.nn.head import Predictions
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState

_ROWS_PER_RANK = 512


def _answers(
    task: LanguageTask, stream: Stream[Sample], model: nn.Module, runtime: Runtime, sampling: Sampling, step: int = 0
) -> Iterator[Answer]:
    generate = task.generator(model, runtime)
    done = 0
    for rows in stream.in_batches(_ROWS_PER_RANK * runtime.groups.dp.size()):
        with runtime.together():
            samples = [rows[place] for place in range(len(rows))]
            prompts = [
                Prompt(prompt_of_row(task, sample), sample.origin, seeds=((sampling.seed, number),))
                for number, sample in enumerate(samples, done)
            ]
        replies = generate(prompts, sampling.max_new_tokens, sampling.temperature)
        for (answer,) in score_replies(task, samples, replies, task.scorers, runtime, step):
            yield answer
        done += len(rows)


def validation_scores(task: LanguageTask, state: GlobalState) -> dict[str, float]:
    """The mean scores of the model's replies to the validation rows. The first few go to `state.samples`."""
    settings = task.config.eval
    assert task.dataset.validation is not None
    max_new_tokens = settings.max_new_tokens or task.objective.max_new_tokens or Sampling.max_new_tokens
    sampling = Sampling(max_new_tokens)
    scores: list[dict[str, Score]] = []
    for answer in _answers(task, task.dataset.validation, state.model[0], state.runtime, sampling, state.step):
        if len(scores) < settings.samples:
            state.samples.append(answer.as_sample("validation"))
        scores.append(answer.scores | {"cut_off": Score(answer.reply.is_cut_off)})
    means = mean_scores(scores)
    rewards = task.objective.rewards
    if len(rewards) == 1:  # it is logged under the plain name
        means = {REWARD: means[REWARD]} | {name: mean for name, mean in means.items() if name != rewards[0].name}
    return means


def row_replies(task: LanguageTask, model: nn.Module, runtime: Runtime, sampling: Sampling) -> list[RowResult]:
    """The model's scored reply to each row of `data.train`."""
    return [answer.as_result() for answer in _answers(task, task.dataset.train, model, runtime, sampling)]


def row_losses(task: LanguageTask, model: nn.Module, runtime: Runtime) -> list[RowResult]:
    """The model's loss on each row of `data.train`."""
    from bridge.models.language.forward_only import run_packs, sequence_sums

    own: dict[int, RowResult] = {}

    def keep(pack: Pack, predictions: Predictions) -> None:
        losses = predictions.token_losses()
        totals = sequence_sums(pack, losses, runtime).tolist()
        counts = sequence_sums(pack, torch.ones_like(losses), runtime).tolist()
        for (number, origin), total, count in zip(pack.sample_values, totals, counts, strict=True):
            own[number] = RowResult(origin, {"loss": Score(total, count)})

    done = 0
    for rows in task.dataset.train.in_batches(_ROWS_PER_RANK * runtime.groups.dp.size()):
        samples = [rows[place] for place in range(len(rows))]
        names = [(number, sample.origin) for number, sample in enumerate(samples, done)]
        batch = batch_of_samples(task, samples, runtime, names)
        run_packs(model, batch.micro_batches, runtime, keep)
        done += len(rows)
    gathered = {number: result for held in runtime.gather(own) for number, result in held.items()}
    return [gathered[number] for number in range(done)]
