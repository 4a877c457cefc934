"""What is asked of a generator, and what it gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from bridge.data.sequence import Sequence
from bridge.nn.drawing import draw_tokens


@dataclass(frozen=True)
class Prompt:
    """A tokenised prompt, and the row that it came from."""

    sequence: Sequence
    origin: str
    seeds: tuple[tuple[int, ...], ...] = ((0,),)
    """One for each reply that is wanted."""


@dataclass(frozen=True)
class Reply:
    """The tokens that the model wrote."""

    tokens: list[int]
    """With the token that stopped it, if one did."""
    is_cut_off: bool

    @property
    def content(self) -> list[int]:
        """The tokens without the one that stopped the reply."""
        return self.tokens if self.is_cut_off else self.tokens[:-1]


class Generator(Protocol):
    """What objectives and validation use to have the model write."""

    def __call__(self, prompts: list[Prompt], max_new_tokens: int, temperature: float) -> list[list[Reply]]:
        """The replies to each prompt. Every rank gives the same prompts, and gets all the replies."""


@dataclass(frozen=True)
class Rules:
    """How one batch of replies is written."""

    max_new_tokens: int
    temperature: float
    stop_tokens: list[int]
    banned_tokens: list[int]

    def draw(self, logits: Tensor, seeds: list[tuple[int, ...]], position: int) -> Tensor:
        """Samples each row's next token. `position` is the token's place in its reply."""
        banned = [token for token in self.banned_tokens if token < logits.shape[1]]
        if banned:
            logits = logits.index_fill(1, torch.tensor(banned, device=logits.device), -torch.inf)
        return draw_tokens(logits, self.temperature, [(*seed, position) for seed in seeds])

    def reply_of(self, tokens: list[int]) -> Reply:
        """The reply in these tokens, without whatever follows the first stop token."""
        for place, token in enumerate(tokens):
            if token in self.stop_tokens:
                return Reply(tokens[: place + 1], is_cut_off=False)
        return Reply(tokens, is_cut_off=True)
