"""The generator of a run: divides prompts into batches, deals those to the ranks, and gathers the replies."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from bridge.data.index import Sample
from bridge.data.packing import plan_packs
from bridge.errors import DataError
from bridge.models.language.generation.cache_size import cache_tokens
from bridge.models.language.generation.cached import CachedBatch
from bridge.models.language.generation.padded import ignores_left_padding, padded_replies
from bridge.models.language.generation.requests import Prompt, Reply, Rules
from bridge.training.runtime import hardware
from bridge.training.runtime.distributed import Runtime

if TYPE_CHECKING:
    from bridge.models.language.task import LanguageTask


@dataclass
class _Batch:
    """Prompts that one rank answers together."""

    max_new_tokens: int
    numbers: list[int]
    """The numbers of its prompts, longest first."""
    rows: int = 0
    """How many replies they ask for."""


class LiveGenerator:
    """Generates replies with the model being trained, on whatever layout it has."""

    def __init__(self, task: LanguageTask, model: nn.Module, runtime: Runtime) -> None:
        self._task = task
        self.model = model
        self._runtime = runtime
        self._packer = partial(task.micro_batch, runtime=runtime)

    @cached_property
    def _stop_tokens(self) -> list[int]:
        source = self._task.source
        own = source.tokenizer.eos_token_id, source.generation_settings(None)["eos_token_id"]
        return sorted({token for listed in own for token in self._task.encoder_in_use.stop_tokens(listed)})

    @cached_property
    def _batches_unequal_prompts(self) -> bool:
        source = self._task.source
        return source.family is not None or ignores_left_padding(source.skeleton)

    @torch.no_grad()
    def __call__(self, prompts: list[Prompt], max_new_tokens: int, temperature: float) -> list[list[Reply]]:
        replicas = self._runtime.groups.dp
        banned = self._task.encoder_in_use.placeholder_tokens + self._task.objective.banned_tokens
        rules = Rules(max_new_tokens, temperature, self._stop_tokens, banned)
        generate = self._cached if self._task.source.family else self._padded
        self.model.eval()

        own: dict[int, list[Reply]] = {}
        for side_by_side in batched(self._batches(prompts, max_new_tokens), replicas.size()):
            idle_ranks = replicas.size() - len(side_by_side)
            batches = [*side_by_side, *(_Batch(1, []) for _ in range(idle_ranks))]
            dealt = [[prompts[number] for number in batch.numbers] for batch in batches]
            batch = batches[replicas.rank()]
            replies = iter(generate(dealt, replace(rules, max_new_tokens=batch.max_new_tokens)))
            for number in batch.numbers:
                own[number] = [next(replies) for _ in prompts[number].seeds]
        gathered = {number: replies for held in self._runtime.gather(own) for number, replies in held.items()}
        return [gathered[number] for number in range(len(prompts))]

    def _room_after(self, prompt: Prompt, max_new_tokens: int) -> int:
        """The most tokens that a reply to this prompt may have."""
        positions = getattr(self._task.source.config.get_text_config(), "max_position_embeddings", None)
        if positions is not None and len(prompt.sequence) >= positions:
            raise DataError(
                f"{prompt.origin}: the prompt has {len(prompt.sequence):,} tokens, "
                f"and the model has room for {positions:,}."
            )
        return max_new_tokens if positions is None else min(max_new_tokens, positions - len(prompt.sequence))

    def _batches(self, prompts: list[Prompt], max_new_tokens: int) -> list[_Batch]:
        """Groups prompts of similar length, as many as `train.cache_tokens` allows, up to a rank's fair share."""
        lengths = [len(prompt.sequence) for prompt in prompts]
        may_differ = len(set(lengths)) < 2 or self._batches_unequal_prompts
        fair_share = math.ceil(sum(len(prompt.seeds) for prompt in prompts) / self._runtime.groups.dp.size())
        most_tokens = cache_tokens(self._task.config)
        batches: list[_Batch] = []

        def fits(batch: _Batch, number: int, room: int) -> bool:
            rows = batch.rows + len(prompts[number].seeds)
            longest = lengths[batch.numbers[0]]
            is_alike = room == batch.max_new_tokens and (may_differ or lengths[number] == longest)
            return is_alike and batch.rows < fair_share and rows * (longest + room) <= most_tokens

        for number in sorted(range(len(prompts)), key=lambda number: -lengths[number]):
            room = self._room_after(prompts[number], max_new_tokens)
            if not (batches and fits(batches[-1], number, room)):
                batches.append(_Batch(room, []))
            batches[-1].numbers.append(number)
            batches[-1].rows += len(prompts[number].seeds)
        return batches

    def _cached(self, dealt: list[list[Prompt]], rules: Rules) -> list[Reply]:
        """This rank's replies on Megatron's layers. `dealt` has every data-parallel rank's prompts."""
        capacity = hardware.micro_batch_tokens(self._task.config)
        plans = [plan_packs([len(prompt.sequence) for prompt in prompts], capacity, 1)[0] for prompts in dealt]
        replica = self._runtime.groups.dp.rank()
        most_packs = max(map(len, plans))  # every rank must make as many passes
        empty_packs: list[list[int]] = [[]] * (most_packs - len(plans[replica]))
        batch = CachedBatch(self.model, self._runtime, self._packer, dealt[replica], rules)
        return batch.replies(plans[replica] + empty_packs)

    def _padded(self, dealt: list[list[Prompt]], rules: Rules) -> list[Reply]:
        """This rank's replies in transformers' own modules."""
        prompts = dealt[self._runtime.groups.dp.rank()]
        samples = [Sample([prompt.sequence], prompt.origin) for prompt in prompts for _ in prompt.seeds]
        seeds = [seed for prompt in prompts for seed in prompt.seeds]
        replies: dict[int, Reply] = {}

        def write(model: Any, rows: list[int], inputs: dict[str, Any]) -> None:
            written = padded_replies(model, inputs, [seeds[row] for row in rows], rules)
            replies.update(zip(rows, written, strict=True))

        # Even with no rows, since a sharded model needs every rank.
        self.model(replace(self._packer(samples).to(self._runtime.device), continuation=write))
        return [replies[row] for row in range(len(samples))]
