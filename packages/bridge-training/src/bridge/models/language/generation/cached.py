"""Generation on Megatron's layers. A prompt is computed once for all its replies, and a row leaves when it stops."""

from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from bridge.data.index import Sample
from bridge.data.sequence import Sequence
from bridge.models.language.forward_only import run_packs
from bridge.models.language.generation.requests import Prompt, Reply, Rules
from bridge.models.language.pack import Pack, Packer
from bridge.nn.cache import Cache, Extending, Filling
from bridge.nn.head import Predictions
from bridge.training.runtime.distributed import Runtime

_NOT_DRAWN_HERE = -1


class CachedBatch:
    """Writes one data-parallel rank's replies. All ranks make the same passes, as they may share experts or weights."""

    def __init__(self, model: nn.Module, runtime: Runtime, packer: Packer, prompts: list[Prompt], rules: Rules) -> None:
        self._model = model
        self._runtime = runtime
        self._packer = packer
        self._prompts = prompts
        self._rules = rules
        self._seeds = [seed for prompt in prompts for seed in prompt.seeds]
        self._prompt_lengths = [len(prompt.sequence) for prompt in prompts for _ in prompt.seeds]
        self._written: list[list[int]] = [[] for _ in self._seeds]
        self._cache = Cache(self._prompt_lengths, rules.max_new_tokens, runtime.device)
        self._going = list(range(len(self._seeds)))
        """For each row of the cache, the number of the unfinished reply in it."""

    def replies(self, prompt_packs: list[list[int]]) -> list[Reply]:
        """Prefills the prompts, then decodes to the end. `prompt_packs` says which prompts share a forward pass."""
        self._pass(self._packs_of_prompts(prompt_packs), position=0)
        position = 1
        while self._runtime.any(bool(self._going)):
            self._pass([self._pack_of_new_tokens()], position)
            position += 1
        return [self._rules.reply_of(tokens) for tokens in self._written]

    def _predicting_after_each_segment(self, pack: Pack, rows: list[slice]) -> Pack:
        """The pack, set to predict a token after each segment. `rows` has the cache's rows that continue each."""
        share = len(pack.tokens)
        last_tokens = pack.segments.boundaries[1 : len(rows) + 1].long() - 1
        ends = last_tokens - self._runtime.groups.cp.rank() * share  # as places in this rank's share
        segments = []
        own_rows: list[int] = []
        for number, end in enumerate(ends.tolist()):
            if 0 <= end < share:
                continuing = range(rows[number].start, rows[number].stop)
                segments += [number] * len(continuing)
                own_rows += continuing
        places = ends[segments]
        return replace(pack, label_places=places, labels=torch.zeros_like(places), sample_values=own_rows)

    def _packs_of_prompts(self, prompt_packs: list[list[int]]) -> list[Pack]:
        first_rows = accumulate((len(prompt.seeds) for prompt in self._prompts), initial=0)
        rows_of_prompt = [slice(start, stop) for start, stop in pairwise(first_rows)]
        packs = []
        for numbers in prompt_packs:
            samples = [Sample([self._prompts[number].sequence], self._prompts[number].origin) for number in numbers]
            rows = [rows_of_prompt[number] for number in numbers]
            pack = replace(self._packer(samples), mixing=Filling(self._cache, rows))
            packs.append(self._predicting_after_each_segment(pack, rows))
        return packs

    def _pack_of_new_tokens(self) -> Pack:
        """A pack with the newest token of each unfinished reply, at its position after the prompt."""
        untrained = np.zeros(1, np.bool_)
        newest = [np.array(self._written[reply][-1:], np.int32) for reply in self._going]
        pack = self._packer([Sample([Sequence(token, untrained)], "a reply") for token in newest])
        positions = pack.segments.positions.clone()
        earlier = [self._prompt_lengths[reply] + len(self._written[reply]) - 1 for reply in self._going]
        positions[: len(earlier)] = torch.tensor(earlier, dtype=positions.dtype)
        pack = replace(pack, segments=replace(pack.segments, positions=positions), mixing=Extending(self._cache))
        return self._predicting_after_each_segment(pack, [slice(row, row + 1) for row in range(len(self._going))])

    def _pass(self, packs: list[Pack], position: int) -> None:
        """Adds one token to each reply that is still going."""
        runtime = self._runtime
        # One spare entry, since a collective may refuse an empty tensor.
        drawn = torch.full((len(self._going) + 1,), _NOT_DRAWN_HERE, device=runtime.device)

        def draw(pack: Pack, predictions: Predictions) -> None:
            seeds = [self._seeds[self._going[row]] for row in pack.sample_values]
            drawn[pack.sample_values] = self._rules.draw(predictions.logits(), seeds, position)

        run_packs(self._model, packs, runtime, draw)
        for group in (runtime.groups.cp, runtime.groups.pp):
            if group.size() > 1:
                dist.all_reduce(drawn, dist.ReduceOp.MAX, group)

        tokens = drawn.tolist()[:-1]
        for reply, token in zip(self._going, tokens, strict=True):
            self._written[reply].append(token)
        has_room = position + 1 < self._rules.max_new_tokens
        staying = [row for row, token in enumerate(tokens) if has_room and token not in self._rules.stop_tokens]
        self._going = [self._going[row] for row in self._cache.keep(staying)]
