"""Batches that start as prompts, and that the model fills with its own replies."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from bridge.data.dataset import Rows
from bridge.data.index import Sample
from bridge.data.sequence import Sequence
from bridge.models.language.answering import prompt_of_row
from bridge.models.language.generation.requests import Prompt, Reply
from bridge.training.batch import Batch

if TYPE_CHECKING:
    from bridge.models.language.task import LanguageTask


@dataclass
class RolloutBatch(Batch):
    """A batch of prompts, which has no packs until the model has answered them."""

    rows: list[Sample] = field(default_factory=list)
    prompts: list[Prompt] = field(default_factory=list)
    is_filled: bool = False
    """A step is repeated to trace a NaN, and must then see the same replies."""

    def fill(self, packed: Batch) -> None:
        vars(self).update(vars(packed))
        self.is_filled = True


def rollout_batch(task: LanguageTask, rows: Rows[Sample], step: int | None, replies: int) -> RolloutBatch:
    """A batch that asks for so many `replies` to each row.

    A reply's randomness follows from the seed, the step, its row's place and its own number, on any layout.
    """
    samples = [rows[place] for place in range(len(rows))]
    if step:
        places = [(0, place) for place in range(len(rows))]
    else:  # a validation row has no place in a step, and keeps its seeds however the rows are batched
        places = list(zip(rows.sources.tolist(), rows.rows.tolist(), strict=True))
    prompts = []
    for sample, place in zip(samples, places, strict=True):
        seeds = tuple((task.config.train.seed, step or 0, *place, number) for number in range(replies))
        prompts.append(Prompt(prompt_of_row(task, sample), sample.origin, seeds))
    return RolloutBatch([], 0, 0, 0.0, rows=samples, prompts=prompts)


def with_reply(prompt: Prompt, reply: Reply) -> Sequence:
    """The prompt and the reply as one sequence, in which the reply is trained."""
    return prompt.sequence.followed_by(np.array(reply.tokens, np.int32))
